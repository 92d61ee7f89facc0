"""Tests of joint heads, custom classes and external features, with the docs' examples."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from epic_common.errors import EpicError
from epic_ensemble.job import evaluate
from epic_train.data.dataset import SegmentFeatures
from epic_train.data.samples import Sample, SampleReader
from epic_train.engine.loop import Trainer
from epic_train.job import train
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from helpers.encoders import save_encoder
from helpers.projects import assert_same_arrays, invoke, read_h5
from helpers.training import open_split_reader, read_weights

pytestmark = pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training")

DOCS = (Path(__file__).parents[2] / "docs/extending.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
SETTINGS = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)


@pytest.fixture
def fp32_project(extracted):
    """The `extracted` project, set to train in fp32. Teardown unloads the custom modules."""
    extracted.edit("epic.toml", "[train]", 'precision = "auto"\n[train]\nprecision = "fp32"')
    yield extracted
    for name in ("my_fusion", "my_net"):
        sys.modules.pop(name, None)


def read_probabilities(project, run_name, head):
    """Return the stored validation probabilities of `head` for segment B2."""
    with np.load(project.work / f"runs/{run_name}/scores/val.npz") as file:
        return np.exp(file[f"{head}_output"][file["narration_id"].tolist().index("B2")])


def predict_segment(project, source=None, **options):
    """Return the prediction for segment B2's span, from `source` or the project's config."""
    predictor = Predictor(source or project.config(), **options)
    return predictor.predict(project.folder / "videos/B.mp4", [(1.8, 2.6)]).segments[0]


def use_custom_classes(project):
    """Write the docs' example fusion and backbone to `project`, and select them in its config."""
    for example, name in zip(EXAMPLES, ("my_fusion", "my_net"), strict=False):
        (project.folder / f"{name}.py").write_text(example)
    project.edit("epic.toml", 'backbone = "resnet18"\nweights = "random"\n', "")
    project.append("epic.toml", "".join(text.removeprefix("[train]") for text in SETTINGS[1:3]))


@pytest.mark.parametrize(
    "heads",
    [
        ["verb", "noun", "action"],
        *(pytest.param(heads, marks=pytest.mark.slow) for heads in (["verb", "noun"], ["action"])),
    ],
)
def test_every_command_supports_multi_head_run(fp32_project, heads):
    fp32_project.append("epic.toml", f"[runs.joint]\ntask = {heads}")
    assert fp32_project.invoke("epic-train", "--name", "joint").exit_code == 0
    assert {
        name.split(".")[1] for name in read_weights(fp32_project, "joint") if "heads." in name
    } == {*heads}
    result = evaluate(fp32_project.config(), prior="frequency")
    if "action" in heads:
        # The pairs in training are cut door, cut onion and open door.
        actions = read_probabilities(fp32_project, "joint", "action")
        expected = sorted(actions, reverse=True)
    else:
        product = np.outer(*(read_probabilities(fp32_project, "joint", task) for task in heads)) * [
            [1, 1],
            [1, 0],
        ]
        expected = sorted(product.ravel() / product.sum(), reverse=True)[:3]
    np.testing.assert_allclose(np.exp(result.final.actions.scores[1, :3]), expected, atol=1e-5)
    Predictor(fp32_project.config()).export(bundle := fp32_project.folder / "bundle")
    for source in (None, bundle):
        prediction = predict_segment(fp32_project, source)
        np.testing.assert_allclose(
            [action.score for action in prediction.actions[:3]], expected, atol=0.02
        )
    cut_probability = (
        read_probabilities(fp32_project, "joint", "verb")[0]
        if "verb" in heads
        else actions[:2].sum()
    )
    assert prediction.verbs["cut"] == pytest.approx(cut_probability, abs=0.02)
    for command in (["run"], ["report"], ["predict", fp32_project.folder / "videos/A.mp4"]):
        result = fp32_project.invoke("epic", *command)
        assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.usefixtures("full_resnet18")
def test_each_head_learns_its_labels(fp32_project):
    config = fp32_project.config(train={"epochs": 25, "learning_rate": 0.01, "fusion": "none"})
    accuracy = train(config, ["verb", "noun", "action"]).accuracy["val"]
    assert [accuracy[f"{head}_top1"] for head in ("verb", "noun", "action")] == [100] * 3


def test_custom_fusion_and_backbone_train_resume_score_and_predict(fp32_project, monkeypatch):
    use_custom_classes(fp32_project)
    assert fp32_project.invoke("epic", "check").exit_code == 0
    run_stages(fp32_project.config())
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_validate", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(fp32_project.config(), "verb", "resumed")
    train(fp32_project.config(hardware={"workers": 1}), "verb", "resumed")
    assert_same_arrays(read_weights(fp32_project, "resumed"), read_weights(fp32_project))
    assert read_weights(fp32_project)["fusion.query.weight"].shape == (64, 32)
    verbs = predict_segment(fp32_project).verbs
    np.testing.assert_allclose(
        [verbs["cut"], verbs["open"]], read_probabilities(fp32_project, "verb", "verb"), atol=0.02
    )
    fp32_project.append("my_fusion.py", "\nBoxAttention.forward = None\n")
    with pytest.raises(EpicError, match="fusion was 'my_fusion:BoxAttention@"):
        train(fp32_project.config(), "verb")


def test_stored_models_import_custom_code_only_if_allowed(fp32_project, monkeypatch):
    original_config = (fp32_project.folder / "epic.toml").read_text()
    use_custom_classes(fp32_project)
    run_stages(fp32_project.config())
    Predictor(fp32_project.config()).export(bundle := fp32_project.folder / "bundle")
    assert not list(bundle.rglob("*.py"))
    expected = predict_segment(fp32_project)
    for name in ("my_fusion", "my_net"):
        del sys.modules[name]
    (fp32_project.folder / "epic.toml").write_text(original_config)
    monkeypatch.chdir(fp32_project.folder)
    predict_arguments = ["predict", "videos/B.mp4", "--at", "1.8-2.6", "--json"]
    for command in (
        ["epic", *predict_arguments],
        ["epic", *predict_arguments, "--bundle", bundle],
        ["epic-train", "--task=verb", "--score-only", "--set=train.views=1"],
    ):
        assert "is not imported automatically" in invoke(*command).stderr
    assert not {"my_fusion", "my_net"} & sys.modules.keys()
    allow_options = ["--allow-code=my_fusion:BoxAttention", "--allow-code=my_net:SmallNet"]
    output = json.loads(
        invoke("epic", *predict_arguments, "--bundle", bundle, *allow_options).stdout
    )
    assert output["segments"][0]["verbs"] == pytest.approx(expected.verbs)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("class BoxAttention", "class Other", r"my_fusion\.py has no BoxAttention"),
        ("hidden=256", "size=256", r"size=256\) does not accept 2 arguments and .*'hidden'"),
        ("return torch.cat([v, (", "return {'verbs': v} or torch.cat([v, (", "the heads are"),
        ("self.width = clip_width + hidden", "pass", "sets `width`"),
        (
            "clip_width + hidden",
            "hidden",
            r"must return the shape \(clips, 64\) .* returns \(3, 96\)",
        ),
    ],
)
def test_train_reports_invalid_custom_fusion(fp32_project, old_text, new_text, message):
    use_custom_classes(fp32_project)
    fp32_project.edit("my_fusion.py", old_text, new_text)
    with pytest.raises(EpicError, match=message):
        train(fp32_project.config(), "verb")


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("my_fusion:BoxAtention", "Did you mean 'BoxAttention'"),
        ("my_fusion.py:BoxAttention", "remove .py from the module name"),
        ("timm:BoxAttention", "timm.py shadows another module"),
        ("statistics:BoxAttention", "statistics.py shadows another module"),
    ],
)
def test_invalid_class_name_fails_before_extraction(project, class_name, message):
    for module in ("my_fusion", "timm", "statistics"):
        (project.folder / f"{module}.py").write_text(EXAMPLES[0])
    for command in ("check", "run"):
        assert message in project.invoke("epic", command, f"--set=train.fusion={class_name}").stderr
    assert not (project.work / "clips").exists()


def test_model_rejects_custom_code_modified_after_training(fp32_project):
    use_custom_classes(fp32_project)
    run_stages(fp32_project.config())
    expected = predict_segment(fp32_project)
    original_weights = read_weights(fp32_project)
    (fp32_project.work / "runs/verb/scores/val.npz").unlink()
    fp32_project.edit("my_fusion.py", "v = clip.mean()", "v =-clip.mean()")
    with pytest.raises(EpicError, match=r"my_fusion\.py has been edited"):
        train(fp32_project.config(), "verb", score_only=True)
    with pytest.raises(EpicError, match=r"my_fusion\.py has been edited") as error_info:
        predict_segment(fp32_project)
    train(fp32_project.config(), "verb", "edited")
    assert (
        read_weights(fp32_project, "edited")["heads.verb.weight"]
        != original_weights["heads.verb.weight"]
    ).any()
    stored_code_path = (
        fp32_project.work / "runs/verb" / re.search(r"code/\S+\.py", str(error_info.value))[0]
    )
    (fp32_project.folder / "renamed.py").write_bytes(
        stored_code_path.read_bytes().replace(b"\n", b"\r\n")
    )
    fp32_project.edit("epic.toml", "my_fusion:", "renamed:")
    assert not train(fp32_project.config(), "verb").trained
    assert predict_segment(fp32_project) == expected


@pytest.mark.parametrize("scope", ["frame", "window"])
def test_sample_reader_and_dataset_return_cached_boxes(fp32_project, scope):
    config = fp32_project.config(detections={"top_k_scope": scope})
    cache = read_h5(fp32_project.find_detection_cache("B"))
    rows = np.flatnonzero(np.abs(cache["time"] - 1.0) <= 0.5)  # B1 is 0.4 to 1.6 s.
    slots = [(row, box_index) for row in rows for box_index in range(cache["count"][row])]
    if scope == "window":
        slots = sorted(sorted(slots, key=lambda slot: -cache["scores"][slot])[:4])
    expected = {name: cache[name][*zip(*slots, strict=True)] for name in ("features", "boxes")}
    samples = [Sample(3, 0.5, 1), Sample(3, 0.5, 1, flip=True), Sample(0, 0, 1)]
    objects = SampleReader(open_split_reader(config)[0], reads_boxes=True)[samples].objects
    segment_features = SegmentFeatures(config)["B1"]
    for features, boxes, times, mask in (
        (objects.features[0], objects.boxes[0], objects.times[0], objects.mask[0]),
        (
            segment_features["box_features"],
            segment_features["boxes"],
            segment_features["box_times"],
            segment_features["box_mask"],
        ),
    ):
        np.testing.assert_array_equal(features[mask], expected["features"])
        np.testing.assert_array_equal(boxes[mask], expected["boxes"])
        np.testing.assert_allclose(
            times[mask], [cache["time"][row] - 1 for row, _ in slots], atol=1e-6
        )
    np.testing.assert_allclose(objects.boxes[1, 0, [0, 2]], 1 - expected["boxes"][0, [2, 0]])
    np.testing.assert_array_equal(objects.max()[0], expected["features"].max(axis=0))
    np.testing.assert_array_equal(segment_features["objects"], expected["features"].max(axis=0))
    assert (segment_features["verb"], segment_features["noun"]) == (0, 1)


@pytest.mark.slow
def test_documented_training_loop_runs(fp32_project):
    process = subprocess.run(
        [sys.executable, "-c", EXAMPLES[2]], cwd=fp32_project.folder, capture_output=True, text=True
    )
    assert "torch.Size([6, 12, 64])" in process.stdout, process.stderr


@pytest.mark.parametrize("family", ["VJEPA2", "VideoMAE", "Timesformer"])
def test_token_grid_preserves_token_positions(family, tmp_path):
    from epic_common.config import NetworkConfig
    from epic_common.models.encoders import get_family

    # With no layers, a token depends only on its patch.
    model = save_encoder(tmp_path, family, crop_size=32)
    model.encoder.layer = torch.nn.ModuleList()
    run = NetworkConfig(task="verb", backbone=str(tmp_path), token_grid=(1, 2, 2))
    encoder = get_family(model.config.model_type)(model, run.encoder)
    clips = torch.zeros(2, 3, 2, 32, 32)
    clips[1, :, :, :16, 16:] = 1
    with torch.no_grad():
        blank_tokens, patched_tokens = encoder(clips)
    assert ((blank_tokens - patched_tokens).abs().amax(dim=1) > 1e-4).tolist() == [
        False,
        True,
        False,
        False,
    ]


def test_custom_fusion_receives_frozen_encoder_tokens(fp32_project):
    use_custom_classes(fp32_project)
    save_encoder(fp32_project.folder / "encoder")
    settings = {"backbone": "encoder", "backbone_options": {}, "token_grid": [1, 2, 2]}
    run_stages(config := fp32_project.config(train=settings))
    assert SegmentFeatures(config)[0]["clip"].shape == (4, 48)
    assert predict_segment(fp32_project, config).verbs["cut"] == pytest.approx(
        read_probabilities(fp32_project, "verb", "verb")[0], abs=0.02
    )


def test_external_features_replace_clip_branch(project):
    (feature_directory := project.folder / "features").mkdir()
    for index, video_id in enumerate("ABC"):
        # At 2 rows a second, the last column is each row's timestamp.
        np.save(
            feature_directory / video_id,
            np.c_[np.tile(np.eye(3)[index], (8, 1)), np.arange(8) / 2 + 0.25],
        )
    project.edit("epic.toml", "clip_seconds = 0.4", 'clip_seconds = 2\nfusion = "none"')
    project.edit("epic.toml", "epochs = 2", "epochs = 40\nlearning_rate = 0.05")
    project.append("epic.toml", SETTINGS[3].removeprefix("[train]"))
    dataset = SegmentFeatures(project.config())
    assert dataset["B1"]["clip"].tolist() == [[0, 1, 0, (0.75 + 1.25) / 2]]
    assert dataset["A0"]["clip"][0, 3] == 0.25
    with pytest.raises(
        EpicError, match=r"at 5 rows per second, .*covers 1.6 s, but the video lasts 4"
    ):
        run_stages(project.config(train={"clip_features.rate": 5}))
    moved_video_directory = shutil.move(project.folder / "videos", project.folder / "elsewhere")
    assert project.invoke("epic", "check").exit_code == 0
    run_stages(project.config())
    assert evaluate(project.config()).metrics["action"]["top1"] == 100
    assert not (project.work / "clips").exists()
    shutil.move(moved_video_directory, project.folder / "videos")
    assert predict_segment(project).verbs["cut"] == pytest.approx(
        read_probabilities(project, "verb", "verb")[0], abs=1e-5
    )
    Predictor(project.config()).export(bundle := project.folder / "bundle")
    predict_arguments = ["predict", project.folder / "videos/B.mp4", "--bundle", bundle]
    assert "Pass it as --features" in invoke("epic", *predict_arguments).stderr
    assert (
        "cut onion"
        in invoke("epic", *predict_arguments, "--features", feature_directory / "B.npy").stdout
    )
    np.save(feature_directory / "B", np.zeros((8, 4)))
    with pytest.raises(EpicError, match="the video B changed"):
        evaluate(project.config())


def test_api_calls_respect_log_level_and_preserve_process_state(project, capfd, monkeypatch):
    import transformers

    monkeypatch.setattr("epic_common.runtime.allocator.ctypes", None)  # Makes mallopt fail.
    save_encoder(project.folder / "encoder")
    project.append(
        "epic.toml", '[runs.verb]\ntask = "verb"\n[runs.noun]\ntask = "noun"\nbackbone = "encoder"'
    )

    def get_process_state():
        return torch.get_rng_state().tolist(), transformers.logging.get_verbosity(), list(sys.path)

    initial_state = get_process_state()
    logger = logging.getLogger("epic")
    capfd.readouterr()
    logger.setLevel(logging.ERROR)
    try:
        run_stages(project.config())
        predict_segment(project)
    finally:
        logger.setLevel(logging.NOTSET)
    assert tuple(capfd.readouterr()) == ("", "")
    assert get_process_state() == initial_state
