"""`make accuracy`: the own-data preset, other recipes, a linear probe and the paper's fusions."""

import logging
import tomllib
from pathlib import Path

import click
from tabulate import tabulate

from benchmarks.baseline import BASELINE, BASELINE_RECIPE
from benchmarks.probe import read_probe_features, write_probe_scores
from epic_common.config import TASKS
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.runtime.allocator import keep_freed_memory
from epic_ensemble.intervals import bootstrap_intervals
from epic_ensemble.job import evaluate
from epic_ensemble.members import read_members
from epic_ensemble.metrics import compute_outcomes, measure_predictions
from epic_ensemble.out_of_fold import ScoredFold, combine_folds
from epic_manifests.dataset import load_dataset, load_pooled_dataset
from epic_manifests.folds import choose_grouping, make_folds
from epic_manifests.subsets import load_subsets
from epic_workflow.crossval import cross_validate
from epic_workflow.init_config import read_template, write_config
from epic_workflow.pipeline import run_stages

DATASETS = ("gtea", "egtea_clips", "egtea_stills")
FUSIONS = ("none", "concat", "gfa-a", "gfa-b")
PRIORS = (None, "frequency", "conditional", "fitted")
TARGETS = (*TASKS, "action")


def _collect_predictions(evaluations):
    """Print any timeline metrics of `evaluations`, and return their final predictions by prior."""
    for timeline in filter(None, (evaluation.timeline for evaluation in evaluations.values())):
        click.echo(f"{timeline}\n")
    return {prior: evaluation.final for prior, evaluation in evaluations.items()}


class HoldoutProtocol:
    """Evaluation protocol that trains on `train` and predicts `val`."""

    title = "train to val"

    def __init__(self, config):
        self.dataset = load_dataset(config.data)
        self.segments = self.dataset.get_split("val")

    def evaluate_runs(self, config, priors):
        """Train the runs of `config`, and return their predictions under each of `priors`."""
        run_weights = dict.fromkeys(run_stages(config, overwrite=True).runs, 1.0)
        evaluations = {prior: evaluate(config, prior=prior, runs=run_weights) for prior in priors}
        return _collect_predictions(evaluations)

    def evaluate_probe(self, config, features):
        """Fit a linear probe on `features`, and return its predictions under each prior."""
        path = write_probe_scores(config.data.work / "probe.npz", features, self.dataset)
        return {prior: evaluate(config, prior=prior, scores=[path]).final for prior in PRIORS}


class CrossValidationProtocol:
    """Evaluation protocol that pools the labelled splits and predicts each segment out of fold."""

    title = "cross-validated"

    def __init__(self, config):
        self.dataset = load_pooled_dataset(config.data)
        self.segments = self.dataset.get_segments(self.dataset.splits)

    def evaluate_runs(self, config, priors):
        """Return the out-of-fold predictions of the runs of `config` under each of `priors`."""
        return _collect_predictions(
            {prior: cross_validate(config, prior=prior or "none").pooled for prior in priors}
        )

    def evaluate_probe(self, config, features):
        """Return the out-of-fold predictions of a linear probe on `features` under each prior."""
        classes = self.dataset.classes
        folds = []
        for fold in make_folds(classes, self.segments, choose_grouping(self.segments), None, {}):
            path = write_probe_scores(config.data.work / "probe.npz", features, fold.dataset)
            folds.append(ScoredFold(fold, {"probe": read_members(path, fold.dataset, "probe")}))
        members = {task: {"probe": 1.0} for task in TASKS}
        return {prior: combine_folds(folds, classes, members, (), prior) for prior in PRIORS}


def build_ablation_settings(preset):
    """Return the settings of runs that each omit one component of `preset`, by title."""
    branches = {name: branch.model_dump() for name, branch in preset.branches.items()}
    remaining_branches = {
        "context": ("motion", "scene"),
        "motion": ("scene", "context"),
        "images": ("motion",),
    }
    ablations = {
        component: {name: branches[name] for name in branch_names}
        for component, branch_names in remaining_branches.items()
    }
    ablations["names"] = {
        name: branch | {"class_names": False} for name, branch in branches.items()
    }
    run_settings = {"task": "action", "timeline": False}
    return {
        f"without {component}": run_settings | {"branches": ablation}
        for component, ablation in ablations.items()
    }


def build_recipe_settings(config_path):
    """Return the settings of the `fast` preset and of the baseline release's preset, by name."""
    baseline_run = load_config(config_path, BASELINE_RECIPE).train
    branches = {
        "fast": tomllib.loads(read_template("fast.toml"))["train"]["branches"],
        BASELINE: {name: branch.model_dump() for name, branch in baseline_run.branches.items()},
    }
    return {name: {"task": "action", "branches": table} for name, table in branches.items()}


def build_fusion_settings(preset):
    """Return the settings of the paper's models, by fusion.

    The video encoder of `preset` provides the clip feature `v`, and DETR's boxes provide `o`.
    """
    settings = preset.branches["motion"].model_dump(include={"backbone", "pooling"}) | {
        "frames": 8,
        "crop": 192,
        "clip_seconds": 10.0,
        "views": 3,
        "task": list(TASKS),
        "timeline": False,
        "epochs": 12,
        "batch_size": 4,
        "detections": {"detector": "facebook/detr-resnet-50", "size": 256, "fps": 1},
    }
    return {fusion: settings | {"fusion": fusion} for fusion in FUSIONS}


def measure_accuracy(data_directory, project_directory, with_fusions):
    """Evaluate every model on `data_directory`, and return the tables as text.

    A dataset that has a `val` split is evaluated on that split. Any other is cross-validated.
    """
    write_config(
        path := project_directory / "epic.toml", "own-data", data=data_directory, overwrite=True
    )
    config = load_config(path)
    protocol = (HoldoutProtocol if "val" in config.data.splits else CrossValidationProtocol)(config)

    def evaluate_run(run_name, settings, priors):
        click.echo(f"{data_directory.name}, {run_name}:")
        return protocol.evaluate_runs(
            load_config(path, {"runs": {run_name.replace(" ", "-"): settings}}), priors
        )

    click.echo(f"{data_directory.name}, own-data:")
    run_settings = build_recipe_settings(path) | build_ablation_settings(config.train)
    results = {"own-data": protocol.evaluate_runs(config, [None])}
    results |= {
        name: evaluate_run(name, settings, [None]) for name, settings in run_settings.items()
    }
    results["probe"] = protocol.evaluate_probe(
        config, read_probe_features(config, protocol.dataset)
    )
    if with_fusions:
        results |= {
            name: evaluate_run(name, settings, PRIORS)
            for name, settings in build_fusion_settings(config.train).items()
        }
    heading = f"{data_directory.name}, {protocol.title}: {len(protocol.segments):,} segments"
    return "\n\n".join(
        [heading, *format_tables(results, protocol.segments, load_subsets(config.data, ""))]
    )


def format_interval(outcome, segments, sign_option=""):
    """Return the mean of `outcome` (segments,) in percent, with its 95% interval."""
    low, high = bootstrap_intervals({"": outcome}, segments).bounds[""]
    return (
        f"{100 * outcome.mean():{sign_option}.1f} "
        f"({low:{sign_option}.0f} to {high:{sign_option}.0f})"
    )


def format_tables(results, segments, subsets):
    """Return the tables of accuracy by model, accuracy by prior, and gain over a baseline.

    `results` maps each model's name to its predictions for `segments`, by prior.
    """

    def compute_hits(predictions, target):
        return compute_outcomes(predictions, None, segments)[f"{target}_top1"]

    def format_cell(outcome, sign_option=""):
        return format_interval(outcome, segments, sign_option)

    def format_gain(predictions, baseline, target):
        return format_cell(
            compute_hits(predictions, target).astype(int) - compute_hits(baseline, target), "+"
        )

    default_predictions = {
        model_name: by_prior.get("frequency", by_prior[None])
        for model_name, by_prior in results.items()
    }
    model_rows = []
    for model_name, predictions in default_predictions.items():
        metrics = measure_predictions(predictions, segments, subsets)
        model_rows.append(
            [
                model_name,
                *(format_cell(compute_hits(predictions, target)) for target in TARGETS),
                *(f"{metrics['noun'][key]:.1f}" for key in ("mean_class_accuracy", "macro_f1")),
                f"{metrics['action']['ece']:.2f}",
            ]
        )
    prior_rows = [
        [model_name, *(format_cell(compute_hits(by_prior[prior], "action")) for prior in PRIORS)]
        for model_name, by_prior in results.items()
        if len(by_prior) > 1
    ]
    model_pairs = [
        ("own-data", model_name)
        for model_name in results
        if model_name != "own-data" and model_name not in FUSIONS
    ]
    model_pairs += [(model_name, "none") for model_name in FUSIONS[1:] if model_name in results]
    gain_rows = [
        [
            f"{model_name} over {baseline}",
            *(
                format_gain(default_predictions[model_name], default_predictions[baseline], target)
                for target in TARGETS
            ),
        ]
        for model_name, baseline in model_pairs
    ]
    metric_headings = "noun mean class accuracy", "noun macro-F1", "action ECE"
    return [
        tabulate(rows, headings, "github", disable_numparse=True)
        for rows, headings in (
            (model_rows, ["top-1, %", *TARGETS, *metric_headings]),
            (prior_rows, ["action top-1, %", "no prior", *PRIORS[1:]]),
            (gain_rows, ["gain in top-1", *TARGETS]),
        )
    ]


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--work", "work_directory", type=click.Path(path_type=Path), default=".bench/accuracy"
)
@click.option(
    "--fusions/--no-fusions",
    default=True,
    help="Also evaluate the paper's fusions, which require running a detector.",
)
def main(data, work_directory, fusions):
    """Measure accuracy on DATA.

    DATA is a directory of labelled videos, or the parent of `gtea`, `egtea_clips` and
    `egtea_stills`.
    """
    keep_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("epic").setLevel(logging.INFO)
    data = data.resolve()
    for directory in [data / name for name in DATASETS if (data / name).is_dir()] or [data]:
        try:
            click.echo(measure_accuracy(directory, work_directory / directory.name, fusions) + "\n")
        except EpicError as error:
            raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
