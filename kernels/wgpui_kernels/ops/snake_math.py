"""Snake, x + sin²(αx) / β, for the kernels that apply it."""

import triton
import triton.language as tl


@triton.jit
def snake_factors(
    alpha_ptr: tl.tensor, beta_ptr: tl.tensor, channel: tl.tensor, live: tl.tensor, LOGSCALE: tl.constexpr
) -> tl.tuple:
    """α / π and 1 / β."""
    alpha = tl.load(alpha_ptr + channel, live, other=1.0).to(tl.float32)
    beta = tl.load(beta_ptr + channel, live, other=1.0).to(tl.float32)
    if LOGSCALE:
        alpha, beta = tl.exp(alpha), tl.exp(beta)
    return alpha * 0.3183098861837907, 1.0 / (beta + 1e-9)


@triton.jit
def apply_snake(x: tl.tensor, frequency: tl.tensor, height: tl.tensor) -> tl.tensor:
    """A polynomial over half a turn: CUDA's exact sine is several times longer, and its quick one fails on large x."""
    turns = x * frequency
    r = turns - tl.floor(turns + 0.5)
    r2 = tl.minimum(r * r, 0.25)  # a fused multiply-add leaves in r the product's rounding: many turns, if x is huge
    sine_by_r = 3.14159264 + r2 * (-5.16771008 + r2 * (2.55007752 + r2 * (-0.598291286 + r2 * 0.0776576603)))
    return x + height * r2 * (sine_by_r * sine_by_r)
