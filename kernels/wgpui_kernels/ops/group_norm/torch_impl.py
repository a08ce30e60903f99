from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.border import empty_bordered, fill_border_, interior

PIECE_ELEMENTS = 2**25  # of an fp32 temporary, unless one frame is more


def reference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    per_frame: bool,
    silu: bool,
    border: Sequence[int],
    mode: str,
) -> Tensor:
    samples = (x.flatten(0, 1)[:, None] if per_frame else x).permute(0, 4, 1, 2, 3).contiguous()
    weight, bias = (None if vector is None else vector.to(x.dtype) for vector in (weight, bias))
    out = torch.group_norm(samples, groups, weight, bias, eps)
    if silu:
        out = F.silu(out)
    if any(border):
        out = F.pad(out, (*border[2:], *border[:2], 0, 0), mode)
    out = out.permute(0, 2, 3, 4, 1)
    return out.reshape(*x.shape[:2], *out.shape[2:])


def _group_means(sums: list[Tensor], groups: int, pixels: int, per_frame: bool) -> Tensor:
    """From each frame's sums by channel, to each channel's mean over its group: [batch, frames, 1, 1, channels]."""
    by_frame = torch.cat(sums, 1).unflatten(-1, (groups, -1))
    means = by_frame.mean(-1 if per_frame else (1, -1), keepdim=True) / pixels
    return means.expand(by_frame.shape).flatten(-2)


def native(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    per_frame: bool,
    silu: bool,
    border: Sequence[int],
    mode: str,
) -> Tensor:
    """PyTorch's own GroupNorm would copy x to channels-first, and give each group only one block of threads."""
    wide, pixels = torch.promote_types(x.dtype, torch.float32), x.shape[2] * x.shape[3]
    step = max(1, PIECE_ELEMENTS // x[:, 0].numel())
    pieces = [slice(start, start + step) for start in range(0, x.shape[1], step)]
    sums = [x[:, piece].sum((2, 3), keepdim=True, dtype=wide) for piece in pieces]
    mean = _group_means(sums, groups, pixels, per_frame)
    squares = [(x[:, piece] - mean[:, piece]).square_().sum((2, 3), keepdim=True) for piece in pieces]
    factor = _group_means(squares, groups, pixels, per_frame).add(eps).rsqrt_()
    if weight is not None:
        factor *= weight
    shift = -mean * factor if bias is None else bias - mean * factor
    out = empty_bordered(x, border)
    for piece in pieces:
        normed = torch.addcmul(shift[:, piece], x[:, piece], factor[:, piece])
        interior(out, border)[:, piece] = F.silu(normed, inplace=True) if silu else normed
        del normed
    return fill_border_(out, border, mode)
