"""Tests that `epic check` compares each frozen network with fp32 on the CPU."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from epic_common.runtime import hardware
from epic_extract import device_comparison
from epic_extract.encoders.embedder import Embedder
from epic_workflow.check.job import check
from helpers.detectors import create_reference_model
from helpers.encoders import save_encoder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def run_check(project, device, section, precision, **settings):
    overrides = {section: {"precision": precision, **settings}, "hardware": {"device": device}}
    return check(project.config(**overrides))


@pytest.fixture
def encoder_project(project):
    save_encoder(project.folder / "encoder")
    project.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"\nfusion = "none"')
    return project


@pytest.mark.parametrize("device", DEVICES)
def test_check_reports_detector_overflow_in_fp16_but_not_fp32(project, device):
    path = project.folder / "w.pth"
    state = create_reference_model(str(project.folder / "tiny.py"), 64, path).state_dict()
    findings = run_check(project, device, "detections", "fp16", weights=str(path))
    assert not findings.problems
    assert re.search(r"tiny\.py on \S+ in fp16 differs from fp32 on the CPU by 0\.", str(findings))
    # The two factors cancel, and the activation between them exceeds float16's range.
    for name in ("weight", "bias"):
        state[f"backbone.layer2.0.bn1.{name}"] *= 2**20
    state["backbone.layer2.0.conv2.weight"] /= 2**20
    torch.save({"state_dict": state}, path)
    (error,) = run_check(project, device, "detections", "fp16", weights=str(path)).problems
    assert re.search(r'in fp16 overflows.* Set detections\.precision = "fp32"', error)
    assert not run_check(project, device, "detections", "fp32", weights=str(path)).problems


@pytest.mark.parametrize("device", DEVICES)
def test_check_reports_encoder_overflow_in_fp16_but_not_fp32(encoder_project, device):
    assert not run_check(encoder_project, device, "train", "fp16").problems
    tensors = load_file(path := encoder_project.folder / "encoder/model.safetensors")
    tensors["encoder.layer.0.mlp.fc1.weight"] *= 1e5
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    (error,) = run_check(encoder_project, device, "train", "fp16").problems
    assert re.search(r'in fp16 overflows.* Set train\.precision = "fp32"', error)
    assert not run_check(encoder_project, device, "train", "fp32").problems


def test_check_reports_device_mismatch_in_fp32(encoder_project, monkeypatch):
    compute_features = Embedder.compute_features
    call_count = 0

    def compute_scaled_features(embedder, clips):
        nonlocal call_count
        call_count += 1
        return compute_features(embedder, clips) * (1 if call_count == 1 else 1.5)

    monkeypatch.setattr(Embedder, "compute_features", compute_scaled_features)
    (error,) = run_check(encoder_project, "cpu", "train", "bf16").problems
    assert re.search(r'by (49|50)\.\d\d%\. The output also differs in fp32.*device = "cpu"', error)


def test_relative_error_ignores_box_order_but_not_position():
    features = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
    boxes = (torch.arange(6.0)[:, None] + torch.tensor([0, 0, 1, 1])).expand(2, -1, -1)
    reference = device_comparison._Output("fp32", True, features, boxes)
    reordered_output = reference._replace(features=features.flip(1), boxes=boxes.flip(1))
    shifted_output = reference._replace(boxes=boxes + 0.3)
    assert device_comparison._compute_relative_error(reordered_output, reference) < 1e-6
    assert device_comparison._compute_relative_error(shifted_output, reference) == torch.inf


@pytest.mark.parametrize("device", DEVICES)
def test_check_compares_stack_encoders_and_text_model_on_gpu(stacked, monkeypatch, device):
    if device == "cpu":  # Mock a GPU, and run the comparisons on the CPU.
        compare = device_comparison._compare_outputs
        cpu = torch.device("cpu")
        monkeypatch.setattr(hardware, "resolve_device", torch.device)
        monkeypatch.setattr(torch.cuda, "get_arch_list", list)
        monkeypatch.setattr(
            device_comparison,
            "_compare_outputs",
            lambda name, section, precision, _, compute: compare(
                name, section, precision, cpu, compute
            ),
        )
    findings = check(stacked.config(hardware={"device": "cuda:0"}))
    assert not findings.problems
    compared_models = re.findall(
        r"(text model of )?\S+/(\w+) on .* differs from fp32", str(findings)
    )
    assert sorted(compared_models) == [("", "images"), ("", "video"), ("text model of ", "images")]
