"""Tests of the changelog's upgrade steps that no feature test covers."""

import contextlib
import platform
import re
import subprocess
import sys

import av
import numpy as np
import pytest

from epic_common.errors import EpicError
from epic_common.video import read_frames
from epic_common.video.file import VideoFile
from epic_extract.job import extract_embeddings
from epic_train.job import train
from helpers.encoders import read_embedding_rows, save_encoder
from helpers.labels import TIME_HEADER, load_labels, write_file
from helpers.training import read_weights
from helpers.videos import draw_timestamp, read_timestamp, steady, write_video


def test_empty_column_setting_ignores_a_recognised_column(tmp_path):
    table = f"{TIME_HEADER},verb,object\na,0,1,open,door"
    assert load_labels(tmp_path, table).classes["noun"] == ("door",)
    assert not load_labels(tmp_path, table, columns={"noun": ""}).classes["noun"]


def test_class_list_preserves_non_contiguous_class_ids(tmp_path):
    table = f"{TIME_HEADER},verb,verb_class\na,0,1,open,1\na,1,2,cut,3"
    class_list = write_file(tmp_path, "verbs.txt", "none\nopen\nunused\ncut")
    dataset = load_labels(tmp_path, table, verb_classes=class_list)
    assert len(dataset.classes["verb"]) == 4
    assert [segment.verb for segment in dataset.get_split("train")] == [1, 3]


@pytest.mark.network
@pytest.mark.parametrize(("micro_batch", "updates_statistics"), [(None, False), (8, True)])
@pytest.mark.slow
def test_micro_batch_of_8_updates_batch_norm_statistics_for_large_clips(
    extracted, monkeypatch, micro_batch, updates_statistics
):
    # As at the paper's sizes, the reference batch size is one clip.
    monkeypatch.setattr("epic_train.engine.device_context._CPU_ACTIVATION_BYTES", 1)
    settings = {"weights": "timm/resnet18.a1_in1k", "batch_size": 8, "micro_batch": micro_batch}
    for name, epochs in (("short", 1), ("long", 2)):
        train(extracted.config(train=settings | {"epochs": epochs}), "verb", name)
    short_mean, long_mean = (
        read_weights(extracted, name)["backbone.bn1.running_mean"] for name in ("short", "long")
    )
    assert (short_mean != long_mean).any() == updates_statistics


@pytest.mark.parametrize("file_name", ["v.avi", "v.flv"])
def test_stream_copy_recovers_remaining_frames_of_truncated_video(tmp_path, file_name):
    video_bytes = (
        path := write_video(tmp_path / file_name, steady(25, 12), draw_timestamp)
    ).read_bytes()
    path.write_bytes(video_bytes[: len(video_bytes) // 4])  # Half of this AVI is its index.
    with pytest.raises(EpicError, match="truncated"), VideoFile(path) as video:
        video.check_complete()
    with (
        av.open(str(path)) as source,
        av.open(str(copy_path := tmp_path / f"copy-{file_name}"), "w") as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        with contextlib.suppress(av.InvalidDataError):
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                target.mux(packet)
    with VideoFile(copy_path) as video:
        video.check_complete()
    assert read_timestamp(read_frames(copy_path, [2])[0]) == pytest.approx(2, abs=0.001)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_keep_freed_memory_avoids_page_faults_for_large_buffer():
    script = """
import resource
from epic_common.runtime.allocator import keep_freed_memory

def count_page_faults():
    bytearray(2**26)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**26)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = count_page_faults()
keep_freed_memory()
assert count_page_faults() <= before / 10
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_run_is_stale_once_apostrophe_is_stripped_from_class_name(extracted, monkeypatch):
    for split in ("train.csv", "val.csv"):
        extracted.edit(split, "onion", "'-onion")
    with monkeypatch.context() as patch:
        patch.setattr("epic_manifests.table_entries._QUOTED_FORMULA", re.compile("^$"))
        assert extracted.invoke("epic-train", "--task", "noun").exit_code == 0
    extracted.append("train.csv", "\n")  # Invalidate this process's cache of the parsed file.
    assert "--overwrite" in extracted.invoke("epic-train", "--task", "noun").stderr
    assert extracted.invoke("epic-train", "--task", "noun", "--overwrite").exit_code == 0


@pytest.mark.slow
def test_old_preset_config_works_and_timeline_model_requires_retraining(stacked):
    current_config = (stacked.folder / "epic.toml").read_text()
    video = stacked.folder / "videos/P2_1.mp4"
    stacked.edit("epic.toml", "timeline = true", "clip_seconds = 10.0")
    stacked.edit("epic.toml", "chunk = 2.0", "")
    stacked.edit("epic.toml", "quantize = true", "")
    stacked.edit("epic.toml", "from_video = true", "")
    assert "Timelines of" not in stacked.invoke("epic", "run").stdout
    assert "leek" in stacked.invoke("epic", "predict", video).stdout
    (stacked.folder / "epic.toml").write_text(current_config)
    assert "--overwrite" in stacked.invoke("epic", "run").stderr
    assert "Timelines of" in stacked.invoke("epic", "run", "--overwrite").stdout


def test_encoder_that_overflows_fails_in_fp16_and_succeeds_in_bf16(project):
    model = save_encoder(project.folder / "encoder")
    model.encoder.layer[0].mlp.fc2.weight.data *= 1e6
    model.save_pretrained(project.folder / "encoder")
    project.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"\nfusion = "none"')
    fp16_config, bf16_config = (
        project.config(train={"precision": precision}) for precision in ("fp16", "bf16")
    )
    assert "not finite" in extract_embeddings(fp16_config).failed["A"]
    extract_embeddings(bf16_config).raise_if_failed()
    assert np.isfinite(list(read_embedding_rows(project, "A").values())).all()
