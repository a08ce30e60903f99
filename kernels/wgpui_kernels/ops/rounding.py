"""Rounding to int8 or fp8 inside a kernel. The pointer that the result is meant for says which."""

import triton
import triton.language as tl

LARGEST_FP8 = tl.constexpr(448.0)
SMALLEST_SCALE = tl.constexpr(1e-18)  # of a row of zeros; the product of two is still a normal number
WHOLE = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits


@triton.jit
def scale_for(largest: tl.tensor, to_ptr: tl.tensor) -> tl.tensor:
    LIMIT: tl.constexpr = 127.0 if to_ptr.dtype.element_ty == tl.int8 else LARGEST_FP8
    return tl.maximum(largest * (1.0 / LIMIT), SMALLEST_SCALE)


@triton.jit
def rounded(x: tl.tensor, to_ptr: tl.tensor) -> tl.tensor:
    """x is divided by its scale already."""
    if to_ptr.dtype.element_ty == tl.int8:
        x = (x + WHOLE).to(tl.int32, bitcast=True)
    return x.to(to_ptr.dtype.element_ty)
