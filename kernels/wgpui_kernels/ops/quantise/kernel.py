import triton.language as tl

from wgpui_kernels.ops.linear.kernel import gelu
from wgpui_kernels.ops.rounding import rounded, scale_for
from wgpui_kernels.ops.tiles import size_free_jit


@size_free_jit
def quantise_rows(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is two runs of columns, each a power of two: padding 8,960 to 16,384 would leave it bound by GELU."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts = (row < rows)[:, None], row[:, None] * WIDTH
    head_at = starts + tl.arange(0, HEAD)[None, :]
    head = gelu(tl.load(x_ptr + head_at, live, other=0.0).to(tl.float32), GELU)
    largest = tl.max(tl.abs(head), 1)
    if TAIL:
        column = HEAD + tl.arange(0, TAIL)[None, :]
        in_tail = live & (column < WIDTH)
        tail = gelu(tl.load(x_ptr + starts + column, in_tail, other=0.0).to(tl.float32), GELU)
        largest = tl.maximum(largest, tl.max(tl.abs(tail), 1))
    scale = scale_for(largest, values_ptr)
    factor = (1.0 / scale)[:, None]
    tl.store(values_ptr + head_at, rounded(head * factor, values_ptr), live)
    if TAIL:
        tl.store(values_ptr + starts + column, rounded(tail * factor, values_ptr), in_tail)
    tl.store(scales_ptr + row, scale, row < rows)
