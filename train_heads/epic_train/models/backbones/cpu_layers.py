"""3D convolution with correct, fast gradients on a CPU. The results equal those of `nn.Conv3d`.

In fp32, oneDNN's 3D weight gradient is up to ten times slower than its 2D one, and a channels-last
clip can be viewed as a batch of 2D images without a copy.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional, grad


def apply_conv(conv: nn.Conv3d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `maps` with `weight` and `bias`, using the settings of the zero-padded `conv`."""
    padding = cast(tuple[int, ...], conv.padding)
    if maps.device.type == "cpu" and maps.ndim == 5:
        if (
            _can_convolve_frames(conv)
            and maps.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        ):
            output: Tensor = _FrameConvolution.apply(maps, weight, bias, conv.stride[1:])
            return output
        extents = (
            dilation * (size - 1) + 1
            for dilation, size in zip(conv.dilation, conv.kernel_size, strict=True)
        )
        if any(size < extent for size, extent in zip(maps.shape[2:], extents, strict=True)):
            # If oneDNN 3.12 pads maps smaller than the kernel, its bf16 weight gradient is wrong.
            maps = functional.pad(
                maps, [pad_width for pad_width in reversed(padding) for _ in range(2)]
            )
            padding = (0, 0, 0)
    return functional.conv3d(maps, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


class CpuConv(nn.Conv3d):
    """An `nn.Conv3d` that computes its output with `apply_conv`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_conv(self, input, self.weight, self.bias)


def use_cpu_layers(model: nn.Module) -> None:
    """Change each zero-padded `nn.Conv3d` in `model` to a `CpuConv`, with the same weights."""
    for module in model.modules():
        is_zero_padded_conv = type(module) is nn.Conv3d and module.padding_mode == "zeros"
        if is_zero_padded_conv and not isinstance(module.padding, str):
            module.__class__ = CpuConv


def _can_convolve_frames(conv: nn.Conv3d) -> bool:
    """Return whether `_FrameConvolution` applies to `conv`."""
    has_same_padding = (
        tuple(2 * int(pad_width) + 1 for pad_width in conv.padding) == conv.kernel_size
    )
    is_ungrouped_and_undilated = conv.groups == 1 and conv.dilation == (1, 1, 1)
    return (
        has_same_padding
        and is_ungrouped_and_undilated
        and conv.stride[0] == 1
        and conv.in_channels > 3
    )


class _FrameConvolution(torch.autograd.Function):
    """A 3D convolution whose weight gradient is computed with 2D operations on frames.

    The padding is half the kernel size, and the temporal stride is 1.
    """

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.stride = stride
        padding = _get_padding(weight)
        if weight.shape[2] > 1:
            return functional.conv3d(maps, weight, bias, (1, *stride), padding)
        images = functional.conv2d(_to_images(maps), weight[:, :, 0], bias, stride, padding[1:])
        # Detach the view from its base, so that the next layer may modify it in place.
        return _to_clips(images, maps).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight) = ctx.saved_tensors
        stride = ctx.stride
        gradient = _to_channels_last(gradient).contiguous().movedim(4, 1)
        return (
            _compute_input_gradient(maps, weight, gradient, stride)
            if ctx.needs_input_grad[0]
            else None,
            _compute_weight_gradient(maps, weight, gradient, stride)
            if ctx.needs_input_grad[1]
            else None,
            _to_channels_last(gradient).flatten(0, 3).sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


def _compute_input_gradient(maps: Tensor, weight: Tensor, gradient: Tensor, stride: Any) -> Any:
    padding = _get_padding(weight)
    if weight.shape[2] > 1:
        return grad.conv3d_input(maps.shape, weight, gradient, (1, *stride), padding)
    input_shape = _to_images(maps).shape
    kernel = weight[:, :, 0]
    return _to_clips(
        grad.conv2d_input(input_shape, kernel, _to_images(gradient), stride, padding[1:]), maps
    )


def _compute_weight_gradient(maps: Tensor, weight: Tensor, gradient: Tensor, stride: Any) -> Tensor:
    """Return the gradient of `weight`, as one 2D gradient per temporal kernel offset."""
    kernel_frames = weight.shape[2]
    frame_count = maps.shape[2]
    weight_gradient = torch.zeros_like(weight)
    for tap in range(kernel_frames):
        shift = tap - kernel_frames // 2
        if abs(shift) >= frame_count:
            continue
        inputs = _to_images(maps[:, :, max(shift, 0) : frame_count + min(shift, 0)])
        outputs = _to_images(gradient[:, :, max(-shift, 0) : frame_count + min(-shift, 0)])
        if weight.shape[3:] == stride == (1, 1):
            rows = [_to_channels_last(images).flatten(0, 2) for images in (outputs, inputs)]
            weight_gradient[:, :, tap, 0, 0] = rows[0].T @ rows[1]
        else:
            kernel_shape = weight[:, :, tap].shape
            padding = _get_padding(weight)[1:]
            weight_gradient[:, :, tap] = grad.conv2d_weight(
                inputs, kernel_shape, outputs, stride, padding
            )
    return weight_gradient


def _get_padding(weight: Tensor) -> list[int]:
    return [size // 2 for size in weight.shape[2:]]


def _to_channels_last(maps: Tensor) -> Tensor:
    """Return a view of `maps` with the channel axis moved to the end."""
    return maps.movedim(1, -1)


def _to_images(maps: Tensor) -> Tensor:
    """Reshape `maps` (B, C, T, H, W) to (B × T, C, H, W), in channels-last memory format."""
    return _to_channels_last(maps).flatten(0, 1).movedim(3, 1)


def _to_clips(images: Tensor, reference: Tensor) -> Tensor:
    """Reshape `images` (B × T, C, H, W) to (B, C, T, H, W), where B is `len(reference)`."""
    return torch.unflatten(_to_channels_last(images), 0, (len(reference), -1)).movedim(4, 1)
