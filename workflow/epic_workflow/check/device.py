"""Checks of the device, which compare each frozen network's output with fp32 on the CPU."""

from contextlib import suppress
from typing import TYPE_CHECKING

from epic_common.config import Config, DetectionsConfig, FeatureSpec, TextEncoderSpec
from epic_common.errors import EpicError, ErrorCollector
from epic_common.sampling import sample_frame_times
from epic_common.stores.detections import DetectionStore
from epic_common.stores.store import VideoCollection
from epic_common.video.pixels import Pixels
from epic_workflow.steps import Step, get_frozen_model

if TYPE_CHECKING:
    import torch

    from epic_extract.device_comparison import Comparison

_DETECTOR_FRAME_COUNT = 2
_SAMPLE_SECONDS = 2


def check_device(
    config: Config, collection: VideoCollection, steps: list[Step], errors: ErrorCollector
) -> list[str]:
    """Compare the frozen networks of `steps` with fp32 on the CPU, and return a line for each.

    A network is compared if it runs on a GPU, or if its `precision` is "fp16" or "bf16". A failed
    comparison is appended to `errors` instead.
    """
    from epic_common.runtime.hardware import select_device

    notes = ErrorCollector()
    with errors.collect_errors():
        device = select_device(config.hardware.device)
        for step in steps:
            # A model whose store is complete need not be available, so its error is a note.
            prefix = f"{step.name}: not compared with the CPU. "
            with errors.collect_errors() if step.models else notes.collect_errors(prefix):
                notes += _check_step(step, collection, device, errors)
        if device.type != "cpu":
            notes += _check_text_encoders(steps, device, errors)
    return notes


def _check_step(
    step: Step, collection: VideoCollection, device: "torch.device", errors: ErrorCollector
) -> list[str]:
    """Compare the frozen model of `step`, if it has one, on sample frames of `collection`."""
    model = get_frozen_model(step.store, collection.work_directory)
    if model is None:
        if isinstance(step.store, DetectionStore) and device.type != "cpu":
            return [f"{step.name}: not compared with the CPU. Rerun after fine-tuning."]
        return []
    settings, revision = model
    assert isinstance(settings, DetectionsConfig | FeatureSpec)
    if device.type == "cpu" and settings.precision in ("auto", "fp32"):
        return []
    from epic_extract.device_comparison import compare_detector, compare_encoder

    frame_count = settings.frames if isinstance(settings, FeatureSpec) else _DETECTOR_FRAME_COUNT
    if not (frames := _read_sample_frames(collection, frame_count)):
        return [f"{step.name}: not compared with the CPU, because no video is readable."]
    if isinstance(settings, DetectionsConfig):
        comparison = compare_detector(settings, revision, device, frames)
    else:
        comparison = compare_encoder(settings, revision, device, frames)
    return _report_comparison(comparison, errors)


def _check_text_encoders(
    steps: list[Step], device: "torch.device", errors: ErrorCollector
) -> list[str]:
    """Compare the text model of each branch with `class_names`, in stacks pending training."""
    from epic_extract.device_comparison import compare_text_encoder

    configs = (model.config for step in steps for model in step.models)
    specs = dict.fromkeys(config for config in configs if isinstance(config, TextEncoderSpec))
    comparisons = (compare_text_encoder(spec, "", device) for spec in specs)
    return [line for comparison in comparisons for line in _report_comparison(comparison, errors)]


def _report_comparison(comparison: "Comparison", errors: ErrorCollector) -> list[str]:
    """Return the summary of a successful `comparison`, or append a failed one to `errors`."""
    if comparison.fix:
        errors.append(f"{comparison.summary} {comparison.fix}")
        return []
    return [comparison.summary]


def _read_sample_frames(collection: VideoCollection, frame_count: int) -> list[Pixels]:
    """Return RGB frames of the first readable segment. `check_videos` reports unreadable ones."""
    for video_id, segments in collection.videos.items():
        with suppress(EpicError, OSError):
            span = segments[0].start, min(segments[0].stop, segments[0].start + _SAMPLE_SECONDS)
            return collection.sources.read_frames(
                video_id, sample_frame_times(span, frame_count).tolist()
            )
    return []
