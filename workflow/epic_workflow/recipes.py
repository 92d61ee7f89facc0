"""The paper's experiments, as the `[runs]` and `[ensemble]` of a config."""

import json
from collections.abc import Mapping

from epic_common.config import FINETUNED, TASKS
from epic_common.models.published import HARA_DOWNLOAD_PAGE, HARA_FILES, IMAGENET_MODELS
from epic_workflow.paper_results import (
    ENSEMBLE_MEMBERS,
    FEATURES_BY_WIDTH,
    MODEL_ACCURACIES,
    RESNET50_SUBSTITUTE,
    PaperModel,
)

# The paper's detectors start from Visual Genome's 1,600 classes, which mmdetection's zoo omits.
# Its nearest 64×4d model has LVIS's 1,203 classes, and its 32×8d models all have COCO's 80.
_DETECTOR_64X4D = "mask-rcnn_x101-64x4d_fpn_sample1e-3_ms-1x_lvis-v1"
_DETECTOR_32X8D = "faster-rcnn_x101-32x8d_fpn_ms-3x_coco"
_VARIANT_32X8D = "32x8d"
_ANTICIPATION_SETTING = "anticipation = 1.0  # the input ends this many seconds before each action"
_ANTICIPATION_TABLES = """
[ensemble]
prior = "none"  # a prior favours common actions, and the metric weights classes equally
submission = "anticipation.zip"

[runs.anticipation]
task = ["verb", "noun"]
"""


def format_recipe(
    recipe: str, boxes_path: str, has_boxes: bool, hara_weights: Mapping[str, str]
) -> str:
    """Return the TOML text that follows the `[train]` table in the config of `recipe`.

    `boxes_path` is the path for `finetune.boxes`, which is commented out unless `has_boxes`.
    `hara_weights` maps backbones to their existing weight files. All paths are TOML strings.
    """
    finetune_lines = [
        "\n[finetune]",
        "# The paper's detectors start from Visual Genome. These are the nearest in the zoo.",
        f'detector = "{_DETECTOR_64X4D}"',
        "# Without boxes, these detectors are used unchanged, and the results note it.",
        f"{'' if has_boxes else '# '}boxes = {boxes_path}",
    ]
    if recipe == "anticipation":
        return "\n".join([_ANTICIPATION_SETTING, *finetune_lines, _ANTICIPATION_TABLES])
    is_submission = recipe == "submission"
    prefix = "final-" if is_submission else ""  # So that both recipes can share a work directory.
    runs = {
        model: _format_run(model, prefix, hara_weights)
        for model in (ENSEMBLE_MEMBERS if is_submission else MODEL_ACCURACIES)
    }
    lines = ['splits = ["train", "val"]  # all labelled data'] if is_submission else []
    lines += [
        *finetune_lines,
        f"\n[finetune.variants.{_VARIANT_32X8D}]  # gives the 1024-d features",
        f'detector = "{_DETECTOR_32X8D}"',
        "\n[flow]",
        'method = "dis"  # or "official", to import EPIC\'s TV-L1 frames',
        "\n[ensemble]",
    ]
    if is_submission:
        lines.append('submission = "submission.zip"')
    for task in TASKS:
        names = [runs[model][0] for model in ENSEMBLE_MEMBERS if model.task == task]
        lines.append(f"{task} = {json.dumps(names, indent=4)}")
    lines += [f"\n[runs.{name}]\n{table}" for name, table in runs.values()]
    return "\n".join([*lines, ""])


def describe_substitutes(hara_weights: Mapping[str, str]) -> list[str]:
    """Return a message for each of Hara's files that is not in `hara_weights`."""
    substitutes = {
        "resnet50-hara": "pytorchvideo's ResNet-50",
        "resnext101": "an inflated ImageNet model",
    }
    return [
        f"Found no {file_name}, so {substitutes[backbone]} is used instead. For the paper's "
        f"model, download the file from {HARA_DOWNLOAD_PAGE}, and run `epic init` again."
        for backbone, file_name in HARA_FILES.items()
        if backbone not in hara_weights
    ]


def _format_run(
    model: PaperModel, name_prefix: str, hara_weights: Mapping[str, str]
) -> tuple[str, str]:
    """Return a run's name and the body of its table."""
    backbone = model.backbone
    weights = hara_weights.get(backbone)
    if backbone == "resnet50-hara" and not weights:
        backbone = RESNET50_SUBSTITUTE
    elif backbone in HARA_FILES and not weights:
        weights = f'"{IMAGENET_MODELS[backbone]}"  # instead of {HARA_FILES[backbone]}'
    name_components = [model.task, backbone]
    lines = [f'task = "{model.task}"', f'backbone = "{backbone}"']
    if weights:
        lines.append(f"weights = {weights}")
    lines.append(f'fusion = "{model.fusion}"')
    if backbone == "i3d":
        name_components.append(model.modality)
    if model.modality != "rgb":
        lines.append(f'modality = "{model.modality}"')
    if model.object_width:
        name_components += [str(model.object_width), model.fusion]
        detector = f'detector = "{FINETUNED}:{_VARIANT_32X8D}", ' * (model.object_width == 1024)
        features = FEATURES_BY_WIDTH[model.object_width]
        lines.append(f'detections = {{ {detector}features = "{features}" }}')
    return name_prefix + "-".join(name_components), "\n".join(lines)
