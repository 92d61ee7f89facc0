"""Resolution of video ids, and detection of training data in evaluation splits."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_common.video.ids import get_file_stem
from epic_common.video.sources import VideoSources
from epic_manifests.leaks import check_data_leakage
from helpers.labels import TIME_HEADER, list_rows, load_labels, write_file
from helpers.videos import texture

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


@pytest.mark.slow
def test_unicode_and_nested_video_names_pass_all_stages(project):
    names = {"A": "rec 1/world", "B": "rec  2\u3000b\u202fAM/world", "C": "料" * 80}
    for old_name, new_name in names.items():
        path = project.folder / "videos" / unicodedata.normalize("NFD", f"{new_name}.mp4")
        path.parent.mkdir(exist_ok=True)
        (project.folder / f"videos/{old_name}.mp4").rename(path)
    frames = [Image.fromarray(texture(64, 96, seed)) for seed in range(10)]
    frames[0].save(
        project.folder / "videos/é.gif", save_all=True, append_images=frames, duration=100
    )
    for table in ("train.csv", "val.csv", "test.csv"):
        text = (project.folder / table).read_text()
        for old_name, new_name in names.items():
            text = text.replace(f",{old_name},", f",{new_name},")
        (project.folder / table).write_text(text)
    project.append("train.csv", "G0,e\u0301.GIF,0,0.9,cut,door\n")
    for command in ("check", "run", "report"):
        result = project.invoke("epic", command, "--set=train.epochs=1")
        assert result.exit_code == 0, result.output
    assert len(list(project.work.glob("clips/*.mp4"))) == 4


@given(st.text(min_size=1, max_size=300), st.text(min_size=1, max_size=300))
def test_file_stem_is_unique_bounded_and_has_no_separator(video_id, other_id):
    stem = get_file_stem(video_id)
    assert Path("work", stem).parent == Path("work")
    assert len(stem.encode()) <= 236
    assert (stem == get_file_stem(other_id)) == (video_id == other_id)


def test_video_id_must_match_path_suffix(tmp_path):
    for name in (
        "day1/world.mp4",
        "old/day1/world.mp4",
        "day2/world.mp4",
        "a.mp4",
        "a.gif",
        "b.insv",
    ):
        write_file(tmp_path, f"videos/{name}", name)
    sources = VideoSources(tmp_path / "videos")
    for name in ("day1/world", "old/day1/world", "a"):
        assert sources.find_path(name).read_text() == f"{name}.mp4"
    assert sources.find_path("videos/a") == sources.find_path("a")
    for name, message in [
        ("world", "Use a path as the id, such as day1/world"),
        ("day3/world", "missing"),
        ("b", "If b.insv is a video"),
    ]:
        with pytest.raises(EpicError, match=message):
            sources.find_path(name)


def test_external_paths_are_matched_by_suffix(tmp_path):
    for name in ("rec1/world.mp4", "rec2/world.mp4", "sub/only.mp4"):
        write_file(tmp_path, f"videos/{name}", name)
    paths = ["C:\\study\\rec2\\world.mp4", "/data/sub/only.mp4", "../videos/rec1/world"]
    table = TIME_HEADER + "".join(f"\n{path},0,1" for path in paths)
    assert [row[0] for row in list_rows(load_labels(tmp_path, table))] == [
        "rec2/world",
        "only",
        "rec1/world",
    ]
    with pytest.raises(EpicError, match="both resolve to the video only"):
        load_labels(tmp_path, table + "\n/data/other/only.mp4,2,3")


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 12)), max_size=6)


@given(SPANS, st.integers(0, 40), st.integers(1, 12))
def test_leakage_check_rejects_segment_with_majority_overlap(training_spans, start, duration):
    is_training = np.zeros(60, bool)
    for span_start, span_duration in training_spans:
        is_training[span_start : span_start + span_duration] = True
    keys = [
        Segment("", "a@b-c", "", span_start, span_start + span_duration, 0, 0).key
        for span_start, span_duration in training_spans
    ]
    segments = [Segment("held", "a@b-c", "", start, start + duration, 0, 0)]
    if is_training[start : start + duration].mean() > 0.5:
        with pytest.raises(EpicError, match="most of held"):
            check_data_leakage(segments, keys, (), "A run")
    else:
        check_data_leakage(segments, keys, (), "A run")


def test_duplicate_video_is_rejected_before_and_after_deletion(project):
    shutil.copy(project.folder / "videos/A.mp4", project.folder / "videos/copy.mp4")
    project.append("val.csv", "D,copy,0.5,1.5,open,door\n")
    for command in ("check", "run"):
        assert "copy is the same video as A" in project.invoke("epic", command).stderr
    assert project.invoke("epic-extract", "clips").exit_code == 0
    shutil.rmtree(project.folder / "videos")
    result = project.invoke("epic-train", "--task=verb", "--fusion=none")
    assert "copy is the same video as A" in result.stderr
