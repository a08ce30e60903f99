"""Neighbourhood attention on (t, h, w) tiles. Tensors are dense [batch, frames, height, width, heads, head_dim].

A tile of queries meets only the box of keys that its windows cover. Along each axis, a query keeps one bit for each
place in that box that it sees, so that testing a score against the window is a single AND.
"""

import triton
import triton.language as tl

from wgpui_kernels.ops.tiles import multiply_add, size_free_jit


@triton.jit
def _places(TILE: tl.constexpr) -> tl.tuple:
    """The (t, h, w) of each of a tile's tokens."""
    index = tl.arange(0, TILE[0] * TILE[1] * TILE[2])
    return index // (TILE[1] * TILE[2]), index // TILE[2] % TILE[1], index % TILE[2]


@triton.jit
def _window(query: tl.tensor, size: tl.tensor, WINDOW: tl.constexpr, SHIFTED: tl.constexpr) -> tl.tuple:
    start = tl.minimum(query, size - 1) - WINDOW // 2
    if SHIFTED:
        start = tl.maximum(tl.minimum(start, size - WINDOW), 0)
    return tl.maximum(start, 0), tl.minimum(start + WINDOW, size)


@triton.jit
def _axis(
    first: tl.tensor, places: tl.tensor, size: tl.tensor, WINDOW: tl.constexpr, SHIFTED: tl.constexpr
) -> tl.tuple:
    """Where the box of keys starts, and the bits of the places in it that each query sees."""
    corner = _window(first, size, WINDOW, SHIFTED)[0]
    start, stop = _window(first + places, size, WINDOW, SHIFTED)
    one = tl.full(places.shape, 1, tl.int32)
    return corner, (one << (stop - corner)) - (one << (start - corner))


@triton.jit
def _offsets(
    grid: tl.tuple, corner: tl.tuple, places: tl.tuple, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tuple:
    """Where one head of a tile's first token is, where the rest are from there, and which lie inside the tensor."""
    batch, frames, height, width, heads, head = grid
    t, h, w = places
    column = tl.arange(0, BLOCK_D)[None, :]
    first = ((batch * frames + corner[0]).to(tl.int64) * height + corner[1]) * width + corner[2]
    within = ((t.to(tl.int64) * height + h) * width + w) * heads
    inside = (t < frames - corner[0]) & (h < height - corner[1]) & (w < width - corner[2])
    return (first * heads + head) * HEAD_DIM, within[:, None] * HEAD_DIM + column, inside[:, None] & (column < HEAD_DIM)


@triton.jit
def _attend_box(
    state: tl.tuple,
    query: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grid: tl.tuple,
    corner: tl.tuple,
    seen: tl.tuple,
    layers: tl.tensor,
    scale: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold a box of `layers` × DOWN × ACROSS tiles of keys into the running softmax."""
    TILE: tl.constexpr = KEYS[0]
    HEAD_DIM: tl.constexpr = KEYS[1]
    DESCRIPTORS: tl.constexpr = KEYS[2]
    BLOCK_N: tl.constexpr = TILE[0] * TILE[1] * TILE[2]
    BLOCK_D: tl.constexpr = query.shape[1]
    total, weight_sum, peak = state
    t, h, w = _places(TILE)
    one = tl.full(t.shape, 1, tl.int32)
    key_bits = (one << t) | (one << (TILE[0] + h)) | (one << (TILE[0] + TILE[1] + w))
    for step in range(layers * DOWN * ACROSS):
        front, top, left = step // (DOWN * ACROSS) * TILE[0], step // ACROSS % DOWN * TILE[1], step % ACROSS * TILE[2]
        place = corner[0] + front, corner[1] + top, corner[2] + left
        if DESCRIPTORS:  # over [batch × frames, height, width, heads × head_dim]
            index = [grid[0] * grid[1] + place[0], place[1], place[2], grid[5] * HEAD_DIM]
            key, value = k.load(index).reshape(BLOCK_N, BLOCK_D), v.load(index).reshape(BLOCK_N, BLOCK_D)
        else:
            first, within, inside = _offsets(grid, place, (t, h, w), HEAD_DIM, BLOCK_D)
            key, value = tl.load(k + first + within, inside, other=0.0), tl.load(v + first + within, inside, other=0.0)
        scores = multiply_add(query, key.T, tl.full((query.shape[0], BLOCK_N), 0, tl.float32), False)

        query_bits = (seen[0] >> front) & ((1 << TILE[0]) - 1)
        query_bits |= ((seen[1] >> top) & ((1 << TILE[1]) - 1)) << TILE[0]
        query_bits |= ((seen[2] >> left) & ((1 << TILE[2]) - 1)) << (TILE[0] + TILE[1])
        scores = tl.where(((query_bits ^ -1)[:, None] & key_bits[None, :]) == 0, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        weight_sum = weight_sum * fade + tl.sum(weights, 1)
        total = multiply_add(weights.to(value.dtype), value, total * fade[:, None], False)
        peak = new_peak
    return total, weight_sum, peak


@triton.jit
def _next_linked(table: tl.tensor, slots: tl.tensor, start: tl.tensor, frames: tl.tensor) -> tl.tensor:
    """The first frame from `start` on that any query's slots name, or else `frames`."""
    found = tl.full(table.shape, frames, tl.int32)
    for slot in range(slots):
        frame = tl.load(table + slot)
        found = tl.where(frame >= start, tl.minimum(found, frame), found)
    return tl.min(found, 0)


@triton.jit
def _seen_linked(table: tl.tensor, slots: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The bits of the frames from `start` to `stop` that each query's slots name."""
    seen = tl.full(table.shape, 0, tl.int32)
    for slot in range(slots):
        frame = tl.load(table + slot)
        named = (frame >= start) & (frame < stop)
        seen |= named.to(tl.int32) << tl.where(named, frame - start, 0)
    return seen


@size_free_jit
def neighbourhood_attention(
    q_ptr: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    linked_k: tl.tensor,
    linked_v: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_frames: tl.int32,
    first_frame: tl.int32,
    frames: tl.int32,
    linked_frames: tl.int32,
    height: tl.int32,
    width: tl.int32,
    heads: tl.int32,
    slots: tl.int32,
    scale: tl.float32,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WINDOW_T: tl.constexpr,
    WINDOW_H: tl.constexpr,
    WINDOW_W: tl.constexpr,
    QUERY_T: tl.constexpr,
    QUERY_H: tl.constexpr,
    QUERY_W: tl.constexpr,
    KEY_T: tl.constexpr,
    KEY_H: tl.constexpr,
    KEY_W: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    """One program takes one head of one tile of queries, whose frames start at `first_frame` of the keys'.

    Without `slots_ptr`, windows shift inward at the edges. With it they are cut off there, and each frame also sees the
    linked frames that its row of slots names. `scale` includes log₂e.
    """
    SHIFTED: tl.constexpr = slots_ptr is None
    QUERIES: tl.constexpr = QUERY_T, QUERY_H, QUERY_W
    KEYS: tl.constexpr = (KEY_T, KEY_H, KEY_W), HEAD_DIM, DESCRIPTORS
    DOWN: tl.constexpr = (QUERY_H + WINDOW_H - 2) // KEY_H + 1
    ACROSS: tl.constexpr = (QUERY_W + WINDOW_W - 2) // KEY_W + 1
    BLOCK_M: tl.constexpr = QUERY_T * QUERY_H * QUERY_W

    tile, tiles = tl.program_id(0), (tl.cdiv(query_frames, QUERY_T), tl.cdiv(height, QUERY_H), tl.cdiv(width, QUERY_W))
    front, tile = tile % tiles[0] * QUERY_T, tile // tiles[0]
    left, tile = tile % tiles[2] * QUERY_W, tile // tiles[2]
    top, tile = tile % tiles[1] * QUERY_H, tile // tiles[1]
    head, batch = tile % heads, tile // heads
    t, h, w = _places(QUERIES)
    query_grid = batch, query_frames, height, width, heads, head
    first, within, inside = _offsets(query_grid, (front, top, left), (t, h, w), HEAD_DIM, BLOCK_D)
    query = tl.load(q_ptr + first + within, inside, other=0.0)

    key_front, seen_t = _axis(first_frame + front, t, frames, WINDOW_T, SHIFTED)
    key_top, seen_h = _axis(top, h, height, WINDOW_H, SHIFTED)
    key_left, seen_w = _axis(left, w, width, WINDOW_W, SHIFTED)
    last_frame = tl.minimum(front + QUERY_T, query_frames) - 1
    layers = tl.cdiv(_window(first_frame + last_frame, frames, WINDOW_T, SHIFTED)[1] - key_front, KEY_T)

    state = (
        tl.full((BLOCK_M, BLOCK_D), 0, tl.float32),
        tl.full((BLOCK_M,), 0, tl.float32),
        tl.full((BLOCK_M,), -1e30, tl.float32),  # finite, so that a tile outside the window gives 0 and not NaN
    )
    grid, corner = (batch, frames, height, width, heads, head), (key_front, key_top, key_left)
    state = _attend_box(state, query, k, v, grid, corner, (seen_t, seen_h, seen_w), layers, scale, DOWN, ACROSS, KEYS)

    if slots_ptr is not None:
        table = slots_ptr + tl.minimum(front + t, last_frame) * slots
        linked_grid = batch, linked_frames, height, width, heads, head
        linked = _next_linked(table, slots, 0, linked_frames)
        while linked < linked_frames:
            seen = _seen_linked(table, slots, linked, tl.minimum(linked + KEY_T, linked_frames)), seen_h, seen_w
            box = linked, key_top, key_left
            state = _attend_box(state, query, linked_k, linked_v, linked_grid, box, seen, 1, scale, DOWN, ACROSS, KEYS)
            linked = _next_linked(table, slots, linked + KEY_T, linked_frames)

    out = state[0] * (1.0 / tl.maximum(state[1], 1e-30))[:, None]
    tl.store(out_ptr + first + within, out.to(out_ptr.dtype.element_ty), inside)
