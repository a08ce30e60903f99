"""The convolution in PyTorch. See `conv` for the arguments."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.conv.geometry import is_folded, output_size
from wgpui_kernels.ops.layout import tf32_switches

CHANNELS_FIRST, CHANNELS_LAST = (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.device.type != "cpu" and tf32_switches()[1]


def _doubled(x: Tensor, height: int, width: int) -> Tensor:
    batch, frames, rows, columns, channels = x.shape
    repeated = x[:, :, :, None, :, None].expand(-1, -1, -1, height // rows, -1, width // columns, -1)
    return repeated.reshape(batch, frames, height, width, channels)


def _with_time_padding(x: Tensor, history: Sequence[Tensor], before: int, after: int) -> Tensor:
    if before == after == 0:
        return x
    zeros = [x.new_zeros(len(x), count, *x.shape[2:]) for count in (before - len(history), after)]
    return torch.cat([part for part in (zeros[0], *history, x, zeros[1]) if part.shape[1]], 1)


def _convolve(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Sequence[int], stride: Sequence[int], mode: str
) -> Tensor:
    """`padding` is (top, bottom, left, right). The permutes are views that PyTorch knows as channels-last."""
    top, bottom, left, right = padding
    if x.is_cpu and filters.shape[1] > 1:  # PyTorch's 3-D convolution is several times slower there than its 2-D one
        x = x.unfold(1, filters.shape[1], stride[0]).transpose(4, 5).flatten(4)
        filters, stride = filters.movedim(1, 3).flatten(3)[:, None], (1, *stride[1:])
    x, weight = x.permute(CHANNELS_FIRST), filters.permute(CHANNELS_FIRST)
    if mode != "zeros" or top != bottom or left != right:
        x = F.pad(x, (left, right, top, bottom, 0, 0), "constant" if mode == "zeros" else mode)
        top = left = 0
    if weight.shape[2] == 1 and stride[0] == 1:
        out = F.conv2d(x.transpose(1, 2).flatten(0, 1), weight[:, :, 0], bias, tuple(stride[1:]), (top, left))
        return out.permute(0, 2, 3, 1).unflatten(0, (len(x), -1))
    return F.conv3d(x, weight, bias, tuple(stride), (0, top, left)).permute(CHANNELS_LAST)


def _convolve_phases(x: Tensor, filters: Tensor, bias: Tensor | None, stride: Sequence[int], mode: str) -> Tensor:
    _, _, height, width, _ = x.shape
    phases = _convolve(x, filters.flatten(0, 1), None if bias is None else bias.repeat(4), (1, 1, 1, 1), stride, mode)
    out = x.new_empty(*phases.shape[:2], 2 * height, 2 * width, filters.shape[1])
    for phase, values in enumerate(phases.chunk(4, -1)):
        row, column = divmod(phase, 2)
        out[:, :, row::2, column::2] = values[:, :, row : row + height, column : column + width]
    return out


def native(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    history: Sequence[Tensor],
    residual: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    mode: str,
    upsample: bool,
    relu: bool,
) -> Tensor:
    _, height, width = output_size(x, filters, padding, stride, upsample)
    x = _with_time_padding(x, history, padding[0], padding[1])
    if is_folded(filters):  # reflecting a doubled picture by one pixel repeats its edge
        out = _convolve_phases(x, filters, bias, stride, "replicate" if mode == "reflect" else mode)
    else:
        x = _doubled(x, height, width) if upsample else x
        out = _convolve(x, filters[0], bias, padding[2:], stride, mode).contiguous()
    if residual is not None:
        rows, columns = residual.shape[2:4]
        out.unflatten(3, (columns, -1)).unflatten(2, (rows, -1)).add_(residual[:, :, :, None, :, None])
    return out.relu_() if relu else out


def reference(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    history: Sequence[Tensor],
    residual: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    mode: str,
    upsample: bool,
    relu: bool,
) -> Tensor:
    """Channels first, with every step written out."""
    _, height, width = output_size(x, filters, padding, stride, upsample)
    x = torch.cat([*history, x], 1).permute(CHANNELS_FIRST).contiguous()
    x = F.pad(x, (0, 0, 0, 0, padding[0] - len(history), padding[1]))
    if upsample:
        x = x.repeat_interleave(2, 3).repeat_interleave(2, 4)
    x = F.pad(x, (*padding[4:], *padding[2:4], 0, 0), "constant" if mode == "zeros" else mode)
    weights = [phase.permute(CHANNELS_FIRST).contiguous() for phase in filters]
    if is_folded(filters):  # a phase's two taps are the outer ones of the 3×3 window
        out = x.new_empty(len(x), filters.shape[1], (x.shape[2] - filters.shape[2]) // stride[0] + 1, height, width)
        for phase, weight in enumerate(weights):
            row, column = divmod(phase, 2)
            out[..., row::2, column::2] = F.conv3d(x[..., row:, column:], weight, bias, (stride[0], 2, 2), 0, (1, 2, 2))
    else:
        out = F.conv3d(x, weights[0], bias, tuple(stride))
    out = out.permute(CHANNELS_LAST)
    if residual is not None:
        out = out + _doubled(residual, height, width)
    return out.relu() if relu else out
