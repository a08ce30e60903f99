import triton.language as tl

from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


@size_free_jit
def combine_in_place(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.int64,
    x_stride: tl.int64,
    y_stride: tl.int64,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    SWIGLU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x becomes x × silu(y) if SWIGLU, and else x + scale × y."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    pointers = x_ptr + (row * x_stride * UNIT + column)
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    y = tl.load(y_ptr + (row * y_stride * UNIT + column), mask, other=0.0).to(tl.float32)
    if scale_ptr is not None:
        y *= tl.load(scale_ptr + column, column < WIDTH, other=0.0).to(tl.float32)
    x = x * y * sigmoid(y) if SWIGLU else x + y
    tl.store(pointers, x.to(x_ptr.dtype.element_ty), mask)
