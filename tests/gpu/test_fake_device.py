"""Tests of the CUDA code paths without a GPU, on fake tensors that have a device but no values.

A fake tensor raises an error in an operation with a CPU tensor, or if the host reads its value.
"""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from epic_common.models.clip_transform import ClipTransform
from epic_common.runtime.hardware import select_dtype
from epic_common.stores.runs import get_run_directory
from epic_common.video.sources import VideoSources
from epic_extract.detectors import rcnn_batch
from epic_extract.detectors.rcnn_batch import select_boxes
from epic_extract.job import extract_clips
from epic_manifests.dataset import load_dataset
from epic_train.data.loader import ModelBatch
from epic_train.data.samples import SampleReader
from epic_train.data.schedule import Schedule
from epic_train.engine.device_context import DeviceContext
from epic_train.engine.estimator import create_network
from epic_train.engine.loop import Trainer
from epic_train.plan import TrainingPlan

CUDA = torch.device("cuda", 0)


class BlockingCopyRecorder(TorchDispatchMode):
    """A dispatch mode that records the shape of each blocking copy between host and GPU."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options := options or {}))
        if operator is torch.ops.aten._to_copy.default and result.device != arguments[0].device:
            self.shapes += [] if options.get("non_blocking") else [tuple(result.shape)]
        return result


@pytest.fixture
def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True)


def test_fake_mode_detects_cpu_tensor_and_synchronisation(fake_mode):
    with fake_mode, BlockingCopyRecorder() as recorder:
        cuda_tensor = torch.rand(3, device=CUDA)
        with pytest.raises(Exception, match="same device"):
            cuda_tensor + torch.ones(3)
        with pytest.raises(Exception, match="local_scalar"):
            bool(cuda_tensor.any())
        cuda_tensor.cpu()
    assert recorder.shapes == [(3,)]


@pytest.mark.parametrize(
    ("backbone", "fusion", "reads_boxes"),
    [("resnet18", "gfa-a", False), ("resnet18", "gfa-b", True), ("i3d", "concat", False)],
)
def test_training_step_stays_on_gpu_without_synchronising(
    extracted_master, fake_mode, monkeypatch, backbone, fusion, reads_boxes
):
    config = extracted_master.config(train={"backbone": backbone, "fusion": fusion, "flip": True})
    run = config.get_default_run(["verb", "noun"])
    plan = TrainingPlan.from_config(
        config, load_dataset(config.data), VideoSources.from_config(config.data), run
    )
    model, record = create_network(plan)
    samples = next(Schedule(run, len(plan.training.segments), 4).iter_samples(0))
    batch = SampleReader(plan.training, reads_boxes)[samples]
    loss_devices = []
    # Autograd's engine needs a real driver.
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: loss_devices.append(loss.device))
    with fake_mode:
        context = DeviceContext(CUDA, torch.float32, 0, 4)
        loader = SimpleNamespace(reader=plan.training)
        trainer = Trainer(
            model, record, loader, context, get_run_directory(config.data.work, "run")
        )
        transform = ClipTransform(run.crop, record.mean, record.std, CUDA)
        with BlockingCopyRecorder() as recorder:
            clips, *other_fields = batch.to(CUDA)
            loss = trainer.run_step(
                0, itertools.repeat(ModelBatch(transform(clips), *other_fields))
            )
    assert (recorder.shapes, loss_devices, loss.device) == ([], [CUDA], CUDA)


def test_select_boxes_stays_on_gpu_without_synchronising(fake_mode, monkeypatch):
    monkeypatch.setattr(
        rcnn_batch,
        "_get_constant_tensor",
        functools.cache(rcnn_batch._get_constant_tensor.__wrapped__),
    )
    coder = SimpleNamespace(means=[0] * 4, stds=[0.1] * 4)
    with fake_mode:
        inputs = [torch.rand(2, 30, *shape, device=CUDA) for shape in ([4], [5], [5, 4])]
        select_boxes(
            coder, *inputs, (61, 83), 0.05, 0.5, 3
        )  # The first call uploads the constants.
        with BlockingCopyRecorder() as recorder:
            boxes = select_boxes(coder, *inputs, (61, 83), 0.05, 0.5, 3)
    assert (recorder.shapes, boxes.corners.device, boxes.corners.shape) == ([], CUDA, (2, 3, 4))


@pytest.mark.parametrize(("device", "expected_index"), [("auto", 2), ("cpu", 2), ("cuda:1", 1)])
def test_each_rank_decodes_on_its_assigned_gpu(project, monkeypatch, device, expected_index):
    gpu_indices = set()
    open_reader = VideoSources.open_reader
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        VideoSources,
        "open_reader",
        lambda sources, video_id, _, gpu_index: (
            gpu_indices.add(gpu_index) or open_reader(sources, video_id)
        ),
    )
    extract_clips(project.config(hardware={"device": device, "nvdec": True})).raise_if_failed()
    assert gpu_indices == {expected_index}


@pytest.mark.parametrize(
    ("setting", "is_frozen", "dtype"),
    [
        ("auto", True, torch.float16),
        ("auto", False, torch.bfloat16),
        ("bf16", True, torch.bfloat16),
    ],
)
def test_auto_precision_selects_fp16_only_for_frozen_network(
    monkeypatch, setting, is_frozen, dtype
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert select_dtype(setting, CUDA, is_frozen) == dtype
