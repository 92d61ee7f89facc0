"""The sequence of checks. An error skips only the checks that depend on the invalid input."""

from dataclasses import dataclass, replace

from epic_common.config import Config, FinetuneConfig
from epic_common.errors import EpicError, ErrorCollector, format_count, format_truncated_list
from epic_common.files import check_disk_space, format_size, get_free_bytes
from epic_common.stores.store import VideoCollection
from epic_common.video.sources import VideoSources
from epic_extract.finetune.boxes import locate_images, read_boxes
from epic_manifests.dataset import Dataset, read_dataset
from epic_manifests.overlaps import describe_timeline_limits
from epic_workflow.check.device import check_device
from epic_workflow.check.runs import check_runs
from epic_workflow.check.videos import check_videos
from epic_workflow.check.weights import (
    check_weights,
    has_local_weights,
    list_pretrained_models,
    load_weights,
)
from epic_workflow.steps import (
    DONE,
    Step,
    list_required_splits,
    list_steps,
    restrict_to_labelled_tasks,
)
from epic_workflow.time_estimate import estimate_stage_seconds, format_duration


@dataclass(frozen=True)
class Findings:
    """The result of `check`.

    Attributes:
        facts: Informational lines, such as the split sizes and the required disk and time.
        problems: One message for each error, with its fix. It is empty if the project is valid.
    """

    facts: list[str]
    problems: ErrorCollector

    def __str__(self) -> str:
        return "\n".join([*self.facts, *([] if self.problems else ["No problems found."])])

    def raise_if_any(self) -> None:
        """Raise the `problems` as one error.

        Raises:
            EpicError: With a numbered list of `problems`, unless there are none.
        """
        if self.problems:
            lines = (
                f"{error_number}. {error}"
                for error_number, error in enumerate(self.problems, start=1)
            )
            count_text = format_count(len(self.problems), "problem")
            raise EpicError("\n".join([f"{count_text}:", *lines]))


def check(config: Config, deep: bool = False, download: bool = False) -> Findings:
    """Find the errors that would make `epic run` fail or give invalid results.

    It checks the annotations, videos, stored runs, weights, device and disk space, and writes
    nothing to the work directory.

    Args:
        config: The result of `load_config`.
        deep: Whether to decode every frame of every video.
        download: Whether to download and load the pretrained weights.

    Returns:
        The informational lines (`facts`) and the errors (`problems`). Errors in the project are
        not raised: call `raise_if_any` on the result to raise them.
    """
    notes = []
    errors = ErrorCollector()
    dataset = Dataset(None, {}, {})
    with errors.collect_errors():
        dataset, dataset_errors = read_dataset(config.data)
        errors += dataset_errors
    is_dataset_valid = not errors
    if is_dataset_valid:
        config = restrict_to_labelled_tasks(config)
    models = list_pretrained_models(config)
    collection = VideoCollection(config.data.work, VideoSources.from_config(config.data), {})
    steps: list[Step] = []
    if dataset.splits:
        split_sizes = ", ".join(f"{name} {len(split):,}" for name, split in dataset.splits.items())
        class_counts = ", ".join(
            format_count(len(names), task) for task, names in dataset.classes.items()
        )
        notes.append(f"Segments: {split_sizes}. Classes: {class_counts}.")
        step_seconds = max(run.step_seconds for run in config.get_runs().values())
        labelled_segments = (
            segment
            for segment in dataset.get_segments(dataset.splits)
            if (segment.verb, segment.noun) != (None, None)
        )
        notes += describe_timeline_limits(labelled_segments, step_seconds)
        check_runs(config, dataset, errors, is_dataset_valid)
        segments_by_video = dataset.group_by_video(list_required_splits(config, dataset))
        collection = replace(collection, videos=segments_by_video)
        steps = list_steps(
            config, dataset, collection, errors if is_dataset_valid else ErrorCollector()
        )
        check_videos(config, collection, steps, deep, errors)
        notes.append(
            f"Videos: {len(segments_by_video):,}, "
            f"{'decoded' if deep else 'not decoded (pass --deep)'}."
        )
        if is_dataset_valid:  # With rows missing, every stored run would appear stale.
            models = [model for step in steps for model in step.models]
            _check_steps(config, dataset, steps, errors)
        if pending_steps := [
            step.name for step in steps if step.status != DONE and not step.requires_overwrite
        ]:
            notes.append(f"Pending for `epic run`: {format_truncated_list(pending_steps, 8)}.")
        required_bytes = sum(step.bytes for step in steps)
        free_bytes = get_free_bytes(collection.work_directory)
        notes.append(
            f"Disk: about {format_size(required_bytes)} required, {format_size(free_bytes)} free."
        )
        if stage_seconds := estimate_stage_seconds(config, dataset, collection, steps):
            duration_text = format_duration(sum(stage_seconds.values()))
            notes.append(f"Time: roughly {duration_text} to extract and train on this machine.")
        with errors.collect_errors():
            check_disk_space(collection.work_directory, required_bytes)
    notes += check_device(config, collection, steps, errors)
    if download:
        descriptions = load_weights(config, list_pretrained_models(config), errors)
        notes += [f"Weights downloaded and loaded: {description}" for description in descriptions]
    else:
        check_weights(config, models, errors)
        load_weights(config, filter(has_local_weights, models), errors)
    return Findings(notes, errors)


def _check_steps(
    config: Config, dataset: Dataset, steps: list[Step], errors: ErrorCollector
) -> None:
    """Report the steps that require --overwrite, and validate the boxes for fine-tuning."""
    for step in steps:
        if step.requires_overwrite:
            errors.append(
                f"{step.name} {step.status}. To keep the stored model, restore its settings or "
                "rename it."
            )
    is_finetuning = any(
        isinstance(model.config, FinetuneConfig) for step in steps for model in step.models
    )
    if is_finetuning and (path := config.finetune.boxes):
        with errors.collect_errors():
            boxes = read_boxes(path, dataset)
            locate_images(config, path, boxes.training + boxes.validation)
