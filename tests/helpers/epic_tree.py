"""A synthetic dataset in the official directory layouts of EPIC-KITCHENS."""

import io
import tarfile

import numpy as np
from PIL import Image

from helpers.projects import TINY_DETECTOR, Project
from helpers.videos import steady, texture, write_video

VIDEO_SECONDS = 1
SPLITS = {
    "EPIC_train_action_labels.csv": ("train", ["P01_01", "P02_01", "P26_01"]),
    "EPIC_test_s1_timestamps.csv": ("test", ["P01_11"]),
    "EPIC_test_s2_timestamps.csv": ("test", ["P09_01"]),
}


def encode_jpeg(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def write_images(path, images):
    """Write `images`, by file name, to a tar archive if `path` ends in .tar, else a directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".tar":
        for file_name, image in images.items():
            (path / file_name).parent.mkdir(parents=True, exist_ok=True)
            (path / file_name).write_bytes(encode_jpeg(image))
        return path
    with tarfile.open(path, "w") as tar:
        for file_name in sorted(
            images, key=lambda file_name: file_name[::-1]
        ):  # Real tars are unsorted.
            jpeg_bytes = encode_jpeg(images[file_name])
            member = tarfile.TarInfo(f"./{file_name}")
            member.size = len(jpeg_bytes)
            tar.addfile(member, io.BytesIO(jpeg_bytes))
    return path


def write_frames(path, render_frame, frame_rate, duration_seconds):
    """Write `render_frame(time)` at `frame_rate` fps, with EPIC's frame file names."""
    times = enumerate(steady(frame_rate, duration_seconds), start=1)
    return write_images(
        path, {f"frame_{frame_number:010}.jpg": render_frame(time) for frame_number, time in times}
    )


def write_flow(path, get_motion, frame_rate, duration_seconds, bound, size=(256, 64)):
    """Write optical flow frames in EPIC's format, which maps [-`bound`, `bound`] to [0, 255].

    `get_motion(time)` returns the flow (u, v) in pixels.
    """
    return write_images(
        path,
        {
            f"{channel}/frame_{frame_number:010}.jpg": np.full(
                size, round((value / bound + 1) * 127.5), np.uint8
            )
            for frame_number, time in enumerate(steady(frame_rate, duration_seconds), start=1)
            for channel, value in zip("uv", get_motion(time), strict=True)
        },
    )


def make_ek55(directory, layout):
    """Create a small EK-55 project in `directory`.

    `layout` is "mp4" for videos in the download script's tree, or "tars" for frame and flow
    archives in EK-55's original tree.
    """
    root = directory / "EPIC-KITCHENS"
    label_directory = directory / "annotations"
    label_directory.mkdir(parents=True)
    box_rows = ["noun_class,noun,participant_id,video_id,frame,bounding_boxes"]
    uid = 0
    for file_name, (split, video_ids) in SPLITS.items():
        rows = ["uid,participant_id,video_id,start_timestamp,stop_timestamp,verb_class,noun_class"]
        for video_id in video_ids:
            participant = video_id[:3]
            scene = texture(64, 96, seed=uid)

            def render_frame(time, scene=scene):
                return np.roll(scene, round(time * 60), axis=1)

            if layout == "mp4":
                write_video(
                    root / participant / "videos" / f"{video_id}.MP4",
                    steady(59.94, VIDEO_SECONDS),
                    render_frame,
                )
                image_directory = root / participant / "object_detection_images"
            else:
                write_frames(
                    root / "frames_rgb_flow/rgb" / split / participant / f"{video_id}.tar",
                    render_frame,
                    60,
                    VIDEO_SECONDS,
                )
                flow_path = root / "frames_rgb_flow/flow" / split / participant / f"{video_id}.tar"
                write_flow(flow_path, lambda _: (3, 0), 30, VIDEO_SECONDS, 25, size=(64, 96))
                image_directory = root / "object_detection_images" / split / participant
            if split == "train":
                write_images(
                    image_directory / f"{video_id}.tar",
                    {f"{frame:010}.jpg": render_frame(frame / 60) for frame in (1, 31)},
                )
                box_rows.append(f'4,plate,{participant},{video_id},000001,"[(10, 20, 30, 40)]"')
                box_rows.append(
                    f'7,cup,{participant},{video_id},000031,"[(30, 60, 50, 50), (2, 2, 20, 20)]"'
                )
                box_rows.append(f"9,fork,{participant},{video_id},000061,[]")
            for times in ("00:00:00.00,00:00:00.40", "00:00:00.50,00:00:00.98"):
                rows.append(
                    f"{uid},{participant},{video_id},{times},"
                    + (f"{uid % 2},{uid % 3}" if split == "train" else ",")
                )
                uid += 1
        (label_directory / file_name).write_text("\n".join(rows))
    (label_directory / "EPIC_train_object_labels.csv").write_text("\n".join(box_rows))
    for task, class_count in {"verb": 125, "noun": 352}.items():
        rows = [f"{task}_id,class_key", *(f"{index},{task}{index}" for index in range(class_count))]
        (label_directory / f"EPIC_{task}_classes.csv").write_text("\n".join(rows))
    (directory / "tiny.py").write_text(TINY_DETECTOR)
    (directory / "epic.toml").write_text(
        '[data]\nvideos = "EPIC-KITCHENS"\ndataset = "ek55"\nannotations = "annotations"\n'
    )
    return Project(directory)
