"""The embedding cache: a frozen encoder's output for each view, in a file for each video."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from epic_common.config import FeatureSpec
from epic_common.models.references import ModelRef
from epic_common.sampling import TemporalSampler
from epic_common.segments import Segment, create_video_segment, estimate_duration
from epic_common.spans import Span
from epic_common.stores.caches import CacheRecord, CacheStore
from epic_common.stores.clips import CLIPS
from epic_common.stores.span_files import open_span_reader, read_span_index
from epic_common.stores.store import CacheStatus, FrameStore, VideoCollection, check_has_source
from epic_common.video.identity import match_recorded_identity

MOTION_CHANNELS = 16
_ACTIVATIONS_PER_CHANNEL = 20
_TYPICAL_WIDTH = 1024


class StepChannels(NamedTuple):
    """The channel ranges of each step in the cache of a branch with a `chunk`."""

    pooler: slice
    """Output of the trained pooler, which encodes the action."""
    appearance: slice
    """Mean token of an inner layer, which encodes the frames' appearance."""
    motion: slice
    """Frame differences."""

    @classmethod
    def from_width(cls, width: int) -> Self:
        """Return the channel ranges of a step that has `width` channels in total."""
        encoder_width = (width - MOTION_CHANNELS) // 2
        edges = 0, encoder_width, 2 * encoder_width, width
        return cls(*map(slice, edges, edges[1:]))


class EncoderMetadata(BaseModel):
    """Everything that is required to rebuild an encoder, except its weights."""

    revision: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: dict[str, Any]
    """The encoder's transformers config."""

    @property
    def width(self) -> int:
        return int(self.layout["hidden_size"])

    def estimate_activation_count(self, spec: FeatureSpec) -> int:
        """Return the approximate number of values that one clip stores for the backward pass."""
        token_count = self._count_tokens(spec)
        return int(
            token_count * self.width * self.layout["num_hidden_layers"] * _ACTIVATIONS_PER_CHANNEL
        )

    def estimate_flops(self, spec: FeatureSpec) -> float:
        """Return the approximate floating-point operations of one clip's forward pass."""
        token_count = self._count_tokens(spec)
        layer_count = self.layout["num_hidden_layers"] + self.layout.get("num_pooler_layers", 0)
        # A layer has 12 × width² weights, and attention has two products with all tokens.
        return float(layer_count * token_count * self.width * (24 * self.width + 4 * token_count))

    def _count_tokens(self, spec: FeatureSpec) -> int:
        patch_count = (spec.crop // self.layout["patch_size"]) ** 2
        return int(patch_count * math.ceil(spec.frames / self.layout.get("tubelet_size", 1)))


class EmbeddingRecord(CacheRecord):
    """The record of one video's embedding cache."""

    FORMAT = "epic-embeddings"

    encoder: EncoderMetadata

    @property
    def model_revision(self) -> str:
        return self.encoder.revision


class EmbeddingStore(CacheStore):
    """The cache of one frozen encoder's output, for the spans that the runs' samplers select.

    With `is_dense`, `sampler` also covers the time between the segments. `frame_store` has the
    identity and duration of each video.
    """

    kind = "embeddings"
    _record_class = EmbeddingRecord

    def __init__(
        self,
        work_directory: Path,
        spec: FeatureSpec,
        encoder: ModelRef,
        sampler: TemporalSampler,
        is_dense: bool,
        frame_store: FrameStore,
    ) -> None:
        self.spec = spec
        self.encoder = encoder
        self.frame_store = frame_store
        self.sampler = sampler
        self.samplers = {(sampler, is_dense)}
        self.models = {"encoder": encoder}
        optional_settings = {
            "token_grid": list(spec.token_grid or ()),
            "pooling": spec.pooling != "mean" and spec.pooling,
            "quantize": spec.quantize,
            "from_video": spec.from_video,
            "position_scale": spec.position_scale != 1 and spec.position_scale,
        }
        self.settings = {
            "random": spec.weights == "random",
            **{key: getattr(spec, key) for key in ("scale", "frames", "crop", "precision")},
            **{key: value for key, value in optional_settings.items() if value},
        }
        self.name = self._resolve_name(work_directory)

    def merge_requirements(self, other_store: Self) -> Self:
        merged_store = super().merge_requirements(other_store)
        # The clip store is then extracted anyway, and a run may have nothing else.
        if other_store.frame_store is CLIPS:
            merged_store.frame_store = CLIPS
        return merged_store

    def get_revision(self, work_directory: Path) -> str:
        return self.encoder.revision or getattr(self.read_metadata(work_directory), "revision", "")

    def read_metadata(self, work_directory: Path) -> EncoderMetadata | None:
        """Return the metadata of the encoder that filled this cache, or None if it is empty."""
        records = self._iter_records(self.get_directory(work_directory))
        return next((record.encoder for record in records), None)

    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        clip_status = clip_status or self.frame_store.get_status(collection, video_id)
        path = self.get_path(collection.work_directory, video_id)
        record = None
        cached_spans = []
        reasons = [f"{path}, the cache of these encoder settings, does not exist"]
        if path.exists():
            record, span_index = read_span_index(path, EmbeddingRecord)
            source = match_recorded_identity(clip_status.source, record.source)
            reasons = record.get_stale_reasons(
                {**self.settings, **self.models, "the video": source}
            )
            record, cached_spans = (None, []) if reasons else (record, list(span_index))
        required_spans = self._collect_required_spans(
            collection.videos[video_id], clip_status.duration, collection.is_complete
        )
        if (missing_spans := sorted(required_spans.keys() - cached_spans)) and not reasons:
            reasons = [f"its embeddings do not cover segment {required_spans[missing_spans[0]]}"]
        return CacheStatus(
            path,
            clip_status.source,
            clip_status.duration,
            reasons,
            record,
            cached_spans,
            missing_spans,
        )

    def check_can_extract(
        self, collection: VideoCollection, video_id: str, status: CacheStatus
    ) -> None:
        if self.spec.from_video:
            check_has_source(collection, video_id, status, "encode")

    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        token_count = math.prod(self.spec.token_grid or ()) * (2 if self.spec.chunk else 1)
        return (
            2
            * _TYPICAL_WIDTH
            * token_count
            * len(self._collect_required_spans(segments, estimate_duration(segments), True))
        )

    def _collect_required_spans(
        self, segments: Sequence[Segment], duration: float, is_complete: bool
    ) -> dict[Span, str]:
        """Return each required span, mapped to the id of a segment that requires it."""
        whole_video_segments = [create_video_segment(segments[0].video_id, duration)]
        return {
            span: segment.id
            for sampler, is_dense in self.samplers
            for segment in [*whole_video_segments * (is_dense and is_complete), *segments]
            for span in sampler.sample_spans(segment, duration)
        }


def read_embeddings(path: Path, spans: Sequence[Span]) -> NDArray[np.float16]:
    """Return the rows of `spans`: (spans, width), or (spans, tokens, width) with a `token_grid`."""
    with open_span_reader(path) as read_rows:
        return read_rows(spans)
