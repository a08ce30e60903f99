"""fp8 softmax weights without the exponential unit, which is slower than the 8-bit tensor cores.

A float's bits, read as an integer, are nearly its logarithm: linear between powers of two, which is 1.8% off (rms).
So a scaled score, rounded to an integer, is already its weight's byte.

Packed registers are passed on as the first of their elements. Bytes that are carried round a loop are unpacked and
packed again, which costs as much as the softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wgpui_kernels.ops.hopper import GROUP_ROWS, accumulator_layout

TOP_BYTE = gl.constexpr(126)  # fp8's largest. It is also as far off as the average byte, so that error cancels.
STEPS_PER_OCTAVE = gl.constexpr(8 * 2**16)  # a byte is the upper half of an integer
CLAMPED_PAIR = gl.constexpr(
    "{ .reg .b32 pair, top; mov.b32 top, 0x007e007e; prmt.b32 pair, $2, $3, 0x7632; min.relu.s16x2 $0, pair, top; }"
)


@gluon.jit
def steepest_scale(query: gl.tensor) -> gl.tensor:
    """For each row, the scale at which two keys could be 2³¹ steps apart, and so wrap round.

    A row is held to it. Its int8 rounding alone then moves a score by about half an octave.
    """
    lengths = gl.sum(gl.abs(query.load(accumulator_layout(query.shape[1], 8)).to(gl.int32)), 1)
    return (2**31 / (2 * 128 * STEPS_PER_OCTAVE)) / (lengths + 1).to(gl.float32)


@gluon.jit
def steps_of(products: gl.tensor, largest: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Each row's `largest` product becomes TOP_BYTE. See FINEST_SCALE for the slope's rounding."""
    slope = (scale * STEPS_PER_OCTAVE + 0.5).to(gl.int32)
    return products * slope[:, None] + ((TOP_BYTE * 2**16 + 2**15) - largest * slope)[:, None]


@gluon.jit
def packed_weights(steps: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = steps.shape[1]
    steps = steps.reshape([GROUP_ROWS, KEYS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))  # see `in_operand_order`
    steps = gl.convert_layout(steps.reshape([GROUP_ROWS, KEYS]), LAYOUT, assert_trivial=True)
    pairs = gl.inline_asm_elementwise(CLAMPED_PAIR, "=r,=r,r,r", [steps], gl.int32, True, 2)
    return gl.inline_asm_elementwise("prmt.b32 $0, $4, $6, 0x6420;", "=r,=r,=r,=r,r,r,r,r", [pairs], gl.int32, True, 4)


@gluon.jit
def as_operand(packed: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed], gl.float8e4nv, True, 4)
