"""The shapes of a convolution, and the layout of its filter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wgpui_kernels.ops.layout import dense


def pack_filter(weight: Tensor) -> Tensor:
    """A Conv2d or Conv3d weight as [1, out, time, height, width, in], which cuDNN also reads without a copy."""
    weight = weight.detach()
    return (weight if weight.ndim == 5 else weight[:, :, None]).permute(0, 2, 3, 4, 1).contiguous()[None]


def fold_upsampling(weight: Tensor, in_time: bool = False) -> Tensor:
    """A 3×3 weight that follows a nearest ×2, as [4, out, time, 2, 2, in]: a 2×2 filter for each output phase.

    Doubling makes neighbouring taps read the same pixel, so adding them first leaves 4/9 of the work. `in_time` is for
    a causal 3×3×3 filter whose input has every frame but the first doubled too: [8, out, 2, 2, 2, in], and 8/27.
    """
    phases = [pack_filter(weight)[0].to(torch.promote_types(weight.dtype, torch.float32))]
    for axis in (1, 2, 3) if in_time else (2, 3):
        phases = [folded for filters in phases for folded in _fold(filters, axis)]
    return torch.stack(phases).to(weight.dtype)


def _fold(filters: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    first, middle, last = filters.unbind(axis)
    return torch.stack((first, middle + last), axis), torch.stack((first + middle, last), axis)


def is_folded(filters: Tensor) -> bool:
    return len(filters) > 1


def doubles_time(filters: Tensor) -> bool:
    return len(filters) == 8


def output_size(
    x: Tensor, filters: Tensor, padding: Sequence[int], stride: Sequence[int], upsample: bool
) -> tuple[int, int, int]:
    frames, height, width = (size + sum(padding[2 * axis : 2 * axis + 2]) for axis, size in enumerate(x.shape[1:4]))
    _, _, taps_t, taps_h, taps_w, _ = filters.shape
    frames = (frames - taps_t) // stride[0] + 1
    if upsample:
        return 2 * frames - 1 if doubles_time(filters) else frames, 2 * (height - 2), 2 * (width - 2)
    return frames, (height - taps_h) // stride[1] + 1, (width - taps_w) // stride[2] + 1


class Call(NamedTuple):
    """The op's arguments: see `conv`."""

    x: Tensor
    filters: Tensor
    bias: Tensor | None
    history: Sequence[Tensor]
    residual: Tensor | None
    padding: Sequence[int]
    stride: Sequence[int]
    mode: str
    upsample: bool
    relu: bool
    repeat_ends: bool
    earlier_residual: Tensor | None

    @property
    def output_shape(self) -> tuple[int, ...]:
        size = output_size(self.x, self.filters, self.padding, self.stride, self.upsample)
        return len(self.x), *size, self.filters.shape[1]

    @property
    def lag(self) -> int:
        """The output frames that `earlier_residual` covers."""
        return 0 if self.earlier_residual is None else self.earlier_residual.shape[1]

    def residuals(self, out: Tensor, clip: int) -> tuple[Tensor, Tensor | None]:
        """One clip's residual and earlier residual, for a kernel. `out` stands in for what is absent."""
        residual, earlier = (
            out[clip] if added is None else dense(added[clip]) for added in (self.residual, self.earlier_residual)
        )
        return residual, earlier if self.repeat_ends else None
