import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import at_least_fp32, empty_dense


def l2_reference(x: Tensor, eps: float) -> Tensor:
    wide = at_least_fp32(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def l2_native(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.mul(x, length.square_().add_(eps).rsqrt_(), out=empty_dense(x))


def gated_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = at_least_fp32(x)
    normed = (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
    return (weight * normed * F.silu(at_least_fp32(gate))).to(x.dtype)


def gated_native(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps).contiguous().mul_(F.silu(gate))
