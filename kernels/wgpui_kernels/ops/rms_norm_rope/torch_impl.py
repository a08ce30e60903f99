import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import at_least_fp32, dense


def _normalise(x: Tensor, weight: Tensor | None, eps: float, across_heads: bool, norm: str) -> Tensor:
    if norm == "none":
        return x.clone()
    if norm == "centred" and weight is not None:  # 16 bits would round the sum
        return _normalise(at_least_fp32(x), 1 + at_least_fp32(weight), eps, across_heads, "rms").to(x.dtype)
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
    norm: str,
) -> None:
    normed = _normalise(x, weight, eps, across_heads, norm)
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
    norm: str,
) -> None:
    if x.dtype == torch.float32 and norm == "rms":  # nothing is rounded on the way, so no step needs a copy
        axes = (2, 3) if across_heads else (3,)
        width = x.shape[3] * (x.shape[2] if across_heads else 1)
        normed = x.mul_(torch.linalg.vector_norm(x, dim=axes, keepdim=True).square_().div_(width).add_(eps).rsqrt_())
        if weight is not None:
            x.mul_(weight.view(-1, x.shape[3]))
    else:
        normed = _normalise(x, weight, eps, across_heads, norm)
    count = 0 if cos is None else cos.shape[-1]
    if normed is not x and 2 * count < x.shape[-1]:
        x[..., 2 * count :] = normed[..., 2 * count :]
    if cos is None or sin is None:
        return
    if interleaved:  # one complex product stands for six strided passes
        pairs = dense(at_least_fp32(normed[..., : 2 * count]))
        torch.view_as_complex(pairs.unflatten(-1, (count, 2))).mul_(
            torch.complex(at_least_fp32(cos), at_least_fp32(sin))
        )
        x[..., : 2 * count] = pairs  # PyTorch skips a copy onto itself
    else:
        (first, second), (new_first, new_second) = _pairs(normed, count, False), _pairs(x, count, False)
        first_cos, first_sin = first * cos, first * sin
        torch.addcmul(first_cos, second, sin, value=-1, out=new_first)
        torch.addcmul(first_sin, second, cos, out=new_second)
