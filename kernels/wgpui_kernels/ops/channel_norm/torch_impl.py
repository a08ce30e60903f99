from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.border import with_border
from wgpui_kernels.ops.layout import at_least_fp32


def _per_batch(table: Tensor, x: Tensor) -> Tensor:
    return table.view(len(table), *[1] * (x.ndim - 2), -1)


def reference(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    silu: bool,
    border: Sequence[int],
    mode: str,
) -> Tensor:
    wide = at_least_fp32(x)
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    if weight is not None:
        normed = normed * weight
    if scale is not None and shift is not None:
        normed = normed * (1 + _per_batch(scale, x)) + _per_batch(shift, x)
    out = (F.silu(normed) if silu else normed).to(x.dtype)
    if any(border):
        out = F.pad(out.movedim(4, 1), (*border[2:], *border[:2], 0, 0), mode).movedim(1, 4)
    return out


def native(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    silu: bool,
    border: Sequence[int],
    mode: str,
) -> Tensor:
    normed = F.rms_norm(x.contiguous(), x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)
    if scale is not None and shift is not None:
        torch.addcmul(_per_batch(shift, x), normed, 1 + _per_batch(scale, x), out=normed)
    return with_border(F.silu(normed, inplace=True) if silu else normed, border, mode)
