"""The shapes of a convolution, and the layout of its filter."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pack_filter(weight: Tensor) -> Tensor:
    """A Conv2d or Conv3d weight as [1, out, time, height, width, in], which cuDNN also reads without a copy."""
    weight = weight.detach()
    return (weight if weight.ndim == 5 else weight[:, :, None]).permute(0, 2, 3, 4, 1).contiguous()[None]


def fold_upsampling(weight: Tensor) -> Tensor:
    """A 3×3 Conv2d weight that follows a nearest ×2, as [4, out, 1, 2, 2, in]: a 2×2 filter for each output phase.

    Doubling makes neighbouring taps read the same pixel, so adding them first leaves 4/9 of the work.
    """
    taps = pack_filter(weight)[0].to(torch.promote_types(weight.dtype, torch.float32))

    def fold(filters: Tensor, axis: int, phase: int) -> Tensor:
        first, middle, last = filters.unbind(axis)
        return torch.stack((first + middle, last) if phase else (first, middle + last), axis)

    return torch.stack([fold(fold(taps, 2, row), 3, column).to(weight.dtype) for row in (0, 1) for column in (0, 1)])


def is_folded(filters: Tensor) -> bool:
    return len(filters) == 4


def output_size(
    x: Tensor, filters: Tensor, padding: Sequence[int], stride: Sequence[int], upsample: bool
) -> tuple[int, int, int]:
    _, frames, height, width, _ = x.shape
    _, _, taps_t, taps_h, taps_w, _ = filters.shape
    frames = (frames + padding[0] + padding[1] - taps_t) // stride[0] + 1
    if upsample:
        return frames, 2 * height, 2 * width
    return (
        frames,
        (height + padding[2] + padding[3] - taps_h) // stride[1] + 1,
        (width + padding[4] + padding[5] - taps_w) // stride[2] + 1,
    )
