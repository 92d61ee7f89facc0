"""Tests of `epic init` on common directory layouts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.config_file import load_config
from epic_common.segments import Segment
from epic_manifests.dataset import load_dataset
from epic_manifests.holdout import choose_validation
from helpers.exports import create_region, format_label_studio_json
from helpers.labels import TIME_HEADER, write_file
from helpers.projects import invoke
from helpers.videos import steady, texture, write_video


def run_init(directory, *options):
    """Run `epic init` in `directory`, and return the config's `[data]` and the output."""
    result = invoke("epic", "init", "--config", directory / "epic.toml", "--overwrite", *options)
    assert result.exit_code == 0, result.output
    return load_config(directory / "epic.toml").data, result.stdout


def format_labels(video_ids, label_suffix=""):
    """Return a CSV label table with two segments for each of `video_ids`."""
    lines = (
        f"\n{video_id},{index},{index + 1},{verb}{label_suffix}"
        for video_id in video_ids
        for index, verb in enumerate("xy")
    )
    return f"{TIME_HEADER},verb" + "".join(lines)


def get_videos_by_split(data_config):
    return {
        name: {segment.video_id for segment in segments}
        for name, segments in load_dataset(data_config).splits.items()
    }


@pytest.mark.parametrize(
    ("video_ids", "grouping"),
    [
        ([f"P{index}_{letter}" for index in range(5) for letter in "ab"], "participant"),
        ([f"S_{index}" for index in range(5)], "video"),
    ],
)
def test_init_holds_out_one_fifth_without_validation_split(tmp_path, video_ids, grouping):
    write_file(tmp_path, "my labels.csv", format_labels(video_ids))
    write_file(tmp_path, "classes.csv", "id,name\n0,x")
    data_config, output = run_init(tmp_path)
    (held_out_group,) = data_config.val_participants or data_config.val_videos
    assert f"held out 1 {grouping}, " in output
    assert held_out_group in output
    held_out_ids = {video_id for video_id in video_ids if video_id.startswith(held_out_group)}
    assert get_videos_by_split(data_config) == {
        "train": set(video_ids) - held_out_ids,
        "val": held_out_ids,
    }


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 3)), min_size=1))
def test_choose_validation_returns_proper_subset_of_groups(rows):
    segments = [
        Segment("", f"{participant}_{video_index}", str(participant), 0, 1, verb, None)
        for participant, video_index, verb in rows
    ]
    grouping, names = choose_validation(segments)
    groups = {
        segment.participant if grouping == "participants" else segment.video_id
        for segment in segments
    }
    assert set(names) < groups
    assert bool(names) == (len({segment.video_id for segment in segments}) > 1)


def test_init_detects_class_directories_and_holds_out_each_class(tmp_path):
    for index in range(10):
        name = ("grooming", "rearing")[index % 2]
        write_video(
            tmp_path / f"clips/{name}/{name}_{index}.mp4",
            [0],
            lambda _, seed=index: texture(16, 16, seed),
        )
    data_config, output = run_init(tmp_path)
    assert "2 classes: 'grooming', 'rearing'." in output
    dataset = load_dataset(data_config)
    assert dataset.classes == {"verb": ("grooming", "rearing"), "noun": ()}
    assert sorted(segment.verb for segment in dataset.get_split("val")) == [0, 1]
    for split in ("Train", "valid"):
        write_video(tmp_path / f"other/{split}/a/{split}.mp4", steady(5, 1))
    data_config, _ = run_init(tmp_path, "--data", tmp_path / "other")
    assert get_videos_by_split(data_config) == {
        "train": {"Train/a/Train"},
        "val": {"valid/a/valid"},
    }


@pytest.mark.parametrize(
    "files",
    [
        {"labels_train.csv": format_labels("a"), "labels_validation.csv": format_labels("b")},
        {"labels/train/a.csv": format_labels("a"), "labels/dev/b.csv": format_labels("b")},
        {"all.csv": f"{TIME_HEADER},verb,subset\na,0,1,x,training\nb,0,1,x,validation"},
    ],
)
def test_init_infers_splits_from_names(tmp_path, files):
    for name, text in files.items():
        write_file(tmp_path, name, text)
    assert get_videos_by_split(run_init(tmp_path)[0]) == {"train": {"a"}, "val": {"b"}}


def test_init_options_resolve_ambiguous_labels(tmp_path):
    write_file(tmp_path, "one.csv", format_labels("ab").replace("start_timestamp", "Anfang"))
    for name in ("two.csv", "two.tsv"):
        write_file(tmp_path, name, format_labels("cd"))
    options = ("init", "--config", tmp_path / "epic.toml")
    assert "several formats" in invoke("epic", *options).stderr
    assert (
        "no column start_timestamp"
        in invoke("epic", *options, "--labels", tmp_path / "one.csv").stderr
    )
    assert not (tmp_path / "epic.toml").exists()
    data_config, _ = run_init(
        tmp_path, "--labels", tmp_path / "one.csv", "--set=data.columns.start_timestamp=Anfang"
    )
    assert set.union(*get_videos_by_split(data_config).values()) == {"a", "b"}


def test_init_detects_official_layouts_and_releases(tmp_path):
    write_file(tmp_path, "epic-kitchens-55-annotations/EPIC_train_action_labels.csv", "")
    write_file(tmp_path, "videos/train/P01/P01_01.MP4", "")
    assert run_init(tmp_path)[0].videos == tmp_path / "videos"
    write_file(tmp_path, "frames_rgb_flow/rgb/train/P01/P01_01.tar", "")
    data_config, _ = run_init(tmp_path)
    assert (data_config.dataset, data_config.videos) == ("ek55", tmp_path)
    write_file(tmp_path, "epic-kitchens-100-annotations/EPIC_100_train.csv", "")
    data_config, output = run_init(tmp_path)
    assert (data_config.dataset, data_config.annotations.name) == (
        "ek100",
        "epic-kitchens-100-annotations",
    )
    assert "selected EPIC-KITCHENS-100. Pass --dataset ek55" in output
    assert run_init(tmp_path, "--dataset", "ek55")[0].dataset == "ek55"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["overhead/1.mp4", "gripper/1.mp4"], "'gripper', 'overhead' could be classes"),
        (["train/anna/1.mp4", "val/ben/2.mp4"], "could be classes"),
        (["train/cam_a/1.mp4", "train/cam_b/1.mp4", "val/cam_a/2.mp4"], "could be classes"),
        (["videos/a.mp4"], "1 video and no labels"),
        (["videos/a.mp4", "scores.json"], "Pass one of scores.json as --labels"),
        (["study.boris.gz"], "Pass one of study.boris.gz as --labels"),
    ],
)
def test_init_rejects_directory_without_readable_labels(tmp_path, files, message):
    for name in files:
        write_file(tmp_path, name, "")
    assert message in invoke("epic", "init", "--config", tmp_path / "epic.toml").stderr
    assert not (tmp_path / "epic.toml").exists()


def test_init_suggests_frame_rate_for_label_studio_export(tmp_path):
    write_file(
        tmp_path,
        "export.json",
        format_label_studio_json({"result": [create_region("action", 1, 9, "lift")]}),
    )
    message = invoke("epic", "init", "--config", tmp_path / "epic.toml").stderr
    assert "Set data.frame_rate to that value (24" in message
    assert "frame_rate=" not in message
