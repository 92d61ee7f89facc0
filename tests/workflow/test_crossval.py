"""Tests of `epic crossval`, compared with ordinary runs on the same folds."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

from epic_common.config import StackConfig
from epic_common.errors import EpicError
from epic_common.stores.migrations import get_fold_name_settings
from epic_ensemble.job import evaluate
from epic_workflow.crossval import cross_validate
from epic_workflow.pipeline import run_stages

pytestmark = pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training")

TWO_RUNS = """
[runs.both]
task = ["verb", "noun"]
[runs.motion]
timeline = false
task = "noun"
branches = { motion = { backbone = "video", crop = 32 } }
"""


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def add_label_noise(project):
    """Change three labels, so that the metrics are below 100% and differ between folds."""
    project.edit("train.csv", "P0_0,0.2,1.2,cut,tomato", "P0_0,0.2,1.2,wash,leek")
    project.edit("train.csv", "P1_2,1.5,2.8,wash,plum", "P1_2,1.5,2.8,cut,rice")
    project.edit("val.csv", "P2_1,1.5,2.8,wash,leek", "P2_1,1.5,2.8,cut,plum")


@pytest.mark.parametrize("prior", [None, "frequency", "conditional"])
def test_fold_predictions_match_run_trained_on_other_folds(stacked, prior):
    add_label_noise(stacked)
    if prior:
        stacked.append("epic.toml", '[runs.both]\ntask = ["verb", "noun"]')
    result = cross_validate(stacked.config(), prior=prior)
    assert [fold.held_out for fold in result.folds] == [["P0"], ["P1"], ["P2"]]
    assert not (stacked.work / "runs").exists()
    run_stages(stacked.config())
    expected = evaluate(stacked.config(), prior=prior)
    fold_rows = [row for row in read_csv_rows(result.pooled.predictions) if row.pop("fold") == "3"]
    assert fold_rows == [row | {"repeat": "1"} for row in read_csv_rows(expected.predictions)]
    assert result.folds[2].metrics["action"] == pytest.approx(expected.metrics["action"])


def test_metrics_match_predictions_and_count_unseen_class_as_error(stacked):
    add_label_noise(stacked)
    options = "--by", "video", "--folds", 4, "--seeds", 2, "--json"
    result = json.loads(stacked.invoke("epic", "crossval", *options).stdout)
    assert [len(result[key]) for key in ("folds", "seeds")] == [4, 2]
    assert result["unlearnable"] == {"verb": 0, "noun": 1}
    rows = read_csv_rows(stacked.work / "crossval/predictions.csv")
    seed_metrics = []
    for repeat in "12":
        seed_rows = [row for row in rows if row["repeat"] == repeat]
        assert len({row["narration_id"] for row in seed_rows}) == len(seed_rows) == 18
        targets, predictions = (
            np.array([row[key] for row in seed_rows]) for key in ("true_noun", "noun")
        )
        assert "rice" not in predictions[targets == "rice"]
        seed_metrics.append(
            [(targets == predictions).mean(), f1_score(targets, predictions, average="macro")]
        )
    metric_names = "top1", "macro_f1"
    assert [result["noun"][name] for name in metric_names] == pytest.approx(
        100 * np.mean(seed_metrics, axis=0)
    )
    expected_sd = 100 * np.std(seed_metrics, axis=0, ddof=1)
    assert [result["sd"]["noun"][name] for name in metric_names] == pytest.approx(expected_sd)
    low, high = result["intervals"]["noun_top1"]
    assert low < result["noun"]["top1"] < high


def test_held_out_labels_do_not_affect_fold_predictions(stacked):
    def predict_folds():
        rows = read_csv_rows(cross_validate(stacked.config()).pooled.predictions)
        return [
            [(row["noun"], row["action_score"]) for row in rows if row["fold"] == fold]
            for fold in "13"
        ]

    original_predictions = predict_folds()
    stacked.edit("val.csv", "leek", "apple")
    edited_predictions = predict_folds()
    assert (
        edited_predictions[0] == original_predictions[0],
        edited_predictions[1] == original_predictions[1],
    ) == (False, True)


def test_fold_directory_names_depend_on_fixed_settings():
    settings = {"fusion": "stack", "branches": {"b": {"backbone": "some/encoder"}}}
    name_settings = get_fold_name_settings(StackConfig(task="action", **settings).get_fingerprint())
    assert {key.removeprefix("branches.b.") for key in name_settings} == {
        *("task", "fusion", "clip_seconds", "anticipation", "views", "splits", "precision", "seed"),
        *("branches", "backbone", "pooling", "frames", "fps", "context", "crop", "crop_scale"),
        *("whole_frame", "class_names"),
    }


@pytest.mark.slow
def test_rerun_trains_only_new_seeds_and_reuses_features(stacked):
    def get_file_versions():
        files = [*stacked.work.rglob("model.safetensors"), *stacked.work.rglob("*.h5")]
        return {(path, path.stat().st_mtime_ns) for path in files}

    initial_versions = get_file_versions()
    first_result = cross_validate(stacked.config())
    first_run_versions = get_file_versions()
    assert cross_validate(stacked.config(), seeds=2).seeds[0] == first_result.metrics
    assert initial_versions < first_run_versions < get_file_versions()
    assert (
        len(first_run_versions - initial_versions),
        len(get_file_versions() - first_run_versions),
    ) == (3, 3)


@pytest.mark.slow
def test_runs_are_compared_pairwise_on_common_targets(stacked):
    add_label_noise(stacked)
    stacked.append("epic.toml", TWO_RUNS)
    result = cross_validate(stacked.config(), prior="fitted")
    (comparison,) = result.comparisons
    top1 = {name: run.metrics["noun"]["top1"] for name, run in result.runs.items()}
    assert comparison.gain == pytest.approx(top1[comparison.run] - top1[comparison.other])
    assert comparison.interval[0] <= comparison.gain <= comparison.interval[1]
    assert "Pairwise comparisons" in str(result)
    stacked.edit("epic.toml", '[runs.both]\ntask = ["verb", "noun"]', "")
    assert cross_validate(stacked.config()).metrics == result.runs["motion"].metrics


@pytest.mark.slow
def test_cross_validate_supports_paper_model(extracted):
    result = cross_validate(extracted.config(train={"epochs": 1}))
    assert (result.by, result.pooled.segments, result.pooled.prior) == (
        "participant",
        9,
        "frequency",
    )
    # Only video A has the verb "open", and only video B has the noun "onion".
    assert result.unlearnable == {"verb": 3, "noun": 3}
    assert [fold.metrics["action"]["top1"] for fold in result.folds[:2]] == [0, 0]


def test_duplicate_videos_are_assigned_to_same_fold(stacked):
    shutil.copy(stacked.folder / "videos/P0_0.mp4", stacked.folder / "videos/copy.mp4")
    stacked.append("train.csv", "c,copy,0.2,1.2,cut,tomato,P9\n")
    folds = cross_validate(stacked.config()).folds
    assert [fold.held_out for fold in folds] == [["P0", "P9"], ["P1"], ["P2"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"folds": 4}, "Pass --folds 3"), ({"folds": 1}, "folds = 1"), ({"seeds": 0}, "seeds = 0")],
)
def test_cross_validate_rejects_invalid_options(stacked, options, message):
    with pytest.raises(EpicError, match=message):
        cross_validate(stacked.config(), **options)
