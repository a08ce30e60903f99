import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import at_least_fp32


def _per_batch(table: Tensor, x: Tensor) -> Tensor:
    return table.view(len(table), *[1] * (x.ndim - 2), -1)


def reference(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, shift: Tensor | None, eps: float, silu: bool
) -> Tensor:
    wide = at_least_fp32(x)
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    if weight is not None:
        normed = normed * weight
    if scale is not None and shift is not None:
        normed = normed * (1 + _per_batch(scale, x)) + _per_batch(shift, x)
    return (F.silu(normed) if silu else normed).to(x.dtype)


def native(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, shift: Tensor | None, eps: float, silu: bool
) -> Tensor:
    normed = F.rms_norm(x.contiguous(), x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)
    if scale is not None and shift is not None:
        torch.addcmul(_per_batch(shift, x), normed, 1 + _per_batch(scale, x), out=normed)
    return F.silu(normed, inplace=True) if silu else normed
