"""Flash attention. q, k and v are tensor descriptors over [batch, heads, tokens, head_dim], or pointers."""

import triton
import triton.language as tl

from wgpui_kernels.ops.tiles import multiply_add, size_free_jit


@triton.jit
def _tile(
    source: tl.tensor,
    place: tl.tuple,
    token: tl.tensor,
    column: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    UNIT: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A [TOKENS, COLUMNS] tile of one head, with zeros outside the tensor. Only a RAGGED tile passes the last token."""
    batch, head, tokens, batch_stride, token_stride, head_stride = place
    if DESCRIPTORS:
        tile = source.load([batch, head, token, column]).reshape(TOKENS, COLUMNS)
    else:
        rows, columns = tl.arange(0, TOKENS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        start = source + (batch * batch_stride + head * head_stride + token * token_stride) * UNIT
        pointers = start + (rows * token_stride.to(tl.int32) * UNIT + columns)
        if RAGGED or HEAD_DIM % COLUMNS != 0:
            tile = tl.load(pointers, (token + rows < tokens) & (columns < HEAD_DIM), other=0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def _attend_keys(
    state: tl.tuple,
    query: tl.tensor,
    sources: tl.tuple,
    places: tl.tuple,
    key_mask_ptr: tl.tensor,
    span: tl.tuple,
    MASKED: tl.constexpr,
    BANDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    UNIT: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `stop` into the running softmax."""
    total, weight_sum, peak = state
    q, k, v = sources
    q_place, k_place, v_place = places
    start, stop, first_query, first_column, behind, ahead, scale = span
    queries, keys = q_place[2], k_place[2]
    for first_key in range(start, stop, BLOCK_N):
        scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if BLOCK_D >= HEAD_DIM:
            key = _tile(k, k_place, first_key, 0, BLOCK_N, BLOCK_D, HEAD_DIM, UNIT, DESCRIPTORS, MASKED)
            scores = multiply_add(query, key.T, scores, False)
        else:  # a wide head's queries don't fit on the chip, so they are read again in slices
            for d in range(0, HEAD_DIM, BLOCK_D):
                a = _tile(q, q_place, first_query, d, BLOCK_M, BLOCK_D, HEAD_DIM, UNIT, DESCRIPTORS, True)
                b = _tile(k, k_place, first_key, d, BLOCK_N, BLOCK_D, HEAD_DIM, UNIT, DESCRIPTORS, MASKED)
                scores = multiply_add(a, b.T, scores, False)

        if MASKED:
            key_index = first_key + tl.arange(0, BLOCK_N)
            visible = key_index < keys
            if key_mask_ptr is not None:
                visible &= tl.load(key_mask_ptr + k_place[0].to(tl.int64) * keys + key_index, visible, other=0) != 0
            scores = tl.where(visible[None, :], scores, -float("inf"))
            if BANDED:
                distance = key_index[None, :] - (first_query + keys - queries + tl.arange(0, BLOCK_M))[:, None]
                scores = tl.where((distance <= ahead) & (distance >= -behind), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        weight_sum = weight_sum * fade + tl.sum(weights, 1)
        value = _tile(v, v_place, first_key, first_column, BLOCK_N, BLOCK_V, HEAD_DIM, UNIT, DESCRIPTORS, MASKED)
        total = multiply_add(weights.to(value.dtype), value, total * fade[:, None], False)
        peak = new_peak
    return total, weight_sum, peak


@size_free_jit
def flash_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    queries: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    behind: tl.int32,
    ahead: tl.int32,
    q_batch_stride: tl.int64,
    q_token_stride: tl.int64,
    q_head_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_token_stride: tl.int64,
    k_head_stride: tl.int64,
    v_batch_stride: tl.int64,
    v_token_stride: tl.int64,
    v_head_stride: tl.int64,
    scale: tl.float32,
    HEAD_DIM: tl.constexpr,
    UNIT: tl.constexpr,
    BANDED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program makes BLOCK_V columns for BLOCK_M queries of one head. `scale` includes log₂e.

    Where BANDED, a query sees the keys from `behind` before its own position to `ahead` after it.
    """
    SLICES: tl.constexpr = (HEAD_DIM + BLOCK_V - 1) // BLOCK_V
    first_column, tile = tl.program_id(0) % SLICES * BLOCK_V, tl.program_id(0) // SLICES
    tiles = tl.cdiv(queries, BLOCK_M)
    first_query, head, batch = tile % tiles * BLOCK_M, tile // tiles % heads, tile // tiles // heads
    places = (
        (batch, head, queries, q_batch_stride, q_token_stride, q_head_stride),
        (batch, head // group, keys, k_batch_stride, k_token_stride, k_head_stride),
        (batch, head // group, keys, v_batch_stride, v_token_stride, v_head_stride),
    )
    query = _tile(q, places[0], first_query, 0, BLOCK_M, BLOCK_D, HEAD_DIM, UNIT, DESCRIPTORS, True)
    state = (
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.full((BLOCK_M,), -1e30, tl.float32),  # finite, so that a wholly masked tile gives 0 and not NaN
    )

    start, stop = 0, keys
    if BANDED:
        position = first_query + keys - queries
        start = tl.maximum(position - behind, 0) // BLOCK_N * BLOCK_N
        stop = tl.minimum(position + BLOCK_M + ahead, keys)
    elif key_mask_ptr is None:  # whole tiles need no mask
        start = keys // BLOCK_N * BLOCK_N
        span = (0, start, first_query, first_column, behind, ahead, scale)
        state = _attend_keys(
            state,
            query,
            (q, k, v),
            places,
            None,
            span,
            False,
            False,
            HEAD_DIM,
            UNIT,
            DESCRIPTORS,
            BLOCK_M,
            BLOCK_N,
            BLOCK_D,
            BLOCK_V,
        )
    span = (start, stop, first_query, first_column, behind, ahead, scale)
    state = _attend_keys(
        state,
        query,
        (q, k, v),
        places,
        key_mask_ptr,
        span,
        True,
        BANDED,
        HEAD_DIM,
        UNIT,
        DESCRIPTORS,
        BLOCK_M,
        BLOCK_N,
        BLOCK_D,
        BLOCK_V,
    )

    out = state[0] * (1.0 / tl.maximum(state[1], 1e-30))[:, None]
    row, column = first_query + tl.arange(0, BLOCK_M)[:, None], first_column + tl.arange(0, BLOCK_V)[None, :]
    offsets = ((batch.to(tl.int64) * queries + row) * heads + head) * HEAD_DIM + column
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), (row < queries) & (column < HEAD_DIM))
