import json

import pytest
import torch

from epic_common.errors import EpicError
from epic_common.stores.detector import resolve_detector
from epic_common.stores.runs import read_run_record
from epic_extract.detectors import mmdet_setup
from epic_extract.finetune.boxes import locate_images, read_boxes
from epic_extract.finetune.job import finetune_detector
from epic_extract.finetune.model import create_model_config, load_initial_weights
from epic_extract.job import extract_detections
from epic_manifests.dataset import load_dataset
from epic_train.job import train
from epic_workflow.predict import Predictor
from helpers.epic_tree import make_ek55, write_images
from helpers.projects import TINY_DETECTOR, read_h5
from helpers.videos import texture

pytestmark = pytest.mark.usefixtures("narrow_resnet18")

BOXES_PATH = "annotations/EPIC_train_object_labels.csv"


@pytest.fixture
def ek55(tmp_path):
    project = make_ek55(tmp_path / "ek55", "mp4")
    project.append(
        "epic.toml",
        '[detections]\ndetector = "finetuned"\nsize = 64\nscore_threshold = 0\n'
        f'[finetune]\ndetector = "tiny.py"\nweights = "random"\nboxes = "{BOXES_PATH}"\n'
        "epochs = 2\nbatch_size = 2\n",
    )
    return project


def read_project_boxes(project, file_name=BOXES_PATH):
    return read_boxes(project.folder / file_name, load_dataset(project.config().data))


def test_validation_participants_are_used_only_for_validation(ek55):
    boxes = read_project_boxes(ek55)
    assert [image.name for image in boxes.training] == [
        "P01_01/1",
        "P01_01/31",
        "P02_01/1",
        "P02_01/31",
    ]
    assert [image.name for image in boxes.validation] == ["P26_01/1", "P26_01/31"]
    assert boxes.classes == ("plate", "cup")


def test_epic_box_is_parsed_as_top_left_height_width_and_clipped(ek55):
    mmdet_setup.import_mmdet()
    from epic_extract.finetune.data import AnnotatedImageDataset

    image_directory = ek55.folder / "EPIC-KITCHENS/P03/object_detection_images/P03_01"
    write_images(image_directory, {"0000000061.jpg": texture(1080, 1920, grain=200)})
    ek55.append(BOXES_PATH, '\n4,plate,P03,P03_01,000061,"[(872, 958, 210, 140)]"')
    config = ek55.config()
    image = read_project_boxes(ek55).training[-1]
    blobs = locate_images(config, config.finetune.boxes, [image])
    sample = AnnotatedImageDataset(
        [image], blobs, ("plate", "cup"), config.detections, augment=False
    )[0, 0]
    assert sample["data_samples"].instances[0]["bbox"] == [958, 872, 1098, 1080]


def test_coco_images_of_held_out_videos_are_recognised_by_name(ek55):
    file_names = [
        "P01_01_7.jpg",
        "P01_11_7.jpg",
        "P26/x.jpg",
        "a/P26_02-5.jpg",
        "P260.jpg",
        "stated.jpg",
    ]
    coco = {
        "images": [
            {"id": image_id, "file_name": file_name}
            for image_id, file_name in enumerate(file_names)
        ],
        "annotations": [
            {"image_id": image_id, "category_id": 9, "bbox": [1, 2, 3, 4]} for image_id in range(6)
        ],
        "categories": [{"id": 9, "name": "pan"}, {"id": 3, "name": "lid"}],
    }
    coco["images"][-1]["video_id"] = "P26_01"
    (ek55.folder / "coco.json").write_text(json.dumps(coco))
    boxes = read_project_boxes(ek55, "coco.json")
    assert [image.name for image in boxes.training] == ["P01_01_7.jpg", "P260.jpg"]
    assert {image.name for image in boxes.validation} == {*file_names[2:4], "stated.jpg"}
    assert (boxes.classes, boxes.training[0].boxes) == (("lid", "pan"), [(1, (1, 2, 4, 6), False)])
    with pytest.raises(EpicError, match=r"5 images of .* are missing from"):
        finetune_detector(ek55.config(finetune={"boxes": "coco.json"}))


def test_finetuned_detector_loads_in_extraction_and_in_mmdetection(ek55):
    with pytest.raises(EpicError, match="Run `epic-extract finetune`"):
        extract_detections(ek55.config())
    assert "mAP50" in ek55.invoke("epic-extract", "finetune").stdout
    extract_detections(ek55.config(), ["val"]).raise_if_failed()
    assert set(read_h5(ek55.find_detection_cache("P26_01"))["labels"].ravel()) <= {0, 1}
    assert not finetune_detector(ek55.config()).trained
    with pytest.raises(EpicError, match=r"epochs was 2, is 3.*--overwrite"):
        finetune_detector(ek55.config(finetune={"epochs": 3}))

    from mmdet.apis import init_detector

    files = resolve_detector(ek55.config(), ek55.config().detections)
    model = init_detector(*files, palette="random", device="cpu")
    assert model.dataset_meta["classes"] == ("plate", "cup")


def test_detector_is_rejected_after_its_training_video_is_held_out(ek55):
    finetune_detector(ek55.config())
    extract_detections(ek55.config())
    ek55.edit("annotations/EPIC_train_action_labels.csv", ",P02,", ",P27,")
    with pytest.raises(EpicError, match=r"The detector in .* is stale: the training boxes changed"):
        extract_detections(ek55.config())
    with pytest.raises(
        EpicError, match="cannot be evaluated on P02_01: its detector was fine-tuned"
    ):
        train(ek55.config(), "noun")


@pytest.mark.slow
def test_interrupted_finetuning_resumes_to_identical_weights(ek55, tmp_path, monkeypatch):
    uninterrupted_project = ek55.copy(tmp_path / "uninterrupted")
    finetune_detector(uninterrupted_project.config())

    from epic_extract.finetune import training

    def save_checkpoint_and_interrupt(path, contents, save=training.save_checkpoint):
        save(path, contents)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "save_checkpoint", save_checkpoint_and_interrupt)
        patch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        for step in range(1, 5):
            assert ek55.invoke("epic-extract", "finetune").exit_code == 130
            assert torch.load(ek55.work / "detector/checkpoint.pth")["step"] == step
    finetune_detector(ek55.config())
    resumed_weights, expected_weights = (
        torch.load(project.work / "detector/weights.pth")["state_dict"]
        for project in (ek55, uninterrupted_project)
    )
    torch.testing.assert_close(resumed_weights, expected_weights, atol=0, rtol=0)


def test_initial_weights_omit_only_class_specific_layers(ek55):
    from epic_extract.detectors.mmdet_models import build_model

    settings = ek55.config(finetune={"weights": "coco.pth"}).finetune
    coco_weights = build_model(create_model_config(settings, 80)).state_dict()
    torch.save({"state_dict": coco_weights}, settings.weights)
    initial_weights = load_initial_weights(settings, build_model(create_model_config(settings, 2)))
    head = "roi_head.bbox_head"
    assert set(coco_weights) - set(initial_weights) == {
        f"{head}.fc_{layer}.{parameter}"
        for layer in ("cls", "reg")
        for parameter in ("weight", "bias")
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_update_approximates_fp32_update(ek55, tmp_path, device):
    def train_weights(precision, learning_rate):
        project = ek55.copy(tmp_path / f"{precision}-{learning_rate}")
        settings = {
            "precision": precision,
            "learning_rate": learning_rate,
            "epochs": 1,
            "batch_size": 4,
        }
        finetune_detector(project.config(finetune=settings, hardware={"device": device}))
        state = torch.load(project.work / "detector/weights.pth")["state_dict"]
        return state["neck.fpn_convs.0.conv.weight"].flatten()

    initial_weights = train_weights("fp32", 1e-20)
    fp32_update, bf16_update = (
        train_weights(precision, 0.01) - initial_weights for precision in ("fp32", "bf16")
    )
    assert 0.7 < torch.cosine_similarity(fp32_update, bf16_update, dim=0) < 1 - 1e-6


def test_each_variant_has_separate_directory_and_cache(ek55):
    (ek55.folder / "wide.py").write_text(TINY_DETECTOR.replace("channels=24", "channels=40"))
    ek55.append(
        "epic.toml",
        '[finetune.variants.wide]\ndetector = "wide.py"\n'
        '[train]\nbackbone = "resnet18"\nweights = "random"\nframes = 2\ncrop = 32\nepochs = 1\n'
        '[runs.first]\ntask = "noun"\ndetections = { features = "head" }\n'
        '[runs.second]\ntask = "noun"\n'
        'detections = { detector = "finetuned:wide", features = "head" }\n',
    )
    assert not (default_detector := finetune_detector(ek55.config())).variant
    assert "no fine-tuned detector yet" in ek55.invoke("epic-extract", "detections").stderr
    output = ek55.invoke("epic-extract", "finetune").stdout
    assert f"{default_detector.directory}: already fine-tuned" in output
    assert f"{ek55.work / 'detector-wide'}: fine-tuned" in output
    extract_detections(ek55.config(), ["train", "val"]).raise_if_failed()
    caches = ek55.work.glob("detections/*/P01_01.h5")
    assert sorted(read_h5(path)["features"].shape[-1] for path in caches) == [24, 40]
    record = read_run_record(train(ek55.config(), name="second").folder / "model.safetensors")
    assert record.object_width == 40
    assert "P01_01" in record.detector_origins
    video = next(ek55.folder.rglob("P26_01.MP4"))
    assert Predictor(ek55.config(), "none", {"second": 1}).predict(video, [0.5]).segments[0].nouns
    ek55.edit("wide.py", "channels=40", "channels=48")
    assert "detector-wide is stale" in ek55.invoke("epic-extract", "detections").stderr


def test_config_rejects_unknown_variant(ek55):
    with pytest.raises(EpicError, match=r"requires \[finetune\.variants\.other\]"):
        ek55.config(detections={"detector": "finetuned:other"})
