"""Tables of a config's runs, and of the paper's validation accuracies for comparison."""

from collections.abc import Mapping
from typing import NamedTuple

from tabulate import tabulate

from epic_common.accuracy import METRIC_HEADINGS
from epic_common.config import TASKS, Config, NetworkConfig
from epic_common.models.published import IMAGENET_MODELS
from epic_ensemble.ensemble import Ensemble
from epic_ensemble.job import measure_ensemble
from epic_ensemble.result import Evaluation
from epic_train.data.labels import group_accuracy_by_head
from epic_train.job import TrainedRun
from epic_workflow import paper_results
from epic_workflow.paper_results import MODEL_ACCURACIES, Accuracy, PaperModel


class _Row(NamedTuple):
    title: str
    measured: Accuracy
    published: Accuracy


def format_runs_table(runs: dict[str, TrainedRun]) -> str:
    """Return a table of the validation metrics of `runs`, or "" if none has any."""
    rows = [
        [f"{name} ({head})" if head else name, *values]
        for name, run in runs.items()
        if (accuracy := run.accuracy.get("val"))
        for head, values in group_accuracy_by_head(accuracy).items()
    ]
    headings = ["run", "val top-1", "val top-5", *list(METRIC_HEADINGS.values())[2:]]
    return tabulate(rows, headings, floatfmt=".2f") if rows else ""


def format_paper_table(config: Config, runs: dict[str, TrainedRun], evaluation: Evaluation) -> str:
    """Return a table of the measured accuracies beside those of Wang et al. (2019).

    On data other than EK-55, the table is empty unless the config has all of the paper's runs.
    """
    run_names = {
        model: name
        for model in MODEL_ACCURACIES
        for name, run in reversed(config.get_runs().items())
        if model.matches_run(run) and runs[name].accuracy.get("val")
    }
    if config.data.dataset != "ek55" and len(run_names) < len(MODEL_ACCURACIES):
        return ""
    model_rows = {
        model: _Row(
            f"{model.task}: {model.title}",
            _get_accuracy(runs[name].accuracy["val"] or {}),
            MODEL_ACCURACIES[model],
        )
        for model, name in run_names.items()
    }
    rows = [*model_rows.values(), *_list_two_stream_rows(config, run_names)]
    rows.sort(key=lambda row: not row.title.startswith("verb"))
    rows += _list_ensemble_rows(evaluation)
    for task, object_width in zip(TASKS, (1024, 2048), strict=True):
        baseline_row = model_rows.get(PaperModel(task, "resnet50-hara"))
        gfa_row = model_rows.get(PaperModel(task, "resnet50-hara", "gfa-a", object_width))
        if baseline_row and gfa_row:
            title = f"{task}: gain of {object_width}-d GFA-A on ResNet-50"
            rows.append(_subtract_rows(title, gfa_row, baseline_row))
    cells = [
        [
            title,
            measured_accuracy.top1,
            published_accuracy.top1,
            measured_accuracy.top5,
            published_accuracy.top5,
        ]
        for title, measured_accuracy, published_accuracy in rows
    ]
    headings = ["validation, %", "top-1", "paper", "top-5", "paper"]
    table = tabulate(cells, headings, floatfmt=".2f")
    return "\n".join([table, "", *_list_comparison_notes(config, run_names)])


def _get_accuracy(metrics: Mapping[str, float]) -> Accuracy:
    return Accuracy(metrics["top1"], metrics["top5"])


def _subtract_rows(title: str, row: _Row, baseline_row: _Row) -> _Row:
    def subtract_accuracy(accuracy: Accuracy, baseline_accuracy: Accuracy) -> Accuracy:
        return Accuracy(
            accuracy.top1 - baseline_accuracy.top1,
            (accuracy.top5 or 0) - (baseline_accuracy.top5 or 0),
        )

    measured_accuracy = subtract_accuracy(row.measured, baseline_row.measured)
    return _Row(title, measured_accuracy, subtract_accuracy(row.published, baseline_row.published))


def _list_two_stream_rows(config: Config, run_names: dict[PaperModel, str]) -> list[_Row]:
    """Return the row of the fused RGB and flow I3D verb runs, if the config has both."""
    streams = PaperModel("verb", "i3d"), PaperModel("verb", "i3d", modality="flow")
    if not all(stream in run_names for stream in streams):
        return []
    ensemble = Ensemble(config, runs={run_names[stream]: 1 for stream in streams})
    measured_accuracy = _get_accuracy(measure_ensemble(config, ensemble, "val", None).plain["verb"])
    return [_Row("verb: two-stream I3D", measured_accuracy, paper_results.TWO_STREAM_ACCURACY)]


def _list_ensemble_rows(evaluation: Evaluation) -> list[_Row]:
    rows = [
        _Row(f"{task}: ensemble", _get_accuracy(evaluation.plain[task]), published_accuracy)
        for task, published_accuracy in paper_results.ENSEMBLE_ACCURACIES.items()
        if task in evaluation.plain
    ]
    if evaluation.prior == "frequency":
        measured_accuracy = _get_accuracy(evaluation.metrics["action"])
        row = _Row(
            "action: ensemble, re-weighted", measured_accuracy, paper_results.REWEIGHTED_ACCURACY
        )
        rows += [row, _subtract_rows("action: gain of re-weighting", row, rows[-1])]
    return rows


def _list_comparison_notes(config: Config, run_names: dict[PaperModel, str]) -> list[str]:
    """Return notes on how these runs differ from the paper's, and the paper's test accuracies."""
    runs = [NetworkConfig.narrow_type(config.get_runs()[name]) for name in run_names.values()]
    notes = []
    if config.data.dataset != "ek55":
        notes.append("The paper's figures are from EK-55, and are not comparable with this data.")
    if any(run.backbone == paper_results.RESNET50_SUBSTITUTE for run in runs):
        notes.append("These runs use pytorchvideo's ResNet-50. The paper uses Hara's.")
    for backbone in sorted(
        {run.backbone for run in runs if run.weights in IMAGENET_MODELS.values()}
    ):
        notes.append(f"{backbone} was pretrained on ImageNet. The paper uses Kinetics weights.")
    if variants := [
        config.finetune.select_variant(name) for name in config.list_finetuned_variants()
    ]:
        notes.append(
            "The initial detectors were "
            f"{' and '.join(variant.detector for variant in variants)}. "
            "The paper's detectors were pretrained on Visual Genome."
        )
    for split, accuracies in paper_results.TEST_ACCURACIES.items():
        text = ", ".join(f"{top1:.2f} / {top5:.2f}" for top1, top5 in accuracies)
        notes.append(f"The paper's verb, noun and action top-1 / top-5 on test, {split}: {text}.")
    return notes
