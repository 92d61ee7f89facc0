"""Tests of the fusions, backbones and CPU layers against reference implementations."""

import copy
import functools

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.published import HARA_FILES
from epic_train.models.backbones import build_backbone
from epic_train.models.backbones.conv_norm import apply_conv_norm
from epic_train.models.backbones.cpu_layers import use_cpu_layers
from epic_train.models.backbones.pretrained import load_pretrained
from epic_train.models.features import ClipFeatures, Objects
from epic_train.models.fusions import build_fusion
from epic_train.models.model import ActionModel

FUSIONS = [("none", None), ("concat", None), ("gfa-a", None), ("gfa-a", 7.0), ("gfa-b", None)]


@pytest.mark.parametrize(("fusion", "divisor"), FUSIONS)
def test_fusion_matches_numpy_reference(fusion, divisor):
    torch.manual_seed(0)
    maps = torch.randn(5, 6, 2, 3, 3)
    boxes = 9 * torch.randn(5, 7, 4)
    mask = torch.rand(5, 7) < 0.7
    settings = {"gfa_scale": "constant", "gfa_divisor": divisor} if divisor else {}
    aggregator = build_fusion(NetworkConfig(task="verb", fusion=fusion, **settings), 6, 4, None)
    actual = (
        aggregator(ClipFeatures.from_output(maps), Objects(boxes, None, None, None, mask))
        .detach()
        .numpy()
    )
    clip_batch = maps.numpy().mean(axis=(2, 3, 4))
    object_batch = np.stack(
        [
            features[is_valid].max(axis=0)
            for features, is_valid in zip(boxes.numpy(), mask.numpy(), strict=True)
        ]
    )

    def compute_gate(features):
        weight, bias = (parameter.detach().numpy() for parameter in aggregator.parameters())
        return 1 / (1 + np.exp(-(features @ weight.T + bias)))

    def compute_norm(features):
        return np.sqrt((features**2).sum(axis=1, keepdims=True))

    features = np.hstack(
        [
            clip_batch,
            object_batch / divisor
            if divisor
            else object_batch / compute_norm(object_batch) * compute_norm(clip_batch),
        ]
    )
    expected = {
        "none": lambda: clip_batch,
        "concat": lambda: np.hstack([clip_batch, object_batch]),
        "gfa-a": lambda: compute_gate(features) * features,
        "gfa-b": lambda: compute_gate(object_batch) * clip_batch,
    }[fusion]()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    assert actual.shape[1] == aggregator.width


@pytest.mark.parametrize(("fusion", "divisor"), FUSIONS)
def test_gradients_reach_first_layer_with_empty_object_window(fusion, divisor):
    torch.manual_seed(0)
    scale = "constant" if divisor else "norm"
    settings = {"backbone": "resnet18", "fusion": fusion, "gfa_scale": scale}
    model = ActionModel(NetworkConfig(task="verb", **settings), {"verb": 3}, 8)
    objects = Objects.from_pooled(torch.stack([torch.rand(8), torch.zeros(8)]))
    logits = model(torch.randn(2, 3, 2, 32, 32), objects)["verb"]
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 2])).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.backbone.conv1.weight.grad.abs().max() > 0


IMAGE_MODELS = {
    "resnet18": torchvision.models.resnet18,
    "resnet50": torchvision.models.resnet50,
    "resnet50-hara": torchvision.models.resnet50,
    "resnext101": functools.partial(timm.create_model, "resnext101_32x4d", zero_init_last=False),
}


@pytest.mark.parametrize(
    "backbone_name",
    [
        "resnet18",
        *(
            pytest.param(backbone_name, marks=pytest.mark.slow)
            for backbone_name in ("resnet50", "resnet50-hara", "resnext101")
        ),
    ],
)
def test_inflated_resnet_matches_image_model_on_static_clip(tmp_path, backbone_name):
    torch.manual_seed(0)
    image_model = IMAGE_MODELS[backbone_name]()
    for _ in range(30):
        image_model(torch.randn(2, 3, 32, 32) + 1)  # Updates the running statistics.
    torch.save(image_model.state_dict(), tmp_path / "image.pth")
    config = NetworkConfig(task="verb", backbone=backbone_name, weights=str(tmp_path / "image.pth"))
    backbone = build_backbone(config).eval()
    assert load_pretrained(backbone, config).mean == (0.485, 0.456, 0.406)
    maps = {}
    for key, model in {"2d": image_model.eval(), "3d": backbone}.items():
        model.layer4.register_forward_hook(
            lambda _, __, output, key=key: maps.update({key: output})
        )
    image = torch.randn(1, 3, 32, 32) + 1
    # Hara's layouts have a temporal stride of 16, and the compared frame must not be first or last.
    frame_count = 33 if backbone_name in HARA_FILES else 6
    with torch.no_grad():
        image_model(image)
        backbone(image[:, :, None].expand(-1, -1, frame_count, -1, -1))
    torch.testing.assert_close(maps["3d"][:, :, 1], maps["2d"], rtol=1e-3, atol=1e-3)


@pytest.mark.network
def test_inflated_resnet_distinguishes_reversed_clip():
    config = NetworkConfig(task="verb", backbone="resnet18", weights="timm/resnet18.a1_in1k")
    backbone = build_backbone(config).eval()
    load_pretrained(backbone, config)
    image = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    clip = torch.stack([image.roll(shift, dims=3) for shift in range(4)], dim=2)
    with torch.no_grad():
        assert (backbone(clip) - backbone(clip.flip(2))).mean(dim=(2, 3, 4)).abs().max() > 0.1


@pytest.mark.parametrize("freeze_batch_norm", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 15, 13), (1, 19, 9, 8), (2, 1, 6, 6), (2, 4, 3, 4)])
@pytest.mark.parametrize(
    ("kernel", "stride"),
    [
        ((1, 1, 1), 1),
        ((1, 1, 1), 2),
        ((3, 1, 1), 1),
        ((1, 3, 3), 1),
        ((3, 3, 3), 1),
        ((3, 3, 3), 2),
    ],
)
def test_conv_norm_on_cpu_matches_torch_values_and_gradients(
    kernel, stride, shape, freeze_batch_norm
):
    torch.manual_seed(0)
    padding = [size // 2 for size in kernel]
    conv = torch.nn.Conv3d(96, 100, kernel, (1, stride, stride), padding, bias=False)
    model = torch.nn.Sequential(conv, torch.nn.BatchNorm3d(100)).train(not freeze_batch_norm)
    randomise_batch_norms(model)
    reference = copy.deepcopy(model).double()
    use_cpu_layers(model.to(memory_format=torch.channels_last_3d))
    maps = torch.randn(*shape, 96).movedim(4, 1).requires_grad_()
    results = apply_conv_norm(*model, maps), reference(maps.double())
    weights = torch.randn(results[0].shape)
    actual, expected = (
        (result, *torch.autograd.grad((result * weights).sum(), [maps, *layers.parameters()]))
        for result, layers in zip(results, (model, reference), strict=True)
    )
    for value, expected_value in zip(actual, expected, strict=True):
        assert (value - expected_value).abs().max() < 1e-4 * expected_value.abs().max()


@given(st.data())
def test_arbitrary_cpu_conv_matches_torch_values_and_gradients(data):
    def draw_triple(values):
        return data.draw(st.tuples(*[st.sampled_from(values)] * 3))

    torch.manual_seed(0)
    kernel = draw_triple([1, 2, 3, 3])
    mode = data.draw(st.sampled_from(["zeros"] * 3 + ["replicate"]))
    settings = {
        "stride": draw_triple([1, 1, 2]),
        "padding": data.draw(st.sampled_from([tuple(size // 2 for size in kernel)] * 3 + [1])),
        "dilation": data.draw(st.sampled_from([1, 1, 1, (1, 2, 1)])),
        "groups": data.draw(st.sampled_from([1, 1, 2])),
    }
    conv = torch.nn.Conv3d(8, 6, kernel, **settings, padding_mode=mode)
    reference = copy.deepcopy(conv).double()
    maps = torch.randn(2, 8, *draw_triple([3, 5, 6])).requires_grad_()
    use_cpu_layers(conv)
    actual, expected = (
        (result, *torch.autograd.grad(result.square().sum(), [maps, *layer.parameters()]))
        for layer, result in ((conv, conv(maps)), (reference, reference(maps.double())))
    )
    for value, expected_value in zip(actual, expected, strict=True):
        torch.testing.assert_close(value.double(), expected_value.double(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("spatial_size", [1, 2, 3, 12])
@pytest.mark.parametrize("frame_count", [1, 2, 3, 4, 6])
@pytest.mark.parametrize(("channels", "kernel"), [(3, (5, 7, 7)), (32, (3, 3, 3)), (32, (3, 1, 1))])
def test_bf16_gradients_are_correct_for_short_clips(channels, kernel, frame_count, spatial_size):
    torch.manual_seed(0)
    conv = torch.nn.Conv3d(channels, 32, kernel, (1, 2, 2), [size // 2 for size in kernel])
    reference = copy.deepcopy(conv).double()
    use_cpu_layers(conv.to(memory_format=torch.channels_last_3d))
    maps = torch.randn(2, frame_count, spatial_size, spatial_size, channels).movedim(4, 1)
    with torch.autocast("cpu", torch.bfloat16):
        conv(maps).float().square().sum().backward()
    reference(maps.double()).square().sum().backward()
    assert (conv.weight.grad - reference.weight.grad).norm() < 0.02 * reference.weight.grad.norm()


def randomise_batch_norms(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm3d):
            module.weight.data.uniform_(0.4, 0.8)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.3)


@pytest.mark.parametrize(
    ("backbone_name", "reference_name"), [("resnet50", "i3d_r50"), ("resnet50-slow", "slow_r50")]
)
@pytest.mark.slow
def test_resnet50_layouts_match_pytorchvideo(tmp_path, monkeypatch, backbone_name, reference_name):
    # Its dependency fvcore calls torch.jit.script on import, which PyTorch has dropped.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from pytorchvideo.models import hub

    torch.manual_seed(0)
    reference = getattr(hub, reference_name)().eval()
    randomise_batch_norms(reference)
    torch.save({"model_state": reference.state_dict()}, tmp_path / "k400.pyth")
    config = NetworkConfig(task="verb", backbone=backbone_name, weights=str(tmp_path / "k400.pyth"))
    backbone = build_backbone(config).eval()
    assert load_pretrained(backbone, config) == ((0.45,) * 3, (0.225,) * 3, True)
    clip = torch.randn(1, 3, 8, 64, 64)
    with torch.no_grad():
        expected = torch.nn.Sequential(*reference.blocks[:-1])(clip).mean(dim=(2, 3, 4))
        assert expected.std() > 0.05
        torch.testing.assert_close(backbone(clip).mean(dim=(2, 3, 4)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("modality", "channels"), [("rgb", 3), ("flow", 2)])
def test_i3d_has_published_layout_and_loads_strictly(tmp_path, modality, channels):
    config = NetworkConfig(
        task="verb", backbone="i3d", modality=modality, weights=str(tmp_path / "i3d.pt")
    )
    backbone = build_backbone(config)
    state = backbone.state_dict()
    assert sum(key.endswith(".conv3d.weight") for key in state) == 57
    assert state["Conv3d_1a_7x7.conv3d.weight"].shape == (64, channels, 7, 7, 7)
    assert {
        module.eps for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm3d)
    } == {1e-3}
    published_state = {key: value for key, value in state.items() if "num_batches" not in key}
    published_state["logits.conv3d.bias"] = torch.zeros(400)
    torch.save(published_state, config.weights, _use_new_zipfile_serialization=False)
    loaded_backbone = build_backbone(config)
    assert (
        load_pretrained(loaded_backbone, config).std
        == {"rgb": (0.5,) * 3, "flow": (20, 20)}[modality]
    )
    torch.testing.assert_close(loaded_backbone.state_dict(), state)
    del published_state["Mixed_5c.b3b.bn.bias"]
    torch.save(published_state, config.weights)
    with pytest.raises(EpicError, match=r"missing: Mixed_5c\.b3b\.bn\.bias"):
        load_pretrained(loaded_backbone, config)


@pytest.mark.parametrize("input_size", [1, 4, 5, 6, 7])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 2), (2, 2), (3, 1)])
def test_i3d_pooling_puts_extra_padding_last(input_size, kernel_size, stride):
    from epic_train.models.backbones.inception import SameMaxPool

    values = torch.rand(input_size, generator=torch.Generator().manual_seed(input_size))
    output_size = -(-input_size // stride)
    leading_padding = max((output_size - 1) * stride + kernel_size - input_size, 0) // 2
    starts = [index * stride - leading_padding for index in range(output_size)]
    expected = [values[max(start, 0) : start + kernel_size].max() for start in starts]
    pooled_values = SameMaxPool((kernel_size, 1, 1), (stride, 1, 1))(values.view(1, 1, -1, 1, 1))
    assert pooled_values.flatten().tolist() == expected
