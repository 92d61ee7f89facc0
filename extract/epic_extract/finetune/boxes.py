"""Parsing of box annotations (EK-55's CSV or COCO JSON), and their train/validation split."""

import ast
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from epic_common.config import Config
from epic_common.errors import EpicError, format_truncated_list, raise_errors
from epic_common.files import compute_digest, read_text
from epic_common.video.ids import normalize_text, split_video_path, to_video_id
from epic_common.video.image_sets import Blob, list_images
from epic_common.video.sources import VideoSources
from epic_extract.finetune.origins import OriginIndex
from epic_manifests.dataset import Dataset
from epic_manifests.tables import read_table
from epic_manifests.vocabulary import check_class_count, parse_class_number

log = logging.getLogger("epic.finetune")

Corners = tuple[float, float, float, float]
_MAX_VALIDATION_IMAGES = 5000
_HOLDOUT_INTERVAL = 10


@dataclass
class AnnotatedImage:
    """One image and its bounding boxes."""

    name: str
    """The image's key: `video/frame` for EK-55, or its `file_name` in the COCO file."""
    origins: set[str]
    """The possible source videos and participants, as named in the dataset and the box file."""
    boxes: list[tuple[int, Corners, bool]] = field(default_factory=list)
    """The class index, the corners in pixels and the crowd flag of each box."""


@dataclass(frozen=True)
class BoxSet:
    """The class names, and the annotated images for training and for validation."""

    classes: tuple[str, ...]
    training: list[AnnotatedImage]
    validation: list[AnnotatedImage]

    def compute_digest(self) -> str:
        """Return a hash of the class names, and of the training images' names and boxes."""
        return compute_digest(
            [self.classes, [(image.name, sorted(image.boxes)) for image in self.training]]
        )


def read_boxes(path: Path, dataset: Dataset) -> BoxSet:
    """Read the box annotations at `path`, and split their images into training and validation.

    Args:
        path: EK-55's object label CSV, or a COCO-format .json file.
        dataset: The action dataset. No training image comes from its held-out videos or
            participants.

    Raises:
        EpicError: If the file is invalid, or no training image remains.
    """
    classes, images = (_read_coco_json if _is_coco_file(path) else _read_epic_csv)(
        path, OriginIndex(dataset)
    )
    check_class_count(len(classes), path)
    images = sorted((image for image in images if image.boxes), key=lambda image: image.name)
    held_out_names = {
        split: _get_held_out_names(dataset, split) for split in dataset.splits if split != "train"
    }
    excluded_names = set().union(*held_out_names.values())
    training_images = [image for image in images if not image.origins & excluded_names]
    validation_images = [
        image for image in images if image.origins & held_out_names.get("val", set())
    ]
    if not validation_images:
        log.info(
            "No image is from a validation video, so every tenth image is held out to compute mAP."
        )
        validation_images = training_images[_HOLDOUT_INTERVAL - 1 :: _HOLDOUT_INTERVAL]
        del training_images[_HOLDOUT_INTERVAL - 1 :: _HOLDOUT_INTERVAL]
    if not training_images:
        raise EpicError(f"{path} contains no boxes outside the validation and test videos.")
    indices = np.linspace(
        0, len(validation_images) - 1, min(len(validation_images), _MAX_VALIDATION_IMAGES)
    )
    return BoxSet(
        classes, training_images, [validation_images[round(index)] for index in indices.tolist()]
    )


def locate_images(config: Config, path: Path, images: list[AnnotatedImage]) -> dict[str, Blob]:
    """Return the location of each image's bytes, keyed by image name.

    Args:
        config: The project config, which specifies the image directory.
        path: The box annotation file that lists `images`.
        images: The images to locate.

    Raises:
        EpicError: If any image is missing. One error reports all missing images.
    """
    image_directory = config.finetune.images or (
        path.parent if _is_coco_file(path) else config.data.videos
    )
    if _is_coco_file(path):
        blobs = {
            image.name: Blob(str(image_directory / image.name))
            for image in images
            if (image_directory / image.name).is_file()
        }
    else:
        blobs = {}
        sources = VideoSources(image_directory)
        required_names = {image.name for image in images}
        for video_id in sorted({name.rpartition("/")[0] for name in required_names}):
            if sources.has_source(video_id, "object_detection_images"):
                frames = list_images(sources.find_path(video_id, "object_detection_images")).get(
                    "", {}
                )
                blobs |= {
                    f"{video_id}/{frame}": blob
                    for frame, blob in frames.items()
                    if f"{video_id}/{frame}" in required_names
                }
    if missing_names := [image.name for image in images if image.name not in blobs]:
        hint = "" if _is_coco_file(path) else " These are EPIC's object_detection_images."
        raise EpicError(
            f"{len(missing_names):,} images of {path} are missing from {image_directory}: "
            f"{format_truncated_list(missing_names)}.{hint} "
            "Set finetune.images to their directory."
        )
    return blobs


def _is_coco_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _get_held_out_names(dataset: Dataset, split: str) -> set[str]:
    """Return the video ids of `split`, and its participants that are not in the training split."""
    segments = dataset.get_split(split)
    training_segments = dataset.splits.get("train", [])
    unseen_participants = {segment.participant for segment in segments} - {
        segment.participant for segment in training_segments
    }
    return unseen_participants | {segment.video_id for segment in segments}


def _read_epic_csv(
    path: Path, origin_index: OriginIndex
) -> tuple[tuple[str, ...], list[AnnotatedImage]]:
    """Return the class names and the annotated images in EK-55's object label CSV."""
    columns = ("noun_class", "noun", "participant_id", "video_id", "frame", "bounding_boxes")
    boxes: dict[tuple[str, str, int], list[tuple[int, Corners]]] = defaultdict(list)
    noun_names: dict[int, str] = {}
    errors = []
    for line_number, row in read_table(path, {name: [name] for name in columns}, columns):
        try:
            noun = parse_class_number(row["noun_class"])
            frame = parse_class_number(row["frame"])
            participant = normalize_text(row["participant_id"])
            video_id = to_video_id(row["video_id"])
            for box in ast.literal_eval(row["bounding_boxes"] or "[]"):
                top, left, height, width = map(float, box)
                corners = left, top, left + width, top + height
                boxes[participant, video_id, frame].append((noun, corners))
                noun_names[noun] = min(
                    noun_names.get(noun, row["noun"]),
                    row["noun"],
                    key=lambda name: (len(name), name),
                )
        except EpicError as error:
            errors.append(f"line {line_number}: {error}")
        except (ValueError, TypeError, SyntaxError) as error:
            errors.append(
                f"line {line_number}: {error}. Expected boxes such as [(76, 1260, 462, 186)]."
            )
    raise_errors(f"{path} has invalid rows:", errors)
    labels = {noun: label for label, noun in enumerate(sorted(noun_names))}
    return tuple(noun_names[noun] for noun in labels), [
        AnnotatedImage(
            f"{video_id}/{frame}",
            _resolve_declared_origins(origin_index, participant, video_id),
            [(labels[noun], box, False) for noun, box in image_boxes],
        )
        for (participant, video_id, frame), image_boxes in boxes.items()
    ]


class _CocoModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class _CocoImage(_CocoModel):
    id: str
    file_name: str
    video_id: str = ""
    participant_id: str = ""


class _CocoBox(_CocoModel):
    image_id: str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _CocoCategory(_CocoModel):
    id: int
    name: str


class _CocoFile(_CocoModel):
    images: list[_CocoImage]
    annotations: list[_CocoBox]
    categories: list[_CocoCategory]


def _read_coco_json(
    path: Path, origin_index: OriginIndex
) -> tuple[tuple[str, ...], list[AnnotatedImage]]:
    """Return the class names and the annotated images in a COCO-format file."""
    try:
        coco = _CocoFile.model_validate_json(read_text(path))
    except ValidationError as error:
        errors = [
            f"{'.'.join(map(str, field_error['loc'])) or 'JSON'}: {field_error['msg']}"
            for field_error in error.errors()
        ]
        raise_errors(f"{path} is not a COCO-format file:", errors, max_count=5)
    categories = sorted(coco.categories, key=lambda category: category.id)
    labels = {category.id: label for label, category in enumerate(categories)}
    images = {}
    for image in coco.images:
        file_name = image.file_name.replace("\\", "/")
        declared_origins = _resolve_declared_origins(
            origin_index, image.participant_id, image.video_id
        )
        images[image.id] = AnnotatedImage(
            file_name,
            declared_origins | origin_index.match_file(file_name) | _get_name_prefixes(file_name),
        )
    if len(images) < len(coco.images) or len(labels) < len(categories):
        raise EpicError(f"{path}: an image id or a category id is duplicated.")
    for index, box in enumerate(coco.annotations):
        if box.image_id not in images or box.category_id not in labels:
            raise EpicError(
                f"{path}: annotation {index} refers to image {box.image_id} and category "
                f"{box.category_id}, but the file does not define both."
            )
        left, top, width, height = box.bbox
        corners = left, top, left + width, top + height
        images[box.image_id].boxes.append((labels[box.category_id], corners, box.iscrowd))
    return tuple(category.name for category in categories), list(images.values())


def _resolve_declared_origins(
    origin_index: OriginIndex, participant: str, video_id: str
) -> set[str]:
    """Return the declared `participant` and `video_id`, and the dataset's names that match them."""
    names = {normalize_text(participant), "/".join(split_video_path(video_id))} - {""}
    return names.union(*map(origin_index.match_name, names))


def _get_name_prefixes(file_name: str) -> set[str]:
    """Return each path component of `file_name`, and its prefixes that end at a word boundary.

    For example, P26_01_7 gives P26 and P26_01. The prefixes are stored, so that videos that are
    added to the dataset later can be matched.
    """
    return {
        component[: separator.start()]
        for component in split_video_path(file_name)
        for separator in re.finditer(r"[-_. ]|$", component)
    }
