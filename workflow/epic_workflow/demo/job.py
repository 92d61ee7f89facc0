"""The demo and its ablation, which run the normal pipeline on a generated data set."""

import logging
import statistics
from pathlib import Path

from tabulate import tabulate

from epic_common.config import TASKS, Config
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.files import write_text
from epic_ensemble.job import evaluate
from epic_workflow.demo.videos import generate_videos
from epic_workflow.init_config import read_template
from epic_workflow.pipeline import run_pipeline, run_stages

log = logging.getLogger("epic.demo")

_MARKER_FILE = ".epic-demo"
_VIDEO_COUNTS = {"train": 12, "val": 4}
_FUSIONS = ("none", "concat", "gfa-a", "gfa-b")
_SEEDS = (0, 1, 2)


def prepare_demo(directory: Path) -> Path:
    """Generate the data set in `directory` if missing, and return the path of `epic.toml`."""
    config_path = directory / "epic.toml"
    if not (directory / _MARKER_FILE).exists() and directory.exists() and any(directory.iterdir()):
        raise EpicError(f"{directory} contains other files. Pass a new or empty --dir.")
    if not config_path.exists():
        log.info("Generating videos in %s.", directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _MARKER_FILE).touch()
        generate_videos(directory, _VIDEO_COUNTS)
        write_text(directory / "small_faster_rcnn.py", read_template("small_faster_rcnn.txt"))
        write_text(config_path, read_template("demo.toml"))
    return config_path


def run_demo(directory: Path) -> str:
    """Fine-tune, extract, train both tasks and evaluate the ensemble. Return the result text."""
    members = {f"ensemble.{task}": task for task in TASKS}
    return run_pipeline(load_config(prepare_demo(directory), members), timelines=True)


def run_ablation(directory: Path) -> str:
    """Train each fusion for both tasks with three seeds, and return the table of means."""
    runs = {
        f"runs.{task}-{fusion}-seed{seed}": {"task": task, "fusion": fusion, "seed": seed}
        for fusion in _FUSIONS
        for seed in _SEEDS
        for task in TASKS
    }
    config = load_config(prepare_demo(directory), runs)
    run_stages(config)
    rows = []
    for fusion in _FUSIONS:
        columns = zip(*(_evaluate_top1(config, fusion, seed) for seed in _SEEDS), strict=True)
        rows.append(
            [
                fusion,
                *(
                    f"{statistics.mean(top1):.1f} ± {statistics.stdev(top1):.1f}"
                    for top1 in columns
                ),
            ]
        )
    table = tabulate(rows, ["fusion", "verb", "noun", "action", "action, re-weighted"])
    return (
        f"Validation top-1 in percent: mean ± standard deviation of {len(_SEEDS)} seeds\n\n{table}"
    )


def _evaluate_top1(config: Config, fusion: str, seed: int) -> list[float]:
    """Return the verb, noun, action and re-weighted action top-1 for `fusion` and `seed`."""
    runs = {f"{task}-{fusion}-seed{seed}": 1.0 for task in TASKS}
    result = evaluate(config, prior="frequency", runs=runs)
    unweighted_top1 = [result.plain[target]["top1"] for target in (*TASKS, "action")]
    return [*unweighted_top1, result.metrics["action"]["top1"]]
