"""Tests of decoding the source video once for all encoders."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.transforms.functional import center_crop
from transformers.models.vjepa2.modeling_vjepa2 import VJEPA2RopeAttention

from epic_common.stores.thumbnails import THUMBNAILS
from epic_common.video import read_frames
from epic_common.video.reader import VideoReader
from epic_common.video.sources import VideoSources
from epic_common.video.static_frames import find_static_spans
from epic_extract.encoders.frame_source import decode_source
from epic_extract.job import extract_embeddings
from helpers.encoders import NORMALISATION, read_embedding_rows, save_encoder
from helpers.videos import read_timestamp, steady, texture, write_video


class TimestampConsumer:
    """A `FrameConsumer` whose frames are the timestamps that they show."""

    def __init__(self, frame_count, batch_size):
        self.frame_count = frame_count
        self.batch_size = batch_size

    def prepare_frame(self, converter, frame):
        return read_timestamp(converter.to_rgb(frame))


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_spans_get_the_frames_displayed_at_their_times(tmp_path, seed):
    rng = np.random.default_rng(seed)
    spans = {
        TimestampConsumer(frame_count, batch_size): [
            tuple(sorted(rng.uniform(0, 4.4, 2))) for _ in range(5)
        ]
        for frame_count, batch_size in [(4, 1), (1, 2), (2, 3)]
    }
    with VideoReader(write_video(tmp_path / "v.mp4", steady(10, 4))) as reader:
        batches = list(decode_source(reader, spans))
    for consumer, expected_spans in spans.items():
        consumer_batches = [batch for batch in batches if batch.consumer is consumer]
        assert max(len(batch.spans) for batch in consumer_batches) == consumer.batch_size
        clips = [
            pair
            for batch in consumer_batches
            for pair in zip(batch.spans, batch.clips, strict=True)
        ]
        assert sorted(span for span, _ in clips) == sorted(expected_spans)
        for span, timestamps in clips:
            times = np.linspace(*span, 2 * consumer.frame_count + 1)[1::2]
            np.testing.assert_allclose(timestamps, np.minimum(times * 10 // 1, 39) / 10)


def test_preset_opens_each_source_once_and_writes_no_clip_store(stacked, monkeypatch):
    opened_ids = []
    open_reader = VideoSources.open_reader

    def record_video_id(self, video_id, *arguments):
        opened_ids.append(video_id)
        return open_reader(self, video_id, *arguments)

    monkeypatch.setattr(VideoSources, "open_reader", record_video_id)
    stacked.write_scene("new", 10)
    stacked.append("train.csv", "n0,new,0.1,0.4,cut,leek,P1\n")
    assert extract_embeddings(stacked.config()).finished == opened_ids == ["new"]
    assert not list(stacked.work.rglob("*.mp4"))


def test_chunk_rows_match_transformers_on_the_source_frames(stacked, tmp_path):
    """Compare the mean tokens of both chunks of a 3 s video, with a `position_scale`."""
    scale = 2.5
    shutil.rmtree(stacked.work / "embeddings")
    config = stacked.config(train={"branches.motion.position_scale": scale})
    extract_embeddings(config, ["val"]).raise_if_failed()
    get_position_ids = VJEPA2RopeAttention.get_position_ids
    factors = 1, scale, scale
    model = save_encoder(
        tmp_path, auto_class="AutoModelForVideoClassification", num_pooler_layers=1, crop_size=32
    )
    (layer,) = model.vjepa2.encoder.layer
    layer.attention.get_position_ids = lambda tokens, masks: [
        factor * ids
        for factor, ids in zip(factors, get_position_ids(layer.attention, tokens), strict=True)
    ]
    rows = read_embedding_rows(stacked, "P2_0", "video*")
    assert list(rows) == [(0, 2), (2, 4)]
    for start, _ in rows:
        times = np.minimum(start + (np.arange(16) + 0.5) / 8, 3)
        frames = torch.from_numpy(read_frames(stacked.folder / "videos/P2_0.mp4", times))
        crops = center_crop(frames.movedim(3, 1), 56) / 255
        mean, std = (torch.tensor(values)[:, None, None] for values in NORMALISATION.values())
        clip = (functional.interpolate(crops, 32, mode="bilinear", antialias=True) - mean) / std
        with torch.no_grad():
            (tokens,) = layer(model.vjepa2.encoder.embeddings(clip[None]))[0]
        expected = tokens.unflatten(0, (8, -1)).mean(dim=1)
        actual = torch.from_numpy(rows[start, start + 2][:, 48:96]).float()
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_thumbnails_show_blank_and_frozen_spans_without_the_video(stacked):
    scene = texture(64, 96)

    def draw_frame(time):
        shift = round(25 * min(time, 5))
        return np.roll(scene, shift, axis=1) * (not 1 <= time < 3)

    video = write_video(stacked.folder / "videos/new.mp4", steady(24, 7), draw_frame)
    stacked.append("train.csv", "n0,new,0.1,0.4,cut,leek,P1\n")
    extract_embeddings(stacked.config()).raise_if_failed()
    video.unlink()
    assert "new" in extract_embeddings(stacked.config()).up_to_date
    with THUMBNAILS.open_thumbnails(THUMBNAILS.get_path(stacked.work, "new")) as thumbnails:
        assert find_static_spans(thumbnails, 40) == ([(1, 3)], [(1, 3), (5, 7)])
