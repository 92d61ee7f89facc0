"""The `epic-extract finetune` job, which trains a detector for extraction on box annotations."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from epic_common.config import FINETUNED, Config
from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_common.files import compute_digest, remove_temporary_files, write_text
from epic_common.models.references import (
    DETECTOR_WEIGHTS,
    create_references,
    to_portable_references,
)
from epic_common.runtime.cluster import acquire_lock, get_torchrun_rank
from epic_common.stores.detector import (
    CONFIG_FILE,
    RECORD_FILE,
    WEIGHTS_FILE,
    DetectorRecord,
    archive_detector,
    get_detector_directory,
    read_detector_record,
)
from epic_common.stores.runs import read_run_record
from epic_common.video.image_sets import Blob
from epic_extract.finetune.boxes import AnnotatedImage, BoxSet, locate_images, read_boxes
from epic_manifests.dataset import load_dataset

log = logging.getLogger("epic.finetune")

_CHECKPOINT_FILE = "checkpoint.pth"
_SAMPLED_BYTES = 4096


@dataclass(frozen=True)
class FinetunedDetector:
    """The result of `finetune_detector`.

    Attributes:
        directory: The directory that contains the detector's config, weights and record.
        record: The training record. `record.metrics` contains the mAP in percent.
        trained: False if an up-to-date detector already existed.
        variant: The NAME of the `[finetune.variants.NAME]` table, or "" for the default.
    """

    directory: Path
    record: DetectorRecord
    trained: bool
    variant: str = ""

    @property
    def name(self) -> str:
        """The value of `detections.detector` that selects this detector."""
        return f"{FINETUNED}:{self.variant}" if self.variant else FINETUNED

    @property
    def description(self) -> str:
        """A summary of the training set's size and the validation mAP."""
        record = self.record
        evaluation = "No validation images were available."
        if record.metrics:
            metrics = "mAP {mAP:.1f}, mAP50 {mAP_50:.1f}".format(**record.metrics)
            evaluation = f"{metrics} on {format_count(record.validation_images, 'held-out image')}."
        sizes = (
            format_count(record.training_images, "image"),
            format_count(len(record.classes), "class"),
        )
        return f"fine-tuned on {', '.join(sizes)}. {evaluation}"

    def __str__(self) -> str:
        return (
            f"{self.directory}: {'' if self.trained else 'already '}{self.description}\n"
            f'To use it, set detector = "{self.name}" under [detections].'
        )


def finetune_detector(
    config: Config, overwrite: bool = False, variant: str = ""
) -> FinetunedDetector:
    """Fine-tune a detector, resuming from a checkpoint or reusing an up-to-date result.

    Args:
        config: The result of `load_config`.
        overwrite: Whether to replace a detector whose settings, boxes or images differ. The old
            detector is kept until the new one is trained, and for as long as a run requires it.
        variant: The NAME of a `[finetune.variants.NAME]` table. By default, `finetune.detector`
            is fine-tuned.

    Returns:
        The detector's directory and record, and whether this call trained it.

    Raises:
        EpicError: If the boxes or images cannot be read, or a stale detector exists and
            `overwrite` is false.
    """
    if get_torchrun_rank()[1] > 1:
        raise EpicError("Fine-tuning supports only one process. Run it without torchrun.")
    config = _select_variant(config, variant)
    directory = get_detector_directory(config.data.work, variant)
    boxes, expected_record = _plan_finetuning(config)
    with acquire_lock(config.data.work, directory.name):
        finished_record = _read_finished_record(directory)
        checkpoint_record = _read_checkpoint_record(directory)
        if finished_record and not finished_record.get_stale_reasons(expected_record.inputs):
            if _has_stale_metrics(finished_record, expected_record):
                finished_record = _reevaluate_detector(
                    config, directory, boxes, finished_record, expected_record
                )
            return FinetunedDetector(directory, finished_record, trained=False, variant=variant)
        should_resume = checkpoint_record is not None and not checkpoint_record.get_stale_reasons(
            expected_record.inputs
        )
        if (
            stale_record := finished_record or (not should_resume and checkpoint_record)
        ) and not overwrite:
            raise _create_stale_error(
                directory, stale_record.get_stale_reasons(expected_record.inputs)
            )
        record = _train_and_save(config, directory, boxes, expected_record, should_resume)
        return FinetunedDetector(directory, record, trained=True, variant=variant)


def list_required_variants(config: Config) -> list[str]:
    """Return the fine-tuning variants that the runs use, or none if `finetune.boxes` is unset."""
    return config.list_finetuned_variants() if config.finetune.boxes else []


def get_stale_reasons(config: Config, variant: str) -> list[str] | None:
    """Return the reasons that the detector `variant` is stale, or None if it does not exist."""
    expected_record = _plan_finetuning(_select_variant(config, variant))[1]
    finished_record = _read_finished_record(get_detector_directory(config.data.work, variant))
    return finished_record.get_stale_reasons(expected_record.inputs) if finished_record else None


def check_finetuned(config: Config) -> None:
    """Raise `EpicError` if a required detector was fine-tuned with other settings or boxes."""
    for variant in list_required_variants(config):
        if reasons := get_stale_reasons(config, variant):
            raise _create_stale_error(get_detector_directory(config.data.work, variant), reasons)


def _select_variant(config: Config, variant: str) -> Config:
    """Return a copy of `config` whose `finetune` section has the settings of `variant`."""
    if variant and variant not in config.finetune.variants:
        raise EpicError(f"The config has no [finetune.variants.{variant}] table.")
    return config.model_copy(update={"finetune": config.finetune.select_variant(variant)})


def _plan_finetuning(config: Config) -> tuple[BoxSet, DetectorRecord]:
    """Return the boxes of `config`, and the record that an up-to-date detector would have."""
    settings = config.finetune
    if settings.boxes is None:
        raise EpicError("Set finetune.boxes to EPIC_train_object_labels.csv or a COCO-format file.")
    boxes = read_boxes(settings.boxes, load_dataset(config.data, quiet=True))
    training_digest = validation_digest = ""
    with suppress(EpicError):  # The images may be deleted after training.
        blobs = locate_images(config, settings.boxes, boxes.training + boxes.validation)
        training_digest = _hash_images(boxes.training, blobs)
        labels = [sorted(image.boxes) for image in boxes.validation]
        validation_digest = compute_digest([_hash_images(boxes.validation, blobs), labels])
    excluded_keys = {"detector", "weights", "images", "boxes", "precision", "variants"}
    return boxes, DetectorRecord(
        settings={**settings.model_dump(exclude=excluded_keys), "size": config.detections.size},
        models=to_portable_references(
            create_references(detector=settings.detector, weights=settings.weights)
        ),
        boxes=boxes.compute_digest(),
        images=training_digest,
        classes=boxes.classes,
        origins=tuple(sorted({name for image in boxes.training for name in image.origins})),
        training_images=len(boxes.training),
        validation_images=len(boxes.validation),
        validation=validation_digest,
    )


def _hash_images(images: list[AnnotatedImage], blobs: dict[str, Blob]) -> str:
    """Return a hash of each image's size and middle bytes.

    Hashing all of EPIC's images in full would take many minutes.
    """
    hasher = hashlib.sha256()
    for path, offset, size in (blobs[image.name] for image in images):
        size = Path(path).stat().st_size if size < 0 else size
        sample_offset = max(size - _SAMPLED_BYTES, 0) // 2
        sample = Blob(path, offset + sample_offset, min(size, _SAMPLED_BYTES)).read()
        hasher.update(size.to_bytes(8) + sample)
    return hasher.hexdigest()[:16]


def _read_finished_record(directory: Path) -> DetectorRecord | None:
    """Return the record of the trained detector in `directory`, or None if there is none."""
    return read_detector_record(directory) if (directory / RECORD_FILE).exists() else None


def _read_checkpoint_record(directory: Path) -> DetectorRecord | None:
    """Return the record in the checkpoint of `directory`, or None if there is no checkpoint."""
    if not (path := directory / _CHECKPOINT_FILE).exists():
        return None
    from epic_common.models.weights import read_checkpoint

    return DetectorRecord.from_json(read_checkpoint(path).get("epic", ""), path)


def _has_stale_metrics(finished_record: DetectorRecord, expected_record: DetectorRecord) -> bool:
    """Return whether `finished_record` and `expected_record` have different validation sets."""
    if finished_record.validation:
        return expected_record.validation not in ("", finished_record.validation)
    return (
        bool(expected_record.validation)
        and finished_record.validation_images != expected_record.validation_images
    )


def _create_stale_error(directory: Path, reasons: list[str]) -> EpicError:
    return EpicError(
        f"The detector in {directory} is stale: {format_truncated_list(reasons)}. "
        "Move the directory, or retrain with `epic-extract finetune --overwrite`."
    )


def _reevaluate_detector(
    config: Config,
    directory: Path,
    boxes: BoxSet,
    finished_record: DetectorRecord,
    expected_record: DetectorRecord,
) -> DetectorRecord:
    """Evaluate the trained detector on the current validation images, and update its record."""
    from epic_common.models.weights import extract_state_dict, read_checkpoint
    from epic_extract.finetune.model import fit_detector

    initial_state = {"model": extract_state_dict(read_checkpoint(directory / WEIGHTS_FILE))}
    validation_fields = expected_record.model_dump(include={"validation", "validation_images"})
    metrics = fit_detector(
        config, boxes, directory / _CHECKPOINT_FILE, initial_state, should_train=False
    ).metrics
    record = finished_record.model_copy(update={**validation_fields, "metrics": metrics})
    write_text(directory / RECORD_FILE, record.to_json())
    return record


def _train_and_save(
    config: Config, directory: Path, boxes: BoxSet, record: DetectorRecord, should_resume: bool
) -> DetectorRecord:
    """Train the detector, write its files to `directory`, and return `record` with its metrics."""
    from epic_common.models.weights import read_checkpoint, save_checkpoint
    from epic_extract.finetune.model import fit_detector

    work_directory = config.data.work
    checkpoint_path = directory / _CHECKPOINT_FILE
    for file_name in (_CHECKPOINT_FILE, CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE):
        remove_temporary_files(directory / file_name)
    initial_state = (
        read_checkpoint(checkpoint_path) if should_resume else {"epic": record.to_json()}
    )
    result = fit_detector(config, boxes, checkpoint_path, initial_state)
    # The checkpoint now contains the trained model, so a resumed job only repeats the writes below.
    models_by_path = {
        path: read_run_record(path).models
        for path in work_directory.glob("runs/*/[!.]*.safetensors")
    }
    if archive_directory := archive_detector(
        directory, (models.get(DETECTOR_WEIGHTS) for models in models_by_path.values())
    ):
        run_names = {
            path.parent.name
            for path, models in models_by_path.items()
            if (reference := models.get(DETECTOR_WEIGHTS))
            and reference.digest == archive_directory.name
        }
        log.info(
            "The previous detector is archived in %s, because these runs use it: %s.",
            archive_directory,
            format_truncated_list(sorted(run_names)),
        )
    (directory / RECORD_FILE).unlink(missing_ok=True)
    meta = {"dataset_meta": {"classes": boxes.classes}}
    save_checkpoint(directory / WEIGHTS_FILE, {"state_dict": result.state, "meta": meta})
    write_text(directory / CONFIG_FILE, result.config_text)
    record = record.model_copy(update={"metrics": result.metrics})
    write_text(directory / RECORD_FILE, record.to_json())
    checkpoint_path.unlink(missing_ok=True)
    return record
