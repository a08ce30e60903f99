import triton
import triton.language as tl

from wgpui_kernels.ops.tiles import size_free_jit


@triton.jit
def _load(
    rows: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    """Columns START to STOP of each head's row."""
    column = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, live[:, None] & (column < STOP), other=other).to(tl.float32)


@triton.jit
def _gain(
    rows: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    weight = _load(rows, live, START, STOP, BLOCK, 0.0)
    return 1.0 + weight if NORM == "centred" else weight


@triton.jit
def _store(rows: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, values: tl.tensor) -> None:
    column = START + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + column, values.to(rows.dtype.element_ty), live[:, None] & (column < STOP))


@size_free_jit
def rms_norm_rope(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    head_stride: tl.int64,
    table_batch_stride: tl.int64,
    table_token_stride: tl.int64,
    table_head_stride: tl.int64,
    eps: tl.float32,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    UNIT: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    NORM: tl.constexpr,
    HALF_SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    """One program takes HEADS heads, all of one token if they share a norm. Table strides are in rows of PAIRS."""
    if ACROSS_HEADS:
        groups = tl.cdiv(heads, HEADS)
        position = tl.program_id(0) // groups
        batch, token = position // tokens, position % tokens
        head = tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)
        live = head < heads
    else:  # heads run on from token to token, so that programs are full whatever their number is
        groups = tl.cdiv(tokens * heads, HEADS)
        batch, index = tl.program_id(0) // groups, tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)
        token, head = index // heads, index % heads
        live = token < tokens
    rows = x_ptr + (batch * batch_stride + token * token_stride + head * head_stride) * UNIT

    # Half-split pairs lie in two runs of columns; `rest` is what follows them, or else the whole head.
    REST: tl.constexpr = 2 * PAIRS * HALF_SPLIT
    squares = tl.zeros((HEADS,), tl.float32)
    if HALF_SPLIT:
        first = _load(rows, live, 0, PAIRS, PAIR_BLOCK, 0.0)
        second = _load(rows, live, PAIRS, REST, PAIR_BLOCK, 0.0)
        squares += tl.sum(first * first + second * second, 1)
    if REST < HEAD_DIM:
        rest = _load(rows, live, REST, HEAD_DIM, BLOCK, 0.0)
        squares += tl.sum(rest * rest, 1)
    if NORM == "none":
        factor = 1.0
    elif ACROSS_HEADS:
        factor = tl.rsqrt(tl.sum(squares, 0) / (heads * HEAD_DIM) + eps)
    else:
        factor = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]

    if weight_ptr is not None:
        weights = weight_ptr + head * (HEAD_DIM * ACROSS_HEADS)
    if PAIRS > 0:
        angles = (batch * table_batch_stride + token * table_token_stride + head * table_head_stride) * PAIRS
        cos = _load(cos_ptr + angles, live, 0, PAIRS, PAIR_BLOCK, 1.0)
        sin = _load(sin_ptr + angles, live, 0, PAIRS, PAIR_BLOCK, 0.0)

    if HALF_SPLIT:
        first, second = first * factor, second * factor
        if weight_ptr is not None:
            first *= _gain(weights, live, 0, PAIRS, PAIR_BLOCK, NORM)
            second *= _gain(weights, live, PAIRS, REST, PAIR_BLOCK, NORM)
        _store(rows, live, 0, PAIRS, first * cos - second * sin)
        _store(rows, live, PAIRS, REST, first * sin + second * cos)
    if REST < HEAD_DIM:
        rest *= factor
        if weight_ptr is not None:
            rest *= _gain(weights, live, REST, HEAD_DIM, BLOCK, NORM)
        if PAIRS > 0 and not HALF_SPLIT:
            even, odd = tl.split(tl.reshape(rest, (HEADS, PAIR_BLOCK, 2)))
            rest = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (HEADS, BLOCK))
        _store(rows, live, REST, HEAD_DIM, rest)
