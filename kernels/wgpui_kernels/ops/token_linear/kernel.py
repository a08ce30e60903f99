import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


@triton.jit
def _move_on(place: tl.tuple, next_ptr: tl.tensor, next_rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """To the next weight, if the tile lies past the end of this one."""
    weight_ptr, rows, tile, first_column = place
    if next_ptr is not None:  # noqa: SIM102, decided while compiling
        if tile * ROWS >= rows:
            weight_ptr, rows, tile, first_column = next_ptr, next_rows, tile - tl.cdiv(rows, ROWS), first_column + rows
    return weight_ptr, rows, tile, first_column


@triton.jit
def _prefetch(rows: tl.tensor, WIDTH: tl.constexpr, AHEAD: tl.constexpr) -> None:
    """The first AHEAD columns, into L2."""
    lines = rows + tl.minimum(tl.arange(0, AHEAD // 64) * 64, WIDTH - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load(
    rows: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    column = START + tl.arange(0, BLOCK)[None, :]
    if START + BLOCK <= WIDTH:
        values = tl.load(rows + column, eviction_policy=EVICT)
    else:
        values = tl.load(rows + column, column < WIDTH, other=0.0, eviction_policy=EVICT)
    return values.to(tl.float32)


@size_free_jit
def token_linear(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    third_ptr: tl.tensor,
    fourth_ptr: tl.tensor,
    first_rows: tl.int32,
    second_rows: tl.int32,
    third_rows: tl.int32,
    fourth_rows: tl.int32,
    tokens: tl.int32,
    outputs: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """One program takes one token through ROWS rows of one weight, or of both if SWIGLU.

    The norm's factor is the same for every column, so it is summed alongside the products and applied after them.
    With AHEAD, the program starts while the kernel before it ends, and meanwhile fetches weights.
    """
    token = (tl.program_id(0) % tokens).to(tl.int64)
    place = first_ptr, first_rows, tl.program_id(0) // tokens, tl.zeros((), tl.int32)
    if not SWIGLU:
        place = _move_on(place, second_ptr, second_rows, ROWS)
        place = _move_on(place, third_ptr, third_rows, ROWS)
        place = _move_on(place, fourth_ptr, fourth_rows, ROWS)
    weight_ptr, rows, tile, first_column = place
    row = tile * ROWS + tl.arange(0, ROWS)
    starts = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * WIDTH  # a row past the end reads the last one again
    if AHEAD:
        gdc_launch_dependents()
        _prefetch(weight_ptr + starts, WIDTH, AHEAD)
        gdc_wait()

    total, gated = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        x = _load(x_ptr + token * WIDTH, start, WIDTH, BLOCK, "")
        if norm_ptr is not None:
            squares += x * x
            gain = _load(norm_ptr, start, WIDTH, BLOCK, "")
            x = x * gain + x if CENTRED else x * gain
        total += x * _load(weight_ptr + starts, start, WIDTH, BLOCK, "evict_first")
        if SWIGLU:
            gated += x * _load(second_ptr + starts, start, WIDTH, BLOCK, "evict_first")

    factor = 1.0 if norm_ptr is None else tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    out = tl.sum(total, 1) * factor
    if SWIGLU:
        out *= sigmoid(out) * tl.sum(gated, 1) * factor
    offsets = token * outputs + first_column + row
    if residual_ptr is not None:
        out += tl.load(residual_ptr + offsets, row < rows).to(tl.float32)
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), row < rows)
