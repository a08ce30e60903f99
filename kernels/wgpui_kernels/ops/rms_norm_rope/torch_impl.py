import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import at_least_fp32


def _normalise(x: Tensor, weight: Tensor | None, eps: float, across_heads: bool) -> Tensor:
    rows = x.flatten(2) if across_heads else x
    return F.rms_norm(rows, rows.shape[-1:], None if weight is None else weight.to(x.dtype), eps).view(x.shape)


def _pairs(x: Tensor, count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    return x[..., :count], x[..., count : 2 * count]


def reference(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    across_heads: bool,
    interleaved: bool,
) -> None:
    normed = _normalise(x, weight, eps, across_heads)
    x.copy_(normed)
    if cos is not None and sin is not None:
        first, second = _pairs(normed, cos.shape[-1], interleaved)
        new_first, new_second = _pairs(x, cos.shape[-1], interleaved)
        new_first.copy_(first * cos - second * sin)
        new_second.copy_(first * sin + second * cos)


def native(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    across_heads: bool,
    interleaved: bool,
) -> None:
    normed = _normalise(x, weight, eps, across_heads)
    if cos is None or sin is None:
        x.copy_(normed)
        return
    count = cos.shape[-1]
    if 2 * count < x.shape[-1]:
        x[..., 2 * count :] = normed[..., 2 * count :]
    if interleaved:  # one complex product stands for six strided passes
        pairs = torch.view_as_complex(at_least_fp32(normed[..., : 2 * count]).contiguous().unflatten(-1, (count, 2)))
        pairs *= torch.complex(at_least_fp32(cos), at_least_fp32(sin))
        x[..., : 2 * count] = torch.view_as_real(pairs).flatten(-2)
    else:
        (first, second), (new_first, new_second) = _pairs(normed, count, False), _pairs(x, count, False)
        torch.addcmul(first * cos, second, sin, value=-1, out=new_first)
        torch.addcmul(first * sin, second, cos, out=new_second)
