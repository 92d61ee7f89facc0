"""Storage of fine-tuned detectors, and the resolution of `detector = "finetuned"`."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from epic_common.config import Config, DetectionsConfig
from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.models.references import ModelRef, Models
from epic_common.stores.artifacts import Artifact

CONFIG_FILE = "finetuned.py"
WEIGHTS_FILE = "weights.pth"
RECORD_FILE = "record.json"


class DetectorRecord(Artifact):
    """The record of a fine-tuned detector: its settings, training data and validation metrics."""

    FORMAT = "epic-detector"

    settings: dict[str, Any]
    models: Models
    """Initial detector and weights."""
    boxes: str
    """Digest of the training boxes."""
    images: str = ""
    """Digest of the training images' bytes. It is empty if unknown."""
    classes: tuple[str, ...]
    origins: tuple[str, ...]
    """Videos and participants that the training images may come from."""
    training_images: int
    validation_images: int
    validation: str = ""
    """Digest of the boxes and images that `metrics` were measured on."""
    metrics: dict[str, float] = {}

    @property
    def inputs(self) -> dict[str, Any]:
        images = {"the training images": self.images} if self.images else {}
        return {**self.settings, **self.models, "the training boxes": self.boxes, **images}


def get_detector_directory(work_directory: Path, variant: str = "") -> Path:
    return work_directory / (f"detector-{variant}" if variant else "detector")


def read_detector_record(directory: Path) -> DetectorRecord:
    path = directory / RECORD_FILE
    return DetectorRecord.from_json(path.read_text(encoding="utf-8"), path)


def resolve_detector(config: Config, detections: DetectionsConfig) -> tuple[str, str | None]:
    """Return the locations of the detector and weights that `detections` names.

    "finetuned" resolves to the fine-tuned files if they exist, and is otherwise left unchanged.
    """
    if (variant := detections.finetuned_variant) is None:
        return detections.detector, detections.weights
    if detections.weights is not None:
        raise EpicError(
            f'detector = "{detections.detector}" includes its weights. Remove detections.weights.'
        )
    if config.finetune.boxes is None:  # There is no training data, so use the initial detector.
        initial_model = config.finetune.select_variant(variant)
        return initial_model.detector, initial_model.weights
    directory = get_detector_directory(config.data.work, variant)
    if not (directory / RECORD_FILE).exists():
        return detections.detector, None
    return str(directory / CONFIG_FILE), str(directory / WEIGHTS_FILE)


def iter_detector_files(work_directory: Path) -> Iterator[Path]:
    """Yield the config and weights paths of each fine-tuned detector, current or archived."""
    for parent in (
        get_detector_directory(work_directory),
        *sorted(work_directory.glob(get_detector_directory(work_directory, "*").name)),
    ):
        for directory in (parent, *sorted(parent.glob("earlier/[!.]*"))):
            yield from (directory / name for name in (CONFIG_FILE, WEIGHTS_FILE))


def archive_detector(directory: Path, required_refs: Iterable[ModelRef | None]) -> Path | None:
    """Copy the detector in `directory` to an archive, if it is among `required_refs`.

    Call this before replacing the detector. It also deletes the archives that are not required.

    Returns:
        The directory of the detector's archive, or None if it has none.
    """
    digests = {ref.digest for ref in required_refs if ref}
    for archive in directory.glob("earlier/*"):
        if archive.name not in digests:
            shutil.rmtree(archive)
    if not (directory / RECORD_FILE).exists():
        return None
    archive_directory = (
        directory / "earlier" / ModelRef.from_location(str(directory / WEIGHTS_FILE)).digest
    )
    if archive_directory.name in digests and not archive_directory.exists():
        staging_directory = archive_directory.with_name(f".{archive_directory.name}")
        for name in (CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE):
            with stage_file(staging_directory / name) as temporary_path:
                shutil.copyfile(directory / name, temporary_path)
        staging_directory.rename(archive_directory)
    return archive_directory if archive_directory.exists() else None
