import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_extract.finetune.boxes import read_boxes
from epic_manifests.dataset import Dataset
from epic_manifests.leaks import check_data_leakage

TRAIN_VIDEOS = ["A", "rec2/world", "Straße 1"]
VAL_VIDEOS = ["B", "rec1/world", "Küche 2", "がぎ"]


def create_segments(video_ids, participant):
    return [Segment(video_id, video_id, participant, 0, 1, 0, 0) for video_id in video_ids]


DATASET = Dataset(
    None,
    {},
    {"train": create_segments(TRAIN_VIDEOS, "Ann"), "val": create_segments(VAL_VIDEOS, "José")},
)


def read_training_images(directory, **fields):
    """Write a COCO file with an image that has `fields`. Return [image], or [] if held out."""
    images = [{"id": 0, "file_name": "z.jpg"} | fields, {"id": 1, "file_name": "~.jpg"}]
    boxes = [{"image_id": image_id, "category_id": 1, "bbox": [1, 2, 3, 4]} for image_id in (0, 1)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "pan"}]}
    (directory / "coco.json").write_text(json.dumps(coco))
    return [
        image
        for image in read_boxes(directory / "coco.json", DATASET).training
        if image.name != "~.jpg"
    ]


@given(
    st.sampled_from([*VAL_VIDEOS, "world", "José"]),
    st.sampled_from([str, str.upper, str.lower]),
    st.sampled_from(["NFC", "NFD"]),
    st.sampled_from([" ", "  ", "\u3000", "\u202f", "_"]),
    st.sampled_from(["/", "\\", "_"]),
    st.sampled_from(["", "./", "frames/", "C:\\data\\"]),
    st.sampled_from(["", ".mp4", ".MOV"]),
    st.sampled_from(["/0001.jpg", "_0001.jpg", "-7.png", ".jpg", None]),
)
def test_held_out_image_is_excluded_for_any_name_format(
    tmp_path_factory,
    origin_name,
    convert_case,
    unicode_form,
    space,
    separator,
    prefix,
    extension,
    suffix,
):
    origin_name = (
        unicodedata.normalize(unicode_form, convert_case(origin_name))
        .replace(" ", space)
        .replace("/", separator)
    )
    origin_name = prefix + origin_name + extension
    image_fields = {"file_name": origin_name + suffix} if suffix else {"video_id": origin_name}
    assert not read_training_images(tmp_path_factory.mktemp("boxes"), **image_fields)


@pytest.mark.parametrize(
    "image",
    [{"file_name": "rec1/1.jpg"}, {"file_name": "rec9/world/1.jpg"}, {"participant_id": " JOSÉ"}],
)
def test_image_with_ambiguous_origin_is_excluded_from_training(tmp_path, image):
    assert not read_training_images(tmp_path, **image)


@pytest.mark.parametrize(
    ("image", "video"),
    [
        ({"file_name": "rec2/world/0001.jpg"}, "rec2/world"),
        ({"file_name": "frames/REC2_world_0001.jpg"}, "rec2/world"),
        ({"video_id": "videos/rec2/world.mp4"}, "rec2/world"),
        ({"file_name": "STRASSE  1.mp4/1.jpg"}, "Straße 1"),
        ({"file_name": "a_b.jpg"}, "A"),
    ],
)
def test_training_image_origins_use_dataset_video_ids(tmp_path, image, video):
    (training_image,) = read_training_images(tmp_path, **image)
    assert training_image.origins & {*TRAIN_VIDEOS, *VAL_VIDEOS} == {video}
    with pytest.raises(EpicError, match="its detector was fine-tuned"):
        check_data_leakage(create_segments([video], "Ann"), (), training_image.origins, "A run")


def test_epic_csv_video_ids_are_normalised_before_splitting(tmp_path):
    rows = [
        f'1,pan,x,{video_id},1,"[(1, 2, 3, 4)]"' for video_id in ("b.MP4", "a.mp4", "rec1\\world")
    ]
    header = "noun_class,noun,participant_id,video_id,frame,bounding_boxes"
    (tmp_path / "boxes.csv").write_text("\n".join([header, *rows]))
    boxes = read_boxes(tmp_path / "boxes.csv", DATASET)
    assert [image.name for image in boxes.training] == ["a/1"]
    assert [image.name for image in boxes.validation] == ["b/1", "rec1/world/1"]
