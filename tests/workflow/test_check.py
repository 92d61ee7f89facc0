"""Tests of `epic check`, and of the checks that precede extraction."""

import os
import re
import shutil

import pytest

from epic_common import files
from epic_train.job import train
from epic_workflow.check.job import check
from helpers.epic_tree import make_ek55, write_frames
from helpers.projects import HEADER
from helpers.videos import draw_timestamp, steady, write_truncated_video, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


def get_errors(project, **options):
    """Return the errors of `check` as one string. `settings` overrides the config."""
    settings = options.pop("settings", {})
    return "\n".join(check(project.config(**settings), **options).problems)


def test_check_accepts_valid_project_and_writes_nothing(project):
    result = project.invoke("epic", "check", "--deep")
    assert result.exit_code == 0
    assert "train 6, val 3, test 1" in result.stdout
    assert "No problems found" in result.stdout
    assert not project.work.exists()


def test_check_lists_every_error_with_its_fix(project, server):
    video_directory = project.folder / "videos"
    write_truncated_video(video_directory / "B.mp4")
    project.write_scene("twice", 1, 1), project.write_scene("deeper/twice", 2, 1)
    (video_directory / "empty.mp4").touch()
    for frame in sorted(write_frames(video_directory / "P01_01", draw_timestamp, 60, 1).iterdir())[
        5:29
    ]:
        frame.unlink()
    tar_path = write_frames(video_directory / "P01_02.tar", draw_timestamp, 60, 1)
    tar_path.write_bytes(tar_path.read_bytes()[:20480])
    video_ids = ["missing", "twice", "empty", "P01_01", "P01_02"]
    project.append(
        "test.csv",
        "".join(f"{name}_1,{name},0,1\n" for name in video_ids) + "late,C,3,14\nA0,A,3,4\n",
    )
    project.append("train.csv", "bad,A,soon,1,cut,door\n")
    project.append("val.csv", "copy,A,0.4,1.6,open,door\nodd,A,3,3.5,open,dorr\n")
    (project.folder / "nouns.txt").write_text("door\nonion")
    settings = [
        "data.noun_classes=nouns.txt",
        f"train.weights={server}/w.pth",
        "detections.weights=d.pth",
    ]
    result = project.invoke("epic", "check", *(f"--set={setting}" for setting in settings))
    assert result.exit_code == 1
    for expected in [
        r"line 8: 'soon' is not a time: expected",
        r"repeated:\n  A0: .*train.csv line 2, .*test.csv line 9",
        r"add them to the class list:\n  .*val.csv line 6: 'dorr'. Did you mean 'door'",
        r"val: .*its training data: .* most of copy. Assign each time range .* only one split",
        r"B: .*truncated: it declares 20.00 s .*download it again",
        r"missing: the video is missing.*Add the file",
        r"twice: several different files .*Use a path as the id, such as deeper/twice",
        r"empty: .*is empty. Copy",
        r"P01_01: .*is missing 24 of its first 60 .*Unpack",
        r"P01_02: .*truncated. Download",
        r"C: the video lasts 4.00 s.*late \(14.00 s\). Correct",
        r"Cannot reach .*w.pth .*404.*Set train.weights",
        r"d.pth: no such file. Correct",
    ]:
        assert re.search(expected, result.stderr), expected
    assert "13 problems" in result.stderr


def test_only_deep_check_detects_corrupt_frames(project):
    path = write_video(project.folder / "videos/A.mp4", steady(30, 4), options={"g": "1"})
    video_bytes = bytearray(path.read_bytes())
    video_bytes[len(video_bytes) // 4 : len(video_bytes) // 2] = bytes(
        len(video_bytes) // 2 - len(video_bytes) // 4
    )
    path.write_bytes(video_bytes)
    assert not get_errors(project)
    assert re.fullmatch(r"A: .*is damaged.*", get_errors(project, deep=True))


def test_check_reports_stale_model_but_not_stale_cache(extracted):
    train(extracted.config(train={"epochs": 1}), "verb")
    assert re.fullmatch(
        r"train verb requires --overwrite: epochs was 1, is 2\. To keep.*", get_errors(extracted)
    )
    shutil.rmtree(extracted.work / "runs")
    extracted.write_scene("A", seed=7)
    extracted.append("val.csv", "B9,B,3,3.9,cut,onion\n")
    (extracted.folder / "videos/C.mp4").unlink()
    assert not get_errors(extracted)


def test_check_and_stages_report_insufficient_disk_space(extracted, monkeypatch):
    monkeypatch.setattr(files, "get_free_bytes", lambda _: 100_000)
    extracted.append("val.csv", "bad,A,soon,1,cut,door\n")
    assert re.search(
        r"requires about 180.0 MB more, but only 0.1 MB are free", get_errors(extracted)
    )
    extracted.edit("val.csv", "bad,A,soon,1,cut,door\n", "")
    assert "0.1 MB are free" in extracted.invoke("epic-train", "--task", "verb").stderr
    assert "0.1 MB are free" in extracted.invoke("epic-extract", "flow").stderr


def test_check_reports_missing_flow_and_box_images(tmp_path):
    project = make_ek55(tmp_path, "tars")
    next(tmp_path.glob("**/flow/**/P02_01.tar")).unlink()
    next(tmp_path.glob("**/object_detection_images/**/P01_01.tar")).unlink()
    settings = {
        "detections": {"detector": "finetuned"},
        "finetune": {
            "detector": "tiny.py",
            "weights": "random",
            "boxes": "annotations/EPIC_train_object_labels.csv",
        },
        "train": {"modality": "flow", "weights": "random"},
        "flow": {"method": "official"},
    }
    for deep in (False, True):
        flow_error, image_error = get_errors(project, settings=settings, deep=deep).splitlines()
        assert flow_error.startswith("P02_01: its flow frames are missing")
        assert image_error.startswith("2 images of")


@pytest.mark.usefixtures("full_resnet18")
def test_check_uses_downloaded_weights_offline(project, server, tmp_path):
    import torch
    import torchvision

    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "w.pth")
    settings = {"train": {"weights": f"{server}/w.pth"}}
    assert not get_errors(project, settings=settings)
    assert not (tmp_path / "cache").exists()
    assert not get_errors(project, settings=settings, download=True)
    (tmp_path / "w.pth").unlink()
    assert not get_errors(project, settings=settings)
    settings["train"]["backbone"] = "resnet50"
    assert "do not match the model" in get_errors(project, settings=settings, download=True)


@pytest.mark.parametrize(
    ("setting", "row", "message"),
    [
        ("train.weights=kinetics", "", "has no Kinetics weights"),
        ("train.backbone=./nowhere/encoder", "", "nowhere/encoder"),
        ('ensemble.prior="fitted"', "", "has only one"),
        ("train.epochs=1", "copy,A,0.4,1.6,open,door\n", "to only one split"),
    ],
)
def test_run_rejects_invalid_training_setup_before_extraction(project, setting, row, message):
    project.edit("val.csv", (project.folder / "val.csv").read_text().split("\n", 2)[2], row)
    assert message in project.invoke("epic", "run", "--set", setting).stderr
    assert not project.work.exists()


def test_check_validates_videos_despite_unparsable_split(project):
    (project.folder / "val.csv").write_text("nothing here")
    (project.folder / "test.csv").write_text(f"{HEADER}\nx,missing,0,1")
    assert re.fullmatch(
        r".*val.csv has no column .*\nmissing: the video is missing.*", get_errors(project)
    )


@pytest.mark.slow
def test_check_reports_uncached_hub_weights_offline(project, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    process = project.start(
        "epic", "check", "--set=train.weights=timm/resnet18.a1_in1k", env=environment
    )
    assert "Cannot reach 'timm/resnet18.a1_in1k' on Hugging Face" in process.communicate()[1]


@pytest.mark.parametrize("command", ["check", "run", "crossval"])
@pytest.mark.parametrize("section", ["train", "detections"])
def test_commands_reject_corrupt_weights_before_extraction(project, command, section):
    (project.folder / "w.pth").write_bytes(b"PK\x03\x04 truncated")
    result = project.invoke("epic", command, f"--set={section}.weights=w.pth")
    assert "w.pth is damaged" in result.stderr
    assert not (project.work / "clips").exists()


def test_run_downloads_and_loads_weights_before_extraction(project, server, tmp_path):
    import torch

    torch.save({"conv1.weight": torch.zeros(1, 1, 1, 1)}, tmp_path / "w.pth")
    result = project.invoke("epic", "run", f"--set=train.weights={server}/w.pth")
    assert "do not match the model" in result.stderr
    assert not project.work.exists()
