"""The rule a chunk of tokens at a time. With unit keys, D[i, j] the decay from token j to i, and d[i] from the start:

    U = (I + A)⁻¹ beta (V - d K S),   where A = beta (K Kᵀ ∘ D) below the diagonal
    out = d Q S + (Q Kᵀ ∘ D) U
    S ← d[last] S + Kᵀ (D[last] U)

`solve_chunks` works out, for all chunks at once, what doesn't depend on S. `scan_chunks` then carries S through them.
Stock does all this in fp32. So q and k enter the products as they came, with their lengths applied outside, and every
other 16-bit operand is split in two: the rounded value, and what rounding took off.
"""

import triton
import triton.language as tl

from wgpui_kernels.ops.delta_rule.token_math import gates, inverse_length
from wgpui_kernels.ops.sequence_tiles import block_span, sequence_span
from wgpui_kernels.ops.tiles import multiply_add, size_free_jit

LEAST_G = tl.constexpr(-128.0)  # its exponential is 0 already, and an infinity would make differences NaN


@triton.jit
def _split(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    if dtype == tl.bfloat16:  # a mask, since a round trip through bf16 compiles to slow conversions
        leading = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    else:
        leading = x.to(dtype).to(tl.float32)
    return leading.to(dtype), (x - leading).to(dtype)


@triton.jit
def _times_split(left: tl.tensor, rounded: tl.tensor, rest: tl.tensor, total: tl.tensor) -> tl.tensor:
    if left.dtype != tl.float32:
        total = tl.dot(left, rest, total)
    return multiply_add(left, rounded, total, False)


@triton.jit
def _store_split(cells: tl.tensor, x: tl.tensor) -> None:
    rounded, rest = _split(x, cells.dtype.element_ty)
    tl.store(cells, rounded)
    if rounded.dtype != tl.float32:
        tl.store(cells + x.numel, rest)


@triton.jit
def _stored_times(cells: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + stored @ right`, for what `_store_split` wrote."""
    rounded, rest = _split(right, cells.dtype.element_ty)
    if rounded.dtype != tl.float32:
        total = tl.dot(tl.load(cells + cells.numel), rounded, total)
    return _times_split(tl.load(cells), rounded, rest, total)


@triton.jit
def _invert(lower: tl.tensor, row: tl.tensor, column: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹. No entry of either is above 1, so fp16 holds them, whatever the inputs' dtype is.

    Each level joins the inverses P and Q of two diagonal blocks: below them goes -Q (the block of `lower`) P.
    One Newton step then squares the error that fp16 left.
    """
    negated, negated_rest = _split(-lower, tl.float16)
    identity = tl.where(row == column, 1.0, 0.0)
    inverse = tl.where((row ^ column) == 1, negated, identity.to(tl.float16))
    for level in tl.static_range(1, LEVELS):
        joining = tl.where((row ^ column) >> level == 1, negated, tl.zeros_like(negated))
        inverse += tl.dot(tl.dot(inverse, joining).to(tl.float16), inverse).to(tl.float16)
    wide = inverse.to(tl.float32)
    residual = tl.dot(negated_rest, inverse, tl.dot(negated, inverse, identity - wide))
    return tl.dot(inverse, residual.to(tl.float16), wide)


@size_free_jit
def solve_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    q_stride: tl.int64,
    k_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    sequences: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    shared_by: tl.int32,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """One program takes one head of one chunk, and writes two squares and four rows of factors.

    The squares are (I + A)⁻¹ beta and Q Kᵀ ∘ D. The factors scale K S, Q S, U and S.
    """
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    _, start, length, first = block_span(offsets_ptr, tl.program_id(0) // heads, sequences, tokens, CHUNK)
    if first >= length:
        return
    index, feature = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    row, column = index[:, None], index[None, :]
    token, live = start + first + index, first + index < length
    key_part, in_key = head // shared_by * KEY_DIM + feature, live[:, None] & (feature < KEY_DIM)
    q = tl.load(q_ptr + token[:, None] * q_stride * UNIT + key_part, in_key, other=0.0)
    k = tl.load(k_ptr + token[:, None] * k_stride * UNIT + key_part, in_key, other=0.0)
    a = tl.load(a_ptr + token * a_stride + head, live, other=0.0)
    b = tl.load(b_ptr + token * b_stride + head, live, other=0.0)
    g, beta = gates(a, b, a_log_ptr + head, dt_bias_ptr + head)
    g = tl.where(live, tl.where(g < LEAST_G, LEAST_G, g), 0.0)

    # Sixteenths add up exactly. A plain running sum would lose weak decay that follows strong decay.
    sixteenths = tl.ceil(g * 16) / 16
    coarse, fine = tl.cumsum(sixteenths, 0), tl.cumsum(g - sixteenths, 0)
    all_coarse, all_fine = tl.sum(sixteenths, 0), tl.sum(g - sixteenths, 0)
    q_scale, k_scale = inverse_length(q, 1) * KEY_DIM**-0.5, inverse_length(k, 1)
    from_start, factors = tl.exp(coarse + fine), factors_ptr + slot * (4 * CHUNK) + index
    tl.store(factors, from_start * k_scale)
    tl.store(factors + CHUNK, from_start * q_scale)
    tl.store(factors + 2 * CHUNK, tl.exp((all_coarse - coarse) + (all_fine - fine)) * k_scale)
    tl.store(factors + 3 * CHUNK, from_start)

    between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    weights = tl.exp(tl.where(row >= column, between, LEAST_G)) * k_scale[None, :]
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    cells = squares_ptr + slot * (2 * PARTS * CHUNK * CHUNK) + row * CHUNK + column
    scores = multiply_add(q, tl.trans(k), zeros, False) * weights * q_scale[:, None]
    _store_split(cells + PARTS * CHUNK * CHUNK, scores)
    lower = multiply_add(k, tl.trans(k), zeros, False) * weights * (beta * k_scale)[:, None]
    _store_split(cells, _invert(tl.where(row > column, lower, 0.0), row, column, LEVELS) * beta[None, :])


@size_free_jit
def scan_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    state_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_stride: tl.int64,
    k_stride: tl.int64,
    v_stride: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    shared_by: tl.int32,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes COLUMNS of one head's state through a sequence.

    Every left operand comes straight from memory, which is what makes the loop safe to pipeline: see `multiply_add`.
    """
    GROUPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    matrix = tl.program_id(0) // GROUPS
    sequence, head = matrix // heads, matrix % heads
    start, length, first_chunk = sequence_span(offsets_ptr, sequence, tokens, CHUNK)
    index, feature = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)
    row, column = index[:, None], tl.program_id(0) % GROUPS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key_part, value_part = head // shared_by * KEY_DIM + feature[None, :], head * VALUE_DIM + column
    cells = state_ptr + (matrix.to(tl.int64) * KEY_DIM + feature[:, None]) * VALUE_DIM + column
    in_state = (feature[:, None] < KEY_DIM) & (column < VALUE_DIM)
    state = tl.load(cells, in_state, other=0.0)
    zeros = tl.zeros((CHUNK, COLUMNS), tl.float32)
    q_step, k_step, v_step = q_stride * UNIT, k_stride * UNIT, v_stride * UNIT
    out_step = heads.to(tl.int64) * VALUE_DIM
    q_tile, k_tile = q_ptr + row * q_step + key_part, k_ptr + row * k_step + key_part
    v_tile, out_tile = v_ptr + row * v_step + value_part, out_ptr + row * out_step + value_part

    for chunk in range(tl.cdiv(length, CHUNK)):
        token, live = start + chunk * CHUNK, row < length - chunk * CHUNK
        in_key, in_value = live & (feature[None, :] < KEY_DIM), live & (column < VALUE_DIM)
        slot = (first_chunk + chunk).to(tl.int64) * heads + head
        factors = factors_ptr + slot * (4 * CHUNK)
        squares = squares_ptr + slot * (2 * PARTS * CHUNK * CHUNK) + (row * CHUNK + index[None, :])
        k = tl.load(k_tile + token * k_step, in_key, other=0.0)
        q = tl.load(q_tile + token * q_step, in_key, other=0.0)
        v = tl.load(v_tile + token * v_step, in_value, other=0.0)
        read, query = tl.load(factors + index), tl.load(factors + CHUNK + index)
        write, decay = tl.load(factors + 2 * CHUNK + index), tl.load(factors + 4 * CHUNK - 1)

        rounded, rest = _split(state, k.dtype)
        known, recalled = _times_split(k, rounded, rest, zeros), _times_split(q, rounded, rest, zeros)
        corrections = _stored_times(squares, v.to(tl.float32) - known * read[:, None], zeros)
        out = _stored_times(squares + PARTS * CHUNK * CHUNK, corrections, recalled * query[:, None])
        written, written_rest = _split(corrections * write[:, None], k.dtype)
        state = _times_split(tl.trans(k), written, written_rest, state * decay)
        tl.store(out_tile + token * out_step, out.to(out_ptr.dtype.element_ty), in_value)
    tl.store(cells, state, in_state)
