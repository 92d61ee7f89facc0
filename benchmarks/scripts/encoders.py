"""Batched inference of frozen encoders with transformers and PyAV, decoding each video once.

No library has this project's classifiers, so the embeddings are written to the project's cache,
and the project's code runs the later stages. The script builds no clip store, and skips the
detection of blank and frozen frames.
"""

import functools
from collections import defaultdict

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.harness import configure_peer_device, has_gpu
from benchmarks.scripts.decoding import iter_frames_at, to_downscaled_rgb
from benchmarks.videos import write_placeholder_clips
from epic_common.models.encoders import describe_encoder, load_encoder
from epic_common.models.references import to_portable_references
from epic_common.runtime.hardware import select_dtype
from epic_common.runtime.threads import iterate_in_threads
from epic_common.sampling import sample_frame_times
from epic_common.stores.clips import CLIPS
from epic_common.stores.embeddings import EmbeddingRecord, EmbeddingStore
from epic_common.stores.span_files import open_span_writer
from epic_train import plan
from epic_train.timeline import model as timeline_model

_FPS = 30


class EmbeddingExtractor:
    """Extractor that fills the embedding caches among `stores`.

    `precision` is "fp32", "auto", or "int8" for PyTorch's dynamic quantization.
    """

    def __init__(self, stores, precision):
        timeline_model.find_static_spans = lambda *_: ([], [])
        plan.measure_static_limits = lambda *_: None
        select_frozen_dtype = functools.partial(select_dtype, is_frozen=True)
        self._device, self._autocast = configure_peer_device(
            precision == "auto", select_frozen_dtype
        )
        self._models = {}
        for store in (store for store in stores if isinstance(store, EmbeddingStore)):
            metadata = describe_encoder(store.spec)
            model = load_encoder(store.spec, metadata).to(self._device)
            self._models[store] = metadata, _quantize_model(model) if precision == "int8" else model

    def fill_caches(self, collection):
        """Encode the spans that are missing from the caches, for each video of `collection`."""
        for video_id in collection.videos:
            with collection.sources.open_reader(video_id) as reader:
                source = collection.sources.get_identity(video_id)
                path = reader.path
                write_placeholder_clips(
                    CLIPS.get_path(collection.work_directory, video_id), source, reader.duration
                )
            statuses = {store: store.get_status(collection, video_id) for store in self._models}
            spans = [(store, span) for store, status in statuses.items() for span in status.missing]
            rows = defaultdict(dict)
            pending_clips = defaultdict(dict)
            for store, span, clip in iterate_in_threads(_iter_clips, [(path, spans)], 1, 8):
                pending_clips[store][span] = clip
                is_last_batch = len(rows[store]) + len(pending_clips[store]) == len(
                    statuses[store].missing
                )
                if is_last_batch or len(pending_clips[store]) == (32 if has_gpu() else 4):
                    rows[store] |= self._encode_clips(store, pending_clips.pop(store))
            for store, store_rows in rows.items():
                self._write_cache(store, statuses[store], store_rows)

    @torch.inference_mode()
    def _encode_clips(self, store, clips):
        """Return (span, embedding) pairs for `clips`, which maps spans to uint8 tensors."""
        metadata, model = self._models[store]
        pixels = torch.stack(list(clips.values())).to(self._device) / 255
        with self._autocast():
            tokens = model(
                v2.functional.normalize(pixels, metadata.mean, metadata.std).transpose(1, 2)
            )
        return zip(clips, tokens.squeeze(1).half().cpu().numpy(), strict=True)

    def _write_cache(self, store, status, rows):
        record = EmbeddingRecord(
            settings=store.settings,
            models=to_portable_references(store.models),
            source=status.source,
            encoder=self._models[store][0],
        )
        with open_span_writer(status.path, record, rows) as write_row:
            for span, row in rows.items():
                write_row(span, row)


def _iter_clips(request):
    """Yield (store, span, clip) as soon as each clip is complete, as uint8 (T, 3, crop, crop).

    `request` is a video's path and a list of (store, span).
    """
    path, spans = request
    spans_by_frame = defaultdict(list)
    clip_frames = defaultdict(list)
    for store, span in spans:
        for frame_index in (sample_frame_times(span, store.spec.frames) * _FPS + 1e-3).astype(int):
            spans_by_frame[frame_index].append((store, span))
    frame_indices = sorted(spans_by_frame)
    for frame_index, frame in zip(
        frame_indices, iter_frames_at(path, np.divide(frame_indices, _FPS)), strict=True
    ):
        image = torch.from_numpy(to_downscaled_rgb(frame)).permute(2, 0, 1)
        for store, span in spans_by_frame[frame_index]:
            spec = store.spec
            crop_size = round((spec.scale or 1) * image.shape[1])
            cropped_image = v2.functional.center_crop(image, crop_size) if spec.scale else image
            clip_frames[store, span].append(v2.functional.resize(cropped_image, [spec.crop] * 2))
            if len(clip_frames[store, span]) == spec.frames:
                yield store, span, torch.stack(clip_frames.pop((store, span)))


def _quantize_model(model):
    from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

    return quantize_dynamic(model, {torch.nn.Linear: per_channel_dynamic_qconfig}, inplace=True)
