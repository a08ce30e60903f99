"""One token has too few heads to fill a GPU, so each head's keys are shared among programs and merged afterwards."""

import triton.language as tl

from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


@size_free_jit
def attend_to_share(
    q_ptr: tl.tensor,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    cache_ptr: tl.tensor,
    place_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    softmaxes_ptr: tl.tensor,
    capacity: tl.int32,
    heads: tl.int32,
    key_heads: tl.int32,
    scale: tl.float32,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    SHARES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head's running softmax over one tile of KEYS in every SHARES. `scale` includes log₂e."""
    share, query = tl.program_id(0) % SHARES, (tl.program_id(0) // SHARES).to(tl.int64)
    batch, head = query // heads, query % heads
    column = tl.arange(0, BLOCK)[None, :]
    q = tl.load(q_ptr + (batch * q_batch_stride + head * q_head_stride) * UNIT + column, column < HEAD_DIM, other=0.0)
    q = q.to(tl.float32) * scale
    filled = tl.minimum(tl.load(place_ptr) + 1, capacity).to(tl.int32)

    total, weight_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.float32)
    peak = tl.full((), -1e30, tl.float32)  # finite, so that a share with no keys gives 0 and not NaN
    for first in range(share * KEYS, filled, SHARES * KEYS):
        index = first + tl.arange(0, KEYS)
        token = batch * capacity + index
        keys = cache_ptr + (token[:, None] * 2 * key_heads + head // (heads // key_heads)) * HEAD_DIM + column
        present = (index < filled)[:, None] & (column < HEAD_DIM)
        k, v = tl.load(keys, present, other=0.0), tl.load(keys + key_heads * HEAD_DIM, present, other=0.0)
        visible = tl.load(key_mask_ptr + token, index < filled, other=0) != 0
        scores = tl.where(visible, tl.sum(q * k.to(tl.float32), 1), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights[:, None] * v.to(tl.float32), 0)
        weight_sum, peak = weight_sum * fade + tl.sum(weights, 0), new_peak

    tl.store(totals_ptr + (query * SHARES + share) * BLOCK + tl.arange(0, BLOCK), total)
    tl.store(softmaxes_ptr + query * 2 * SHARES + share, peak)
    tl.store(softmaxes_ptr + (query * 2 + 1) * SHARES + share, weight_sum)


@size_free_jit
def merge_shares(
    gate_ptr: tl.tensor,
    gate_batch_stride: tl.int64,
    gate_head_stride: tl.int64,
    totals_ptr: tl.tensor,
    softmaxes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    heads: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    query, share, column = tl.program_id(0).to(tl.int64), tl.arange(0, SHARES), tl.arange(0, BLOCK)
    peaks = tl.load(softmaxes_ptr + query * 2 * SHARES + share)
    weight_sums = tl.load(softmaxes_ptr + (query * 2 + 1) * SHARES + share)
    totals = tl.load(totals_ptr + (query * SHARES + share[:, None]) * BLOCK + column[None, :])
    fades = tl.exp2(peaks - tl.max(peaks, 0))
    out = tl.sum(totals * fades[:, None], 0) / tl.maximum(tl.sum(weight_sums * fades, 0), 1e-30)
    if gate_ptr is not None:
        gates = gate_ptr + (query // heads * gate_batch_stride + query % heads * gate_head_stride) * UNIT
        out *= sigmoid(tl.load(gates + column, column < HEAD_DIM, other=0.0).to(tl.float32))
    tl.store(out_ptr + query * HEAD_DIM + column, out.to(out_ptr.dtype.element_ty), column < HEAD_DIM)
