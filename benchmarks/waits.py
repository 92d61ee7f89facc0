"""`make waits`: the latency of each command on a small job and on one ten times its size."""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import click
from tabulate import tabulate

SCALES = (1, 10)
CONFIG = """
[data]
splits = { train = "train.csv", val = "val.csv" }
[finetune]
detector = "small.py"
weights = "random"
boxes = "boxes.json"
epochs = 1
[detections]
detector = "small.py"
weights = "random"
size = 96
fps = 0.5
[train]
backbone = "resnet18"
weights = "random"
frames = 4
crop = 64
epochs = 1
batch_size = 8
"""
_SPLIT_OPTIONS = "--work {0} --set data.splits={{train='{0}.csv'}}"
# Each entry is (title, size of the small job, command). An entry with no title is not reported.
COMMANDS = [
    ("start-up", "", "epic --help"),
    ("check", "70 1080p videos", f"epic check {_SPLIT_OPTIONS.format('many')}"),
    ("detections and clips", "a 6-minute video", "epic-extract detections"),
    ("flow", "the 6-minute video", "epic-extract flow"),
    (
        "frame import",
        "a 1-minute tar, 256p",
        f"epic-extract clips {_SPLIT_OPTIONS.format('frames')}",
    ),
    ("clip extraction", "6 s of 1080p60", f"epic-extract clips {_SPLIT_OPTIONS.format('hd')}"),
    ("fine-tuning", "20 images", "epic-extract finetune"),
    ("one epoch and scoring", "60 + 60 segments", "epic-train --task verb"),
    (None, "", "epic-train --task noun"),
    ("scoring", "60 segments", "epic-train --task noun --score-only"),
    ("up-to-date rerun", "the 6-minute video", "epic run"),
    (
        "predicting one segment",
        "the 6-minute video",
        "epic predict videos/v.mp4 --at 300-302 --no-cache",
    ),
    ("a timeline", "the 6-minute video", "epic predict videos/v.mp4 --stride 4 --no-cache"),
    ("the report", "60 segments", "epic report"),
    (
        "the ensemble",
        "5,000 segments",
        "epic-ensemble --config big.toml --reweight --scores big.npz",
    ),
]


def write_project(directory, scale):
    """Write the inputs of `COMMANDS` in `directory`, at `scale` times the small job's size."""
    import numpy as np
    from PIL import Image

    from benchmarks import videos
    from epic_workflow.init_config import read_template

    def write_split(split_name, rows):
        header = "narration_id,video_id,start_timestamp,stop_timestamp,verb,noun"
        (directory / f"{split_name}.csv").write_text("\n".join([header, *rows]))

    (video_directory := directory / "videos").mkdir(parents=True)
    (directory / "epic.toml").write_text(CONFIG)
    (directory / "small.py").write_text(read_template("small_faster_rcnn.txt"))
    videos.generate_video(directory / "hd.mp4", 2)
    videos.repeat_video(directory / "hd.mp4", video_directory / "hd.mp4", 3 * scale)
    write_split("hd", [f"0,hd,0,{6 * scale},a,b"])
    for index in range(70 * scale):
        (video_directory / f"many{index}.mp4").symlink_to(directory / "hd.mp4")
    write_split("many", [f"{index},many{index},0,1,a,b" for index in range(70 * scale)])
    videos.downsample_video(directory / "hd.mp4", directory / "low.mp4", (128, 96))
    videos.repeat_video(directory / "low.mp4", video_directory / "v.mp4", 180 * scale)
    for offset, split in enumerate(("train", "val")):
        starts = range(3 * offset, 360 * scale, 6)
        write_split(
            split,
            [f"{split}{start},v,{start},{start + 2},v{start % 5},n{start % 7}" for start in starts],
        )
    frame = videos.read_first_frame(directory / "hd.mp4")
    jpeg = io.BytesIO()
    Image.fromarray(frame).resize((456, 256)).save(jpeg, "JPEG", quality=85)
    with tarfile.open(video_directory / "P01_01.tar", "w") as tar:
        for frame_number in range(1, 3600 * scale + 1):
            member = tarfile.TarInfo(f"frame_{frame_number:010}.jpg")
            member.size = len(jpeg.getvalue())
            tar.addfile(member, io.BytesIO(jpeg.getvalue()))
    write_split("frames", [f"0,P01_01,0,{60 * scale},a,b"])
    (directory / "image.jpg").write_bytes(jpeg.getvalue())
    images = [{"id": index, "file_name": "image.jpg"} for index in range(20 * scale)]
    boxes = [
        {"image_id": image["id"], "category_id": 0, "bbox": [9, 9, 99, 99]} for image in images
    ]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "pan"}]}
    (directory / "boxes.json").write_text(json.dumps(coco))
    rng = np.random.default_rng(0)
    segment_count = 5000 * scale
    pairs = np.stack([np.arange(3000) % 97, np.arange(3000) % 300], axis=1)
    for split in ("a", "b"):
        write_split(
            split,
            [
                f"{split}{index},{split}{index // 99},{index},{index + 1},v{verb},n{noun}"
                for index, (verb, noun) in enumerate(pairs[np.arange(segment_count) % 3000])
            ],
        )
    (directory / "big.toml").write_text('[data]\nsplits = { train = "a.csv", val = "b.csv" }')
    scores = {
        f"{task}_output": rng.normal(size=(segment_count, class_count)).astype("f4")
        for task, class_count in (("verb", 97), ("noun", 300))
    }
    np.savez(
        directory / "big.npz",
        narration_id=[f"b{index}" for index in range(segment_count)],
        **scores,
    )


def measure_command(directory, command):
    """Run `command` in `directory`, and return (wall time in seconds, peak RSS in bytes)."""
    program_name, *arguments = command.split()
    if "--score-only" in arguments:
        shutil.rmtree(directory / "work/runs/noun/scores")
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.perf_counter()
        program = Path(sys.executable).with_name(program_name)
        process = subprocess.Popen(
            [program, *arguments], cwd=directory, stdout=log_file, stderr=log_file
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        if wait_status:
            log_file.seek(0)
            raise click.ClickException(f"{command} failed:\n{log_file.read()}")
    return time.perf_counter() - start_time, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@click.command()
@click.option(
    "--out", type=click.Path(path_type=Path), default=".bench/waits.md", show_default=True
)
@click.option("--first", "command_count", default=len(COMMANDS), help="Number of commands to time.")
def main(out, command_count):
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = [Path(temporary_directory) / str(scale) for scale in SCALES]
        # Use a subprocess, because each command inherits this process's peak RSS.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.starmap(write_project, zip(directories, SCALES, strict=True))
        for title, job_size, command in COMMANDS[:command_count]:
            (small_seconds, small_bytes), (large_seconds, large_bytes) = (
                measure_command(directory, command) for directory in directories
            )
            if title:
                memory = f"{small_bytes / 1e9:.2f} / {large_bytes / 1e9:.2f} GB"
                rows.append(
                    [title, job_size, f"{small_seconds:.1f} s", f"{large_seconds:.1f} s", memory]
                )
                click.echo(", ".join(rows[-1]), err=True)
    text = tabulate(rows, ["command", "small job", "time", "at ten times", "peak memory"], "github")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text + "\n", encoding="utf-8")
    click.echo(text)


if __name__ == "__main__":
    main()
