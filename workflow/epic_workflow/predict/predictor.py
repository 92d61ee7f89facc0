"""The `Predictor` class, which extracts and scores the features of any video."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from epic_common.config import Clock, Config, DataConfig, HardwareConfig, Task
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.files import check_output_path
from epic_common.fonts import check_font_coverage
from epic_common.models.plugins import Plugins
from epic_common.runtime.cluster import SINGLE_SHARD, Shard
from epic_common.stores.clips import ClipStore
from epic_common.stores.features import FeatureStore
from epic_common.stores.requirements import Requirements, collect_stores, create_requirements
from epic_common.stores.reuse import share_cached_files
from epic_common.stores.runs import read_run_record
from epic_common.stores.store import VideoCollection
from epic_common.video.ids import to_video_id
from epic_common.video.sources import VideoSources
from epic_ensemble.selection import get_common_anticipation
from epic_extract import runner
from epic_extract.producers import create_producers
from epic_extract.producers.detections import DetectionExtractor
from epic_extract.progress import Summary
from epic_workflow.choices import PriorChoice
from epic_workflow.predict.anticipation import get_cutoff_span, remove_anticipation_offset
from epic_workflow.predict.arguments import (
    Time,
    parse_onset,
    parse_span,
    to_time_list,
    validate_argument,
    validate_video_path,
)
from epic_workflow.predict.bundle import check_bundle_integrity, export_bundle, read_bundle
from epic_workflow.predict.collection import (
    VideoPredictions,
    check_distinct_ids,
    collect_predictions,
    find_videos,
    select_shard,
)
from epic_workflow.predict.prediction import PredictedSegment, Prediction
from epic_workflow.predict.project_labels import VideoName, VideoNamer, list_label_files
from epic_workflow.predict.scorer import Scorer
from epic_workflow.predict.segmenters import LearnedSegmenter, Segmenter, SlidingWindowSegmenter
from epic_workflow.predict.spec import create_bundle_spec
from epic_workflow.predict.timeline_directory import TimelineDirectory
from epic_workflow.predict.video_session import VIDEO_ID, VideoSession

log = logging.getLogger("epic.predict")

# No cache can exist under this path, so each store's name depends only on its settings.
_NULL_WORK_DIRECTORY = Path("/dev/null")
_ANTICIPATION_MESSAGE = (
    "Anticipation models do not support timelines or --render. Pass one video, and each action's "
    "start time with --at."
)


class Predictor:
    """An ensemble of trained runs that predicts the actions in any video.

    Each model is loaded once, when it is first used.

    Args:
        source: A `Config`, a config file, or a bundle directory. `bundle_folder` downloads a
            published bundle.
        prior: The prior that re-weights actions: "frequency", "conditional", "fitted" or "none".
            The default is the config's prior.
        runs: The members, as a list of run names or a dict from run name to weight. The default is
            the config's ensemble.
        hardware: The settings to use instead of the config's `[hardware]` table.
        allow_code: The custom classes, such as "my_module:MyFusion", that a bundle's models may
            import from the current directory or the installed packages. The classes that a config
            names are always allowed.
        cache: Where features are cached, so that no video is encoded twice: a directory, False for
            nowhere, or True for the config's work directory. For a bundle, True is nowhere.

    Raises:
        EpicError: If an argument or the config is invalid, a run is missing, a bundle is
            incomplete or corrupt, or `prior` or `runs` is given with a bundle.
    """

    def __init__(
        self,
        source: str | Path | Config = "epic.toml",
        prior: PriorChoice = None,
        runs: Mapping[str, float] | list[str] | None = None,
        hardware: HardwareConfig | None = None,
        allow_code: Collection[str] = (),
        cache: bool | str | Path = True,
    ) -> None:
        source = source if isinstance(source, Config) else validate_argument("source", source)
        prior = validate_argument("prior", prior)
        hardware = validate_argument("hardware", hardware)
        weights = validate_argument("runs", runs) or {}
        allowed_names = frozenset(validate_argument("allow_code", allow_code))
        self._font: Path | None = None
        self._clock: Clock | None = None
        self._data_config: DataConfig | None = None  # None for a bundle.
        if isinstance(source, Path) and source.is_dir():
            if prior or weights:
                raise EpicError(
                    "A bundle's runs and prior are fixed at export. "
                    "Omit `runs` (--run) and `prior` (--prior)."
                )
            self._spec = read_bundle(source)
            self._hardware = hardware or HardwareConfig()
            check_bundle_integrity(self._spec, source)
            self._plugins = Plugins(allowed_names)
        else:
            config = source if isinstance(source, Config) else load_config(source)
            self._spec = create_bundle_spec(config, prior, weights)
            self._hardware = hardware or config.hardware
            self._font = config.data.font
            self._clock = config.data.clock
            self._data_config = config.data
            self._plugins = Plugins(
                Plugins.from_config(config).allowed_names | allowed_names, config.directory
            )
        self._cache_directory: Path | None = None
        if isinstance(cache := validate_argument("cache", cache), Path):
            self._cache_directory = cache.absolute()
        elif cache and self._data_config:
            self._cache_directory = self._data_config.work
        # The cache's directories have the names that the project's stores resolved there.
        self._naming_directory = self._cache_directory or _NULL_WORK_DIRECTORY
        self._members = {member.name: member for member in self._spec.parts}
        self._records = {
            name: member.apply_to_record(read_run_record(Path(member.model)))
            for name, member in self._members.items()
        }
        self._anticipation = get_common_anticipation(
            {name: record.run for name, record in self._records.items()}
        )
        if self._anticipation is not None:
            self._records = {
                name: remove_anticipation_offset(record) for name, record in self._records.items()
            }
        self._requirements = {
            name: create_requirements(self._naming_directory, record.run, record.models)
            for name, record in self._records.items()
        }
        for record in self._records.values():
            self._plugins.resolve_references(record.models)  # Fail before anything is extracted.
        self._producers = list(
            create_producers(collect_stores(self._requirements.values()), self._hardware)
        )
        self._scorer = Scorer(self._spec, self._records, self._hardware, self._plugins)

    @property
    def tasks(self) -> list[Task]:
        """The tasks that the members score: "verb", "noun" or both."""
        return list(self._spec.classes)

    def predict(
        self,
        video: str | Path,
        times: Sequence[Time] | NDArray[Any] | float | str | None = None,
        *,
        top: int = 5,
        window: float | None = None,
        stride: float | None = None,
        render: str | Path | None = None,
        font: str | Path | None = None,
        overwrite: bool = False,
        clock: Clock | None = None,
        features: str | Path | None = None,
        boxes: bool = True,
        everywhere: bool = False,
    ) -> Prediction:
        """Predict the actions at the given `times` of `video`, or else its full timeline.

        Args:
            video: The path of a video file.
            times: A list of segments and timestamps: (start, stop) pairs, seconds, or text such as
                "3.5-5.2" and "1:02". A timestamp selects the window around it or, for anticipation
                models, is the start of the action. With None, the result is a timeline.
            top: The number of actions to list for each segment.
            window: The window length in seconds. The default is the models' clip length, or a
                stack's median training segment. With `window` or `stride`, sliding windows replace
                the timeline model.
            stride: The seconds between the windows of a timeline. The default is half a window.
            render: The path of an MP4 file to write, with the result drawn on the video.
            font: The font file for the text in `render`. The default is `data.font`.
            overwrite: Whether to replace an existing `render` file.
            clock: The origin of all times, "player" or "first-frame". The default is `data.clock`.
            features: The video's `.npy` file, for a run on `clip_features`. The default is the file
                with the video's name in `clip_features.folder`.
            boxes: Whether `render` shows the detector's boxes, if a member has a detector.
            everywhere: Whether the timeline's segments cover the entire video. By default, spans
                with no action are listed in `Prediction.gaps`.

        Returns:
            The video's segments with their most probable actions, and the gaps of a timeline.

        Raises:
            EpicError: If an argument is invalid, `video` cannot be read, a time lies outside it,
                `render` exists and `overwrite` is false, or anticipation models are asked for a
                timeline or a rendering.
        """
        video = validate_video_path(video)
        times = None if times is None else to_time_list(times)
        top = validate_argument("top", top)
        clock = validate_argument("clock", clock)
        window = validate_argument("window", window)
        stride = validate_argument("stride", stride)
        render_path: Path | None = validate_argument("render", render or None)
        overwrite = validate_argument("overwrite", overwrite)
        font = validate_argument("font", font) or self._font
        extractor = self._detection_extractor if validate_argument("boxes", boxes) else None
        if render_path:
            if render_path.resolve() == video.resolve():
                raise EpicError(f"{video} is the input video. Pass another path as --render.")
            check_output_path(render_path, overwrite, ".mp4")
        everywhere = validate_argument("everywhere", everywhere)
        if self._anticipation is not None and (times is None or render_path):
            raise EpicError(_ANTICIPATION_MESSAGE)
        with self._open_video(video, clock, features, is_timeline=times is None) as session:
            if render_path:
                check_font_coverage(chain(*self._spec.classes.values()), font)
            if render_path and extractor:
                check_font_coverage(
                    extractor.get_batcher(session.work_directory).detector.classes, font
                )
            if times is None:
                segmenter = self._select_segmenter(window, stride)
                segments, gaps = segmenter.predict_segments(session, top, everywhere)
            else:
                segments = self._classify_times(session, times, window, top)
                gaps = []
            if render_path and times != []:
                from epic_workflow.predict.render import render_video

                detections_path = (
                    extractor.caches[0].get_path(session.work_directory, VIDEO_ID)
                    if extractor
                    else None
                )
                reader = session.sources.open_reader(VIDEO_ID)
                render_video(reader, segments, detections_path, render_path, font, not times)
        return Prediction(str(video), session.duration, self._spec.prior, segments, gaps)

    def predict_all(
        self,
        videos: Sequence[str | Path] | str | Path,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        top: int = 5,
        window: float | None = None,
        stride: float | None = None,
        clock: Clock | None = None,
        everywhere: bool = False,
        shard: Shard = SINGLE_SHARD,
    ) -> VideoPredictions:
        """Predict the timeline of each of `videos`. A video that fails does not stop the others.

        Args:
            videos: One or more video files, or directories to search for them.
            out: A directory to write each timeline to, as a split's CSV, ELAN, JSON and WebVTT.
                Up-to-date timelines in it are loaded instead of predicted again.
            overwrite: Whether to replace timelines in `out` from other models or options.
                Files that were edited, or that a split reads, are never replaced.
            top: The number of actions to list for each segment.
            window: The window length in seconds. The default is the models' clip length, or a
                stack's median training segment. With `window` or `stride`, sliding windows replace
                the timeline model.
            stride: The seconds between windows. The default is half a window.
            clock: The origin of all times, "player" or "first-frame". The default is `data.clock`.
            everywhere: Whether the segments cover the entire video. By default, spans with no
                action are listed in `Prediction.gaps`.
            shard: The index and count that select this process's shard of the videos.

        Returns:
            The predictions, and the videos that failed or were skipped.

        Raises:
            EpicError: If an argument is invalid, a directory contains no video, two videos would
                write the same files in `out`, or the members are anticipation models.
        """
        paths = [videos] if isinstance(videos, str | Path) else videos
        video_ids = find_videos(validate_argument("videos", paths))
        arguments: dict[str, object] = {
            "top": top,
            "window": window,
            "stride": stride,
            "clock": clock or self._clock,
            "everywhere": everywhere,
        }
        options = {name: validate_argument(name, value) for name, value in arguments.items()}
        output_directory: Path | None = validate_argument("out", out)
        overwrite = validate_argument("overwrite", overwrite)
        if self._anticipation is not None:
            raise EpicError(_ANTICIPATION_MESSAGE)
        predict = partial(self.predict, **options)
        shard_paths = select_shard(video_ids, shard)
        if not output_directory:
            return collect_predictions(shard_paths, predict)
        check_distinct_ids(video_ids)
        identity = self._spec.compute_identity(self._records)
        label_files = list_label_files(self._data_config, output_directory)
        directory = TimelineDirectory(
            output_directory, options | {"the models": identity}, overwrite, label_files
        )
        namer = self._data_config and VideoNamer(self._data_config)

        def load_or_predict(video: Path) -> Prediction:
            name = namer.get_name(video, video_ids[video]) if namer else VideoName(video_ids[video])
            return directory.load_or_predict(video, video_ids[video], name, predict)

        return collect_predictions(shard_paths, load_or_predict)

    def export(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the members and the prior as a bundle, as `epic export` does.

        Args:
            folder: A new or empty directory.
            overwrite: Whether to replace an existing bundle in `folder`.

        Raises:
            EpicError: If `folder` is a file name, contains other files, or contains a bundle and
                `overwrite` is false; if a detector cannot be exported; or if the predictor was
                loaded from a bundle.
        """
        if self._data_config is None:
            raise EpicError("This predictor was loaded from a bundle. Copy the bundle's directory.")
        export_bundle(
            self._spec,
            validate_argument("folder", folder),
            validate_argument("overwrite", overwrite),
        )

    @property
    def _detection_extractor(self) -> DetectionExtractor | None:
        """The producer of the boxes that a rendering shows, or None if there is no detector."""
        return next(
            (
                producer
                for producer in self._producers
                if isinstance(producer, DetectionExtractor) and producer.caches
            ),
            None,
        )

    @contextmanager
    def _open_video(
        self, video: Path, clock: Clock | None, features: str | Path | None, is_timeline: bool
    ) -> Iterator[VideoSession]:
        """Yield the session that extracts and scores `video`, starting from any cached features."""
        sources = VideoSources.from_file(video, VIDEO_ID, clock or self._clock)
        with sources.open_reader(VIDEO_ID) as reader:
            duration = reader.duration
        requirements = {
            name: self._resolve_requirements(name, video, features) for name in self._requirements
        }
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if self._cache_directory:
                # For a few segments, copying a whole clip store is slower than transcoding them.
                stores = [
                    store
                    for store in collect_stores(requirements.values())
                    if is_timeline or not isinstance(store, ClipStore)
                ]
                stack.enter_context(
                    share_cached_files(
                        stores,
                        self._cache_directory,
                        lambda store: store.get_path(directory, VIDEO_ID),
                        sources.get_identity(VIDEO_ID),
                        to_video_id(video.name),
                    )
                )
            yield VideoSession(
                self._scorer, self._extract, requirements, sources, duration, directory
            )

    def _select_segmenter(self, window: float | None, stride: float | None) -> Segmenter:
        """Return the segmenter for `window` and `stride`.

        If neither is given, the first member that has a timeline model is used, if there is one.
        """
        if member_name := next(
            (member_name for member_name, record in self._records.items() if record.gaps), None
        ):
            if not (window or stride):
                return LearnedSegmenter(member_name)
            log.warning(
                "--window and --stride select sliding windows, so the timeline model of %r is "
                "not used.",
                member_name,
            )
        window = window or self._default_window
        return SlidingWindowSegmenter(window, stride or window / 2)

    def _extract(self, collection: VideoCollection) -> None:
        """Run every producer on the one video in `collection`. Raise `EpicError` if one fails."""
        summary = Summary(logs_first_failure=False)
        video = collection.sources.root
        for producer in self._producers:
            runner.run_producer(producer, collection, summary)
        if message := summary.failed.get(VIDEO_ID):
            raise EpicError(f"{video}: {message.removeprefix(f'{video} ')}")

    @property
    def _default_window(self) -> float:
        """The longest median training segment or clip among the members, in seconds."""
        return max(
            record.median_seconds or record.run.clip_seconds for record in self._records.values()
        )

    def _classify_times(
        self, session: VideoSession, times: list[Any], window: float | None, top_k: int
    ) -> list[PredictedSegment]:
        """Return one segment with its `top_k` actions for each of `times`."""
        duration = session.duration
        if self._anticipation is None:
            input_spans = spans = [
                parse_span(time, window or self._default_window, duration) for time in times
            ]
        else:
            spans = list(map(parse_onset, times))
            input_spans = [
                get_cutoff_span(start, self._anticipation, duration) for start, _ in spans
            ]
        return (
            self._scorer.combine_scores(session.score_spans(input_spans), spans, top_k, False)
            if spans
            else []
        )

    def _resolve_requirements(
        self, member_name: str, video_path: Path, features_path: str | Path | None
    ) -> Requirements:
        """Return the requirements of `member_name`, with any external features of `video_path`."""
        requirements = self._requirements[member_name]
        features_config = self._members[member_name].clip_features
        if not requirements.run.external_features:
            return requirements
        path = validate_argument("features", features_path)
        if not (path or features_config) or (path and not path.is_file()):
            raise EpicError(
                f"The run {member_name!r} uses `clip_features`, and requires this video's .npy "
                "file. Pass it as --features."
            )
        if not path and features_config:
            path = FeatureStore(features_config).get_path(
                _NULL_WORK_DIRECTORY, to_video_id(video_path.name)
            )
        return create_requirements(
            self._naming_directory,
            requirements.run.override({"clip_features.folder": path}),
            requirements.models,
        )
