"""What both forms of the rule work out for each token."""

import triton
import triton.language as tl

from wgpui_kernels.ops.delta_rule import torch_impl
from wgpui_kernels.ops.tiles import sigmoid

NORM_EPS = tl.constexpr(torch_impl.NORM_EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """By its series where 1 + small would round the small part away: weak decay adds up over many tokens."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def gates(a: tl.tensor, b: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor) -> tl.tuple:
    """g, the logarithm of the decay, and beta. The pointers are at one head."""
    rate, bias = tl.exp(tl.load(a_log_ptr).to(tl.float32)), tl.load(dt_bias_ptr).to(tl.float32)
    return -rate * _softplus(a.to(tl.float32) + bias), sigmoid(b.to(tl.float32))


@triton.jit
def inverse_length(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + NORM_EPS)
