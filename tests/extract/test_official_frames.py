import json
import re
import tarfile

import h5py
import numpy as np
import pytest

from epic_common.video import read_frames
from epic_extract.job import extract_clips, extract_detections
from helpers.epic_tree import write_flow, write_frames
from helpers.projects import HEADER
from helpers.videos import draw_timestamp, read_timestamp


def create_single_video_config(project, video_id):
    (project.folder / "one.csv").write_text(f"{HEADER},verb,noun\nx,{video_id},0,1,cut,leek")
    return project.config(data={"splits": {"train": "one.csv"}})


@pytest.mark.parametrize(
    ("relative_path", "frame_rate"),
    [
        ("P01/rgb_frames/P01_01.tar", 60),
        ("P01/rgb_frames/P01_101.tar", 50),
        ("frames_rgb_flow/rgb/train/P01/P01_01", 60),
        ("P01/rgb_frames/P01_101", 50),
    ],
)
def test_frame_images_are_read_at_their_native_rate(project, relative_path, frame_rate):
    video_id = write_frames(
        project.folder / "videos" / relative_path, draw_timestamp, frame_rate, 2
    ).stem
    flow_path = relative_path.replace("rgb_frames", "flow_frames").replace("/rgb/", "/flow/")
    write_flow(project.folder / "videos" / flow_path, lambda _: (0, 0), 30, 0.1, 25)
    summary = extract_detections(create_single_video_config(project, video_id))
    assert "1 video read from 256p frames" in str(summary)
    query_times = np.arange(60) / 30
    frame_times = [
        read_timestamp(frame)
        for frame in read_frames(project.work / f"clips/{video_id}.mp4", query_times)
    ]
    np.testing.assert_allclose(
        frame_times, np.floor(query_times * frame_rate + 1e-6) / frame_rate, atol=6e-4
    )
    with h5py.File(project.find_detection_cache(video_id)) as file:
        record = json.loads(file.attrs["epic"])
    assert (record["source_kind"], record["source_size"]) == ("frames", [96, 64])


def test_clip_store_preserves_colour_of_jpeg_frames(project):
    red_image = np.full((64, 96, 3), (210, 40, 20), np.uint8)
    write_frames(project.folder / "videos/P01_01.tar", lambda _: red_image, 60, 1)
    extract_clips(create_single_video_config(project, "P01_01"))
    assert (
        np.abs(read_frames(project.work / "clips/P01_01.mp4", [0])[0].astype(int) - red_image).max()
        <= 3
    )


def test_video_file_overrides_frames_and_cache_stays_valid_after_deletion(project):
    write_frames(project.folder / "videos/rgb/P01_01.tar", draw_timestamp, 60, 4)
    config = create_single_video_config(project, "P01_01")
    assert extract_detections(config).from_frames
    video = project.write_scene("P01_01", 0)
    summary = extract_detections(config)
    assert (summary.finished, summary.from_frames) == (["P01_01"], set())
    video.unlink()
    assert extract_detections(config).up_to_date == ["P01_01"]


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("gaps", "is missing 24 of its first 60"),
        ("tail", r"x \(1.00 s\)"),
        ("jpeg", "Frame 31 .* damaged"),
    ],
)
def test_incomplete_frame_directory_is_reported(project, defect, message):
    frame_paths = sorted(
        write_frames(project.folder / "videos/P01_01", draw_timestamp, 60, 1).iterdir()
    )
    for path in {"gaps": frame_paths[0:48:2], "tail": frame_paths[20:], "jpeg": []}[defect]:
        path.unlink()
    if defect == "jpeg":
        frame_paths[30].write_bytes(frame_paths[30].read_bytes()[:-200])
    assert re.search(
        message, extract_clips(create_single_video_config(project, "P01_01")).failed["P01_01"]
    )


@pytest.mark.parametrize("is_at_member_boundary", [False, True])
def test_truncated_tar_is_reported(project, is_at_member_boundary):
    path = write_frames(project.folder / "videos/P01_01.tar", draw_timestamp, 60, 1)
    with tarfile.open(path) as tar:
        truncated_size = tar.getmembers()[40].offset + (0 if is_at_member_boundary else 700)
    path.write_bytes(path.read_bytes()[:truncated_size])
    assert (
        "truncated" in extract_clips(create_single_video_config(project, "P01_01")).failed["P01_01"]
    )
