"""Tests of `epic init --recipe`, and of the comparison with the paper's results."""

import json
import os
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from epic_common.config_file import load_config
from epic_common.models.published import IMAGENET_MODELS
from epic_ensemble import job as ensemble_job
from epic_extract import zoo
from epic_manifests.manifest import load_manifest
from epic_train.job import TrainedRun
from epic_workflow import study
from helpers.epic_tree import make_ek55
from helpers.projects import invoke

SMALL_SETTINGS = {
    "finetune": {"detector": '"tiny.py"', "weights": "random", "epochs": 1},
    "finetune.variants.32x8d": {"detector": '"tiny.py"'},
    "detections": {"size": 64, "top_k": 2},
    "train": {"weights": "random", "frames": 2, "crop": 32, "epochs": 1},
}


def run_pipeline(project, *options):
    """Invoke `epic run` with `SMALL_SETTINGS` and `options`, and return its output."""
    settings = [
        f"--set={section}.{key}={value}"
        for section, table in SMALL_SETTINGS.items()
        for key, value in table.items()
    ]
    result = project.invoke("epic", "run", *settings, *options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def init_recipe(project, recipe):
    path = project.folder / "epic.toml"
    assert (
        invoke("epic", "init", "--config", path, "--recipe", recipe, "--overwrite").exit_code == 0
    )
    return load_config(path)


def filter_runs(project, run_names):
    """Remove all runs but `run_names` from the config, unless EPIC_WHOLE_RECIPES=1 (slow)."""
    if os.environ.get("EPIC_WHOLE_RECIPES"):
        if IMAGENET_MODELS["resnext101"] in (project.folder / "epic.toml").read_text():
            project.edit("epic.toml", IMAGENET_MODELS["resnext101"], "random")
        return
    header, *runs = (project.folder / "epic.toml").read_text().split("\n[runs.")
    for name in (run.partition("]")[0] for run in runs):
        if name not in run_names:
            header = re.sub(rf' *"{name}",?\n', "", header)
    selected_runs = [run for run in runs if run.partition("]")[0] in run_names]
    (project.folder / "epic.toml").write_text("\n[runs.".join([header, *selected_runs]))


@pytest.fixture
def small_test_splits(monkeypatch):
    manifest = load_manifest("ek55")
    manifest.submission.counts.update(test_s1=2, test_s2=2)
    monkeypatch.setattr(ensemble_job, "load_manifest", lambda _: manifest)


def describe_run(run):
    """Return (task, backbone, fusion, object features), with "flow" as the flow I3D's backbone."""
    detections = run.detections
    objects = f"{detections.detector} {detections.features}" if run.detector else None
    return run.task, "flow" if run.modality == "flow" else run.backbone, run.fusion, objects


def test_recipes_define_all_models_of_paper_tables(tmp_path):
    project = make_ek55(tmp_path, "mp4")
    (tmp_path / "weights").mkdir()
    for name in ("resnet-50-kinetics.pth", "resnext-101-kinetics.pth"):
        (tmp_path / "weights" / name).touch()
    head_features = "finetuned:32x8d head"
    backbone_features = "finetuned backbone"
    members = {
        *(
            ("verb", backbone, "none", None)
            for backbone in ("resnet50-hara", "resnext101", "i3d", "flow")
        ),
        ("verb", "resnet50-hara", "gfa-a", head_features),
        *(("noun", backbone, "none", None) for backbone in ("resnet50-hara", "resnext101", "i3d")),
        ("noun", "resnet50-hara", "gfa-a", head_features),
        ("noun", "resnet50-hara", "gfa-a", backbone_features),
        ("noun", "resnext101", "gfa-a", head_features),
        ("noun", "i3d", "gfa-b", head_features),
        ("noun", "i3d", "gfa-b", backbone_features),
    }
    concat_models = {
        ("noun", backbone, "concat", backbone_features) for backbone in ("resnet50-hara", "i3d")
    }
    for recipe, expected in {"study": members | concat_models, "submission": members}.items():
        config = init_recipe(project, recipe)
        assert sorted(map(describe_run, config.runs.values()), key=str) == sorted(expected, key=str)
        names = [*config.ensemble.verb, *config.ensemble.noun]
        assert {describe_run(config.runs[name]) for name in names} == members
        assert {(run.frames, run.crop) for run in config.runs.values()} == {(64, 224)}
        assert {(run.backbone, Path(run.weights).name) for run in config.runs.values()} == {
            ("resnet50-hara", "resnet-50-kinetics.pth"),
            ("resnext101", "resnext-101-kinetics.pth"),
            ("i3d", "kinetics"),
        }
    for variant, expected in {"": (64, 4), "32x8d": (32, 8)}.items():
        detector = config.finetune.select_variant(variant).detector
        backbone = zoo.read_config(zoo.get_zoo_entry(detector)[0]).model.backbone
        assert (backbone.depth, backbone.groups, backbone.base_width) == (101, *expected)
        assert zoo.get_weights_url(detector).endswith(".pth")


def test_init_reports_substitutes_for_missing_hara_weights(tmp_path):
    make_ek55(tmp_path, "mp4")
    path = tmp_path / "study.toml"
    output = invoke("epic", "init", "--config", path, "--recipe", "study").stdout
    assert "no resnet-50-kinetics.pth, so pytorchvideo's ResNet-50 is used instead" in output
    assert "no resnext-101-kinetics.pth, so an inflated ImageNet model is used instead" in output
    runs = load_config(path).runs
    assert runs["noun-resnet50-2048-gfa-a"].weights == "kinetics"
    assert runs["verb-resnext101"].weights == "timm/resnext101_32x4d.gluon_in1k"


def test_paper_table_pairs_each_run_with_published_accuracy(tmp_path, monkeypatch):
    config = init_recipe(make_ek55(tmp_path, "mp4"), "study")
    top1 = {name: float(index) for index, name in enumerate(config.runs)}
    runs = {
        name: TrainedRun(tmp_path, True, {"val": {"top1": value, "top5": value + 50}})
        for name, value in top1.items()
    }
    unweighted_metrics = {task: {"top1": 20.0, "top5": 40.0} for task in ("verb", "noun", "action")}
    reweighted_metrics = {"action": {"top1": 21.0, "top5": 43.0}}
    evaluation = SimpleNamespace(
        plain=unweighted_metrics, metrics=reweighted_metrics, prior="frequency"
    )
    monkeypatch.setattr(study, "Ensemble", lambda *_, **__: None)
    monkeypatch.setattr(study, "measure_ensemble", lambda *_: evaluation)
    text = study.format_paper_table(config, runs, evaluation)
    rows = {tuple(map(float, re.findall(r"-?\d+\.\d\d", line))) for line in text.splitlines()}
    for name, (paper_top1, paper_top5) in {
        "verb-resnet50": (55.62, 81.60),
        "verb-resnext101": (57.43, 81.46),
        "verb-i3d-rgb": (59.38, 82.78),
        "verb-i3d-flow": (56.65, 80.79),
        "verb-resnet50-1024-gfa-a": (57.61, 82.64),
        "noun-resnet50": (25.07, 46.84),
        "noun-resnext101": (25.68, 46.52),
        "noun-i3d-rgb": (27.92, 52.85),
        "noun-resnet50-1024-gfa-a": (31.79, 56.80),
        "noun-resnet50-2048-gfa-a": (32.99, 57.81),
        "noun-resnext101-1024-gfa-a": (30.79, 56.69),
        "noun-i3d-rgb-1024-gfa-b": (31.14, 58.42),
        "noun-i3d-rgb-2048-gfa-b": (34.13, 60.36),
    }.items():
        assert (top1[name], paper_top1, top1[name] + 50, paper_top5) in rows, name
    for name, paper_top1 in {"resnet50": 29.74, "i3d-rgb": 23.97}.items():
        measured_top1 = top1[f"noun-{name}-2048-concat"]
        assert (measured_top1, paper_top1, measured_top1 + 50) in rows
    verb_gain = top1["verb-resnet50-1024-gfa-a"] - top1["verb-resnet50"]
    assert rows >= {
        (20, 61.44, 40, 83.60),
        (20, 63.15, 40, 84.57),
        (20, 39.09, 40, 65.00),
        (20, 27.68, 40, 48.07),
        (21, 28.98, 43, 49.78),
        (1, 1.30, 3, 1.71),
        (verb_gain, 1.99, verb_gain, 1.04),
    }
    for note in (
        "use pytorchvideo's ResNet-50",
        "resnext101 was pretrained on ImageNet",
        "Visual Genome",
    ):
        assert note in text


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mp4", "tars"])
def test_study_recipe_prints_paper_table(tmp_path, layout):
    project = make_ek55(tmp_path, layout)
    if layout == "tars":
        (tmp_path / "annotations/EPIC_train_object_labels.csv").unlink()
    init_recipe(project, "study")
    filter_runs(
        project,
        ["verb-i3d-rgb", "verb-i3d-flow", "noun-i3d-rgb-2048-gfa-b", "noun-i3d-rgb-1024-gfa-b"],
    )
    flow_option = "--set=flow.method=" + ("official" if layout == "tars" else "dis")
    dry_run_output = run_pipeline(project, flow_option, "--dry-run")
    assert re.search(r"detections \(head\) +3 of 3 videos pending +[\d.]+ MB", dry_run_output)
    assert not project.work.exists()
    output = run_pipeline(project, flow_option)
    assert re.search(r"two-stream I3D +[\d.]+ +61\.44", output)
    assert re.search(r"gain of re-weighting +-?[\d.]+ +1\.30", output)
    assert (
        ("tiny.py was used unchanged" in output) == ("256p frames" in output) == (layout == "tars")
    )
    assert (project.work / "detector-32x8d").exists() == (layout == "mp4")
    assert run_pipeline(project, flow_option) == output
    assert run_pipeline(project, flow_option, "--dry-run").count("pending") == 1


@pytest.mark.parametrize("layout", ["mp4", "tars"])
@pytest.mark.usefixtures("small_test_splits")
@pytest.mark.slow
def test_submission_recipe_trains_on_all_labels_and_writes_zip(tmp_path, layout):
    project = make_ek55(tmp_path, layout)
    init_recipe(project, "submission")
    filter_runs(project, ["final-verb-i3d-flow", "final-noun-i3d-rgb-2048-gfa-b"])
    assert "submission.zip: 4 segments" in run_pipeline(project)
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        results = json.loads(archive.read("unseen.json"))["results"]
    assert list(results) == ["8", "9"]
    # Uids 4 and 5 are validation segments: their pairs are in the prior too.
    prior_pairs = {pair for pair, score in results["8"]["action"].items() if score > -6}
    assert prior_pairs == {f"{uid % 2},{uid % 3}" for uid in range(6)}
    assert "trained on 'val'" in project.invoke("epic-ensemble").stderr


@pytest.mark.usefixtures("small_test_splits")
@pytest.mark.slow
def test_anticipation_recipe_writes_anticipation_submission(tmp_path):
    project = make_ek55(tmp_path, "mp4")
    (tmp_path / "annotations/EPIC_train_object_labels.csv").unlink()
    init_recipe(project, "anticipation")
    check_result = project.invoke("epic", "check", "--set=train.anticipation=0.5")
    assert "forbids frames from the last second" in check_result.output
    results = run_pipeline(project, "--set=train.backbone=resnet18")
    assert "class-mean top-5 recall" in results
    assert "re-weighted" not in results
    with zipfile.ZipFile(tmp_path / "anticipation.zip") as archive:
        assert json.loads(archive.read("seen.json"))["challenge"] == "action_anticipation"


def test_submission_rejects_incomplete_test_splits(tmp_path):
    project = make_ek55(tmp_path, "mp4")
    scores = {"verb_output": np.zeros((4, 125)), "noun_output": np.zeros((4, 352))}
    np.savez(tmp_path / "scores.npz", uid=[6, 7, 8, 9], **scores)
    result = project.invoke(
        "epic-ensemble", "--scores", tmp_path / "scores.npz", "--submission", tmp_path / "s.zip"
    )
    assert "requires 8047 segments in test_s1" in result.stderr
    assert not (tmp_path / "s.zip").exists()
