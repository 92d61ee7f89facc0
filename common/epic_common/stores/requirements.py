"""The stores and models that a run requires. Every stage derives its tasks from these."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from epic_common.config import Config, DetectionsConfig, RunConfig, is_plugin
from epic_common.errors import EpicError
from epic_common.models.plugins import Plugins
from epic_common.models.references import (
    DETECTOR,
    DETECTOR_WEIGHTS,
    ModelRef,
    Models,
    create_references,
)
from epic_common.sampling import ClipSampler, create_sampler
from epic_common.segments import Segment
from epic_common.spans import Span
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import DetectionStore
from epic_common.stores.detector import iter_detector_files, resolve_detector
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.features import FeatureStore
from epic_common.stores.flow import FlowStore
from epic_common.stores.store import CacheStatus, FrameStore, Store, VideoCollection
from epic_common.stores.thumbnails import THUMBNAILS


@dataclass(frozen=True)
class Requirements:
    """The pretrained models and the stores that one run requires."""

    run: RunConfig
    """The run, with each setting that names a model replaced by that model's location."""
    models: Models
    frames: FrameStore | FeatureStore
    """The clip store, a flow store, the user's features, or else the thumbnail store."""
    detections: DetectionStore | None
    embeddings: dict[str, EmbeddingStore]
    """Cache of each of `run.features`. Several names can have the same cache."""

    @property
    def input_stores(self) -> list[Store]:
        """Stores that the run reads directly."""
        return [*filter(None, (self.frames, self.detections)), *self.embeddings.values()]

    @property
    def stores(self) -> list[Store]:
        """The `input_stores`, preceded by the clip store if only the detections require it."""
        return [CLIPS] * (bool(self.detections) and self.frames is not CLIPS) + self.input_stores

    @property
    def is_detector_pending(self) -> bool:
        """Whether the run's detector has yet to be fine-tuned."""
        return bool(self.detections and self.detections.is_detector_pending)

    @property
    def thumbnail_store(self) -> FrameStore:
        """The store that shows where the run's videos are blank or frozen, if it is extracted."""
        return THUMBNAILS if self.frames is THUMBNAILS else CLIPS

    def list_stored_spans(self, segment: Segment, duration: float) -> list[Span]:
        """Return the spans besides `segment` that its scores read from a clip or flow store."""
        store_samplers = [
            store.sampler for store in self.embeddings.values() if not store.spec.from_video
        ]
        samplers = store_samplers if self.embeddings else [ClipSampler.from_run(self.run)]
        return [span for sampler in samplers for span in sampler.sample_spans(segment, duration)]

    def check_has_detector(self) -> None:
        """Raise `EpicError` if the run's detector has yet to be fine-tuned."""
        if self.detections:
            self.detections.check_has_detector()


def create_requirements(work_directory: Path, run: RunConfig, models: Models) -> Requirements:
    """Return the stores of a planned or finished run, whose pretrained models are `models`."""
    run = run.override({key: ref and ref.location for key, ref in models.items()})
    detections = None
    if run.detector and DETECTOR in models:
        detector = {"detector": models[DETECTOR], "weights": models[DETECTOR_WEIGHTS]}
        detections = DetectionStore(
            work_directory, run.detector, detector, ClipSampler.from_run(run)
        )
    is_dense = run.timeline_branch is not None
    frame_store = CLIPS if run.requires_clip_store else THUMBNAILS
    embeddings = {
        name: EmbeddingStore(
            work_directory, spec, encoder, create_sampler(run, spec), is_dense, frame_store
        )
        for name, spec in run.features.items()
        if (encoder := models[spec.model_key])
    }
    return Requirements(run, models, create_frame_store(run), detections, embeddings)


def create_frame_store(run: RunConfig) -> FrameStore | FeatureStore:
    """Return the value of `Requirements.frames` for `run`."""
    if not run.requires_clip_store:
        return THUMBNAILS
    if run.external_features:
        return FeatureStore(run.external_features)
    return FlowStore(run.flow_method) if run.flow_method else CLIPS


def resolve_requirements(
    config: Config, run: RunConfig, with_training_models: bool = True, with_detector: bool = True
) -> Requirements:
    """Return the models and stores that `run` requires.

    Args:
        config: Config from `load_config`.
        run: One of the runs of `config`.
        with_training_models: Whether to identify the weights and classes that only training loads.
            Extraction does not need their files.
        with_detector: Whether to include the detection store, which needs the detector's files.

    Raises:
        EpicError: If a local model file or a plugin is missing.
    """
    locations: dict[str, str | None] = {**run.model_locations}
    if not with_training_models:
        del locations["weights"]
    if run.detector and with_detector:
        locations[DETECTOR], locations[DETECTOR_WEIGHTS] = resolve_detector(config, run.detector)
    models = create_references(**locations)
    for key, location in {**locations, "fusion": run.fusion}.items():
        if (
            with_training_models
            and key in ("backbone", "fusion")
            and location
            and is_plugin(location)
        ):
            models[key] = Plugins.from_config(config).create_reference(location)
    return create_requirements(config.data.work, run, models)


def create_detection_store(config: Config, run: RunConfig) -> DetectionStore:
    """Return the detection store of `run`, or that of `[detections]` if `run` reads none."""
    settings: DetectionsConfig = run.detector or config.detections
    detector, weights = resolve_detector(config, settings)
    models = create_references(detector=detector, weights=weights)
    settings = settings.override({"detector": detector, "weights": weights})
    store = DetectionStore(config.data.work, settings, models, ClipSampler.from_run(run, settings))
    store.check_has_detector()
    return store


def resolve_model_path(config: Config, run_name: str, ref: ModelRef) -> ModelRef:
    """Return a reference to the file of `config` that has the content of `ref`, for `run_name`."""
    if not ref.location.startswith("./"):
        return ref
    for path in map(Path, filter(None, _list_model_locations(config))):
        if (
            path.is_absolute()
            and path.exists()
            and (candidate_ref := ModelRef.from_location(str(path))) == ref
        ):
            return candidate_ref
    raise EpicError(
        f"The run {run_name!r} was trained with {ref.label}, but no file in the config has "
        "that content. Add that file to the config, or retrain."
    )


def _list_model_locations(config: Config) -> Iterator[str | Path | None]:
    """Yield the location of each backbone, encoder and detector that `config` can refer to."""
    runs = *config.runs.values(), config.train
    for run in runs:
        yield from (name for key, name in run.model_locations.items() if key != "weights")
    for settings in filter(None, (config.detections, *(run.detector for run in runs))):
        yield from (settings.detector, settings.weights)
    for variant in map(config.finetune.select_variant, ("", *config.finetune.variants)):
        yield from (variant.detector, variant.weights)
    yield from iter_detector_files(config.data.work)


def collect_stores(run_requirements: Iterable[Requirements]) -> list[Store]:
    """Return the merged stores of all `run_requirements`, in the order of extraction."""
    return merge_stores(store for requirements in run_requirements for store in requirements.stores)


def merge_stores(stores: Iterable[Store]) -> list[Store]:
    """Merge the stores that have the same directory, and sort them in the order of extraction."""
    merged_stores: dict[tuple[str, Path], Store] = {}
    for store in stores:
        key = store.kind, store.get_directory(Path())
        merged_stores[key] = (
            merged_stores[key].merge_requirements(store) if key in merged_stores else store
        )
    extraction_order = ["features", "clips", "detections", "flow", "thumbnails", "embeddings"]
    return sorted(merged_stores.values(), key=lambda store: extraction_order.index(store.kind))


def iter_statuses(
    stores: Iterable[Store], collection: VideoCollection, video_id: str
) -> Iterator[CacheStatus]:
    """Yield the status of `video_id` in each of `stores`.

    The clip or thumbnail store's status is computed once, and passed to the stores after it.
    """
    clip_status = None
    for store in stores:
        yield (status := store.get_status(collection, video_id, clip_status))
        clip_status = status if store in (CLIPS, THUMBNAILS) else clip_status
