"""The warp-specialised attention for sm_90, over what `round_heads` wrote.

With bf16 values it is FIXED, and then repaired, as the exact kernel is. Otherwise each tile has its own reference and
its own sums, as in the plain 8-bit kernel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from wgpui_kernels.ops.attention.hopper_kernel import (
    BLOCK_N,
    HEADROOM,
    LARGEST_SUM,
    SLOTS,
    THIRD_OF_REGISTERS,
    copy_keys_and_values,
    overflows,
    rows_of,
)
from wgpui_kernels.ops.attention_8bit.kernel import REACH, TOP
from wgpui_kernels.ops.hopper import (
    COPIER_REGISTERS,
    GROUP_REGISTERS,
    GROUP_ROWS,
    accumulator_layout,
    arrived,
    claim,
    load_tile,
    matrix,
    new_ring,
    new_tiles,
    release,
)

PACK = gl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $5, $4; cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;"
    " mov.b32 $0, {low, high}; }"
)


@gluon.jit
def _masked_scores(
    query: gl.tensor, tiles: gl.tensor, ring: gl.tuple, turn: gl.tensor, scale: gl.tensor, keys_left: gl.tensor
) -> gl.tensor:
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_N, 8)
    slot = arrived(ring, turn)
    unused = gl.zeros([GROUP_ROWS, BLOCK_N], gl.int32, LAYOUT)
    products = warpgroup_mma(query, matrix(tiles, slot).permute((1, 0)), unused, use_acc=False)
    release(ring, slot)
    visible = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT)) < keys_left
    return gl.where(visible[None, :], products.to(gl.float32) * scale[:, None], -float("inf"))


@gluon.jit
def _packed(weights: gl.tensor, values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rounded to the values' dtype. Four fp8 weights share the first of their integers.

    Bytes that are carried round a loop are unpacked and packed again, which costs as much as the softmax.
    """
    if values.dtype == gl.float8e4nv:  # see `in_operand_order`
        weights = weights.reshape([GROUP_ROWS, BLOCK_N // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
        weights = gl.convert_layout(weights.reshape([GROUP_ROWS, BLOCK_N]), LAYOUT, assert_trivial=True)
        packed = gl.inline_asm_elementwise(PACK, "=r,=r,=r,=r,r,r,r,r", [weights], gl.int32, True, 4)
    else:
        packed = gl.convert_layout(weights.to(values.dtype), LAYOUT)
    return packed


@gluon.jit
def _operand(packed: gl.tensor) -> gl.tensor:
    if packed.dtype == gl.int32:
        packed = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed], gl.float8e4nv, True, 4)
    return packed


@gluon.jit
def _attend(
    pointers: gl.tuple,
    shared: gl.tuple,
    place: gl.tuple,
    GROUP: gl.constexpr,
    FIXED: gl.constexpr,
) -> None:
    q_scales_ptr, k_scales_ptr, v_ranges_ptr, out_ptr = pointers
    q_tiles, q_ring, k_tiles, k_ring, v_tiles, v_ring, ones = shared
    first_query, tokens, heads, sample = place
    HEAD_DIM: gl.constexpr = q_tiles.shape[4]
    BITS: gl.constexpr = v_tiles.dtype.primitive_bitwidth
    SCORES: gl.constexpr = accumulator_layout(BLOCK_N, 8)
    TOTAL: gl.constexpr = accumulator_layout(HEAD_DIM, BITS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTAL, 32 // BITS)
    first_query += GROUP * GROUP_ROWS
    last = gl.cdiv(tokens, BLOCK_N) - 1
    row = first_query + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES))
    q_scale = gl.load(q_scales_ptr + row, row < tokens, other=1.0)
    scale, sample_scale = q_scale * gl.load(k_scales_ptr + last), q_scale * gl.load(k_scales_ptr + sample)
    k_scale = gl.load(k_scales_ptr + gl.maximum(last - 1, 0))

    arrived(q_ring, 0)
    query = matrix(q_tiles, GROUP)
    if FIXED:
        peak = gl.max(_masked_scores(query, k_tiles, k_ring, 0, sample_scale, tokens - sample * BLOCK_N), 1)
    scores = _masked_scores(query, k_tiles, k_ring, FIXED, scale, tokens - last * BLOCK_N)
    peak = gl.maximum(peak, gl.max(scores, 1)) if FIXED else gl.max(scores, 1)
    reference = peak + HEADROOM if FIXED else peak - TOP
    packed = _packed(gl.exp2(scores - reference[:, None]), v_tiles, WEIGHTS)
    fade = gl.zeros_like(peak)
    no_products = gl.zeros([GROUP_ROWS, BLOCK_N], gl.int32, SCORES)
    no_total = gl.zeros([GROUP_ROWS, HEAD_DIM], gl.float32, TOTAL)
    no_sums = gl.zeros([GROUP_ROWS, 8], gl.float32, accumulator_layout(8, BITS))
    total, sums = no_total, no_sums
    v_slot = arrived(v_ring, 0)

    for turn in range(1, last + 1):
        operand, k_slot = _operand(packed), arrived(k_ring, turn + FIXED)
        keys, values = matrix(k_tiles, k_slot).permute((1, 0)), matrix(v_tiles, v_slot).permute((1, 0))
        next_products = warpgroup_mma(query, keys, no_products, use_acc=False, is_async=True)
        if FIXED:
            next_total = warpgroup_mma(operand, values, total, is_async=True)
            next_sums = warpgroup_mma(operand, ones.permute((1, 0)), sums, is_async=True)
        else:
            next_total = warpgroup_mma(operand, values, no_total, use_acc=False, is_async=True)
            next_sums = warpgroup_mma(operand, ones.permute((1, 0)), no_sums, use_acc=False, is_async=True)
        scale = q_scale * k_scale
        k_scale = gl.load(k_scales_ptr + gl.maximum(last - turn - 1, 0))
        products = warpgroup_mma_wait(2, deps=[next_products])
        release(k_ring, k_slot)
        if not FIXED:
            top = gl.max(products, 1).to(gl.float32) * scale
            peak = gl.maximum(peak, top)
            new_reference = gl.maximum(top, peak - REACH) - TOP
            next_fade, reference = gl.exp2(reference - new_reference), new_reference
        weights = gl.exp2(products.to(gl.float32) * scale[:, None] - reference[:, None])
        # This wait is a branch, which stops ptxas from moving the softmax below the wait that follows.
        next_v_slot = arrived(v_ring, turn)
        new_total, new_sums, weights = warpgroup_mma_wait(0, deps=[next_total, next_sums, weights])
        release(v_ring, v_slot)
        v_slot = next_v_slot
        if FIXED:
            total, sums = new_total, new_sums
        else:
            total, sums = total * rows_of(fade, total) + new_total, sums * rows_of(fade, sums) + new_sums
            fade = next_fade
        packed = _packed(weights, v_tiles, WEIGHTS)

    operand = _operand(packed)
    new_total = warpgroup_mma(operand, matrix(v_tiles, v_slot).permute((1, 0)), no_total, use_acc=False)
    new_sums = warpgroup_mma(operand, ones.permute((1, 0)), no_sums, use_acc=False)
    if not FIXED:
        total, sums = total * rows_of(fade, total), sums * rows_of(fade, sums)
    row_sum = gl.sum(sums + new_sums, 1) / 8
    total = (total + new_total) * rows_of(gl.where(row_sum < LARGEST_SUM, 1.0 / row_sum, float("nan")), total)
    column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, TOTAL))
    total = total * gl.load(v_ranges_ptr + HEAD_DIM + column)[None, :] + gl.load(v_ranges_ptr + column)[None, :]

    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    token = first_query + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, STORED))[:, None]
    offsets = token.to(gl.int64) * heads * HEAD_DIM + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))[None, :]
    gl.store(out_ptr + offsets, gl.convert_layout(total.to(out_ptr.dtype.element_ty), STORED), token < tokens)


@gluon.jit(do_not_specialize=["tokens", "heads"])
def hopper_attention_8bit(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    q_scales_ptr: gl.tensor,
    k_scales_ptr: gl.tensor,
    ranges_ptr: gl.tensor,
    out_ptr: gl.tensor,
    tokens: gl.int32,
    heads: gl.int32,
    FIXED: gl.constexpr,
    GROUPS: gl.constexpr,
    REPAIR: gl.constexpr,
) -> None:
    """q, k and v are tensor descriptors. A program's 2 or 3 groups take 64 queries each."""
    ROWS: gl.constexpr = GROUPS * GROUP_ROWS
    HEAD_DIM: gl.constexpr = q.block_type.shape[3]
    tile, tiles = gl.program_id(0), gl.cdiv(tokens, ROWS)
    first_query, head, batch = tile % tiles * ROWS, tile // tiles % heads, tile // tiles // heads
    if REPAIR:  # noqa: SIM102
        if overflows(out_ptr, (batch, head, first_query), tokens, heads, ROWS, HEAD_DIM) == 0:
            return

    ones = gl.allocate_shared_memory(v.dtype, [8, BLOCK_N], gl.NVMMASharedLayout(128, v.dtype.primitive_bitwidth, 2))
    SPREAD: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    if v.dtype == gl.float8e4nv:  # by its bits: of a converted constant, Triton 3.6's ptxas fills only half a register
        ones.store(gl.full([8, BLOCK_N], 0x38, gl.int8, SPREAD).to(v.dtype, bitcast=True))
    else:
        ones.store(gl.full([8, BLOCK_N], 1.0, v.dtype, SPREAD))
    q_tiles, q_ring = new_tiles(q, GROUPS), new_ring(1)
    k_ring, v_ring = new_ring(SLOTS, GROUPS), new_ring(SLOTS, GROUPS)
    shared = (q_tiles, q_ring, new_tiles(k, SLOTS), k_ring, new_tiles(v, SLOTS), v_ring, ones)
    fence_async_shared()
    barrier = claim(q_ring, 0, GROUPS * q.block_type.nbytes)[1]
    for part in gl.static_range(GROUPS):
        load_tile(q, [batch, head, first_query + part * GROUP_ROWS, 0], barrier, q_tiles.index(part))

    blocks, own = gl.cdiv(tokens, BLOCK_N), (tile // tiles).to(gl.int64)
    sample = first_query // BLOCK_N
    out = out_ptr + (batch.to(gl.int64) * tokens * heads + head) * HEAD_DIM
    pointers = (
        q_scales_ptr + own * blocks * BLOCK_N,
        k_scales_ptr + own * blocks,
        ranges_ptr + (own * 3 + 1) * HEAD_DIM,
        out,
    )
    place = (first_query, tokens, heads, sample)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (pointers, shared, place, gl.constexpr(0), FIXED)),
                (_attend, (pointers, shared, place, gl.constexpr(1), FIXED)),
                (copy_keys_and_values, (k, v, shared, (batch, head), blocks, sample, FIXED)),
            ],
            [4, 1],
            [GROUP_REGISTERS, COPIER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (pointers, shared, place, gl.constexpr(0), FIXED)),
                (_attend, (pointers, shared, place, gl.constexpr(1), FIXED)),
                (_attend, (pointers, shared, place, gl.constexpr(2), FIXED)),
                (copy_keys_and_values, (k, v, shared, (batch, head), blocks, sample, FIXED)),
            ],
            [4, 4, 1],
            [THIRD_OF_REGISTERS, THIRD_OF_REGISTERS, COPIER_REGISTERS],
        )
