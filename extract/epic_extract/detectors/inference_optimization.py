"""Inference optimisations that preserve the function that a frozen network computes."""

import copy
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger("epic.extract")


class Float32(nn.Module):
    """A wrapper that runs a layer in fp32 under autocast.

    In bf16, box coordinates have errors of several pixels, and scores tie.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Tensor) -> Any:
        with torch.autocast(inputs.device.type, enabled=False):
            return self.layer(inputs.float())


class Float32Conv(nn.Conv2d):
    """A convolution that runs in fp32 under autocast, and keeps the attributes of `nn.Conv2d`."""

    casts_output = False
    """Whether the output is cast to the autocast dtype."""

    def forward(self, input: Tensor) -> Tensor:
        device_type = input.device.type
        with torch.autocast(device_type, enabled=False):
            output = super().forward(input.float())
        should_cast = self.casts_output and torch.is_autocast_enabled(device_type)
        return output.to(torch.get_autocast_dtype(device_type)) if should_cast else output


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def use_onednn(model: nn.Module) -> None:
    """Run the linear layers of `model`, a frozen fp32 transformer on a CPU, with oneDNN.

    PyTorch defaults to MKL, which is slow on AMD CPUs. Prepacking the weights would gain a few
    percent more, but would store them in memory twice.
    """
    if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDnnLinear


def optimize_for_inference(
    model: nn.Module, device: torch.device, dtype: torch.dtype, keep_fp32: Sequence[nn.Module] = ()
) -> None:
    """Freeze `model`, move it to `device`, and make its convolutions channels-last.

    Convolution and linear weights are cast to `dtype` once, instead of on each autocast call. Those
    in `keep_fp32`, `Float32` and `Float32Conv` modules are not cast.
    """
    model.eval().requires_grad_(False).to(device)
    wrappers = [module for module in model.modules() if isinstance(module, Float32 | Float32Conv)]
    fp32_modules = {child for parent in (*keep_fp32, *wrappers) for child in parent.modules()}
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if isinstance(module, nn.Conv2d | nn.Linear) and module not in fp32_modules:
            module.to(dtype)


def prepare_backbone(network: nn.Module, run_probe: Callable[[nn.Module], Tensor]) -> nn.Module:
    """Return `network` with its batch norms folded and its stem in fp32.

    `run_probe` passes a small image through its argument.
    """
    network = fold_batch_norms(network, run_probe)
    _set_stem_to_fp32(network, run_probe)
    return network


def _set_stem_to_fp32(network: nn.Module, run_probe: Callable[[nn.Module], Tensor]) -> None:
    """Run in fp32 the first convolution of `network`, and the 1×1 ones that read its output.

    These layers are 2% of a ResNet-50's computation, and cause two thirds of its error in bf16.
    """
    conv_calls: list[tuple[Any, Tensor]] = []
    hooks = [
        module.register_forward_pre_hook(lambda conv, inputs: conv_calls.append((conv, inputs[0])))
        for module in network.modules()
        if type(module) is nn.Conv2d
    ]
    with torch.no_grad():
        run_probe(network)
    for hook in hooks:
        hook.remove()
    for index, (conv, conv_input) in enumerate(conv_calls):
        if index == 0 or (conv_input is conv_calls[1][1] and conv.kernel_size == (1, 1)):
            conv.__class__ = Float32Conv
            conv.casts_output = index > 0


def fold_batch_norms(network: nn.Module, run_probe: Callable[[nn.Module], Tensor]) -> nn.Module:
    """Return a copy of `network` with each batch norm fused into the preceding convolution.

    Pairs are identified by tracing `run_probe`, not by name. If another layer also reads a
    convolution's output, fusing changes the result, and `network` itself is returned.
    """
    folded_network = copy.deepcopy(network)
    folded_network.eval()  # Not chained, because eval() of mmdetection's backbones returns None.
    conv_outputs: dict[int, tuple[weakref.ref[Tensor], nn.Conv2d]] = {}
    conv_by_norm: dict[nn.Module, nn.Conv2d] = {}

    def trace_module(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            conv_outputs[id(output)] = weakref.ref(output), module
        elif (entry := conv_outputs.get(id(inputs[0]))) and entry[0]() is inputs[0]:
            conv_by_norm[module] = entry[1]

    traced_modules = [
        module
        for module in folded_network.modules()
        if type(module) is nn.Conv2d or _is_batch_norm(module)
    ]
    hooks = [module.register_forward_hook(trace_module) for module in traced_modules]
    with torch.no_grad():
        expected = run_probe(folded_network)
        for hook in hooks:
            hook.remove()
        for name, module in list(folded_network.named_modules()):
            if module in conv_by_norm:
                _fuse_batch_norm(conv_by_norm[module], module)
                folded_network.set_submodule(name, nn.Identity())
        max_error = (run_probe(folded_network) - expected).abs().max()
    if max_error <= 1e-3 * expected.abs().max():
        return folded_network
    log.info("The backbone's batch norms cannot be folded, so inference is slower.")
    return network


def _is_batch_norm(module: nn.Module) -> bool:
    # Each library defines a frozen class. Subclasses, such as timm's, add an activation.
    is_frozen = type(module).__name__.endswith("FrozenBatchNorm2d")
    return is_frozen or (type(module) is nn.BatchNorm2d and module.running_var is not None)


def _fuse_batch_norm(conv: nn.Conv2d, norm: Any) -> None:
    conv.weight, conv.bias = torch.nn.utils.fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        getattr(norm, "eps", 1e-5),
        norm.weight,
        norm.bias,
    )


def create_probe_image() -> Tensor:
    """Return a small seeded random image (1, 3, 64, 64) for tracing a network."""
    return torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
