"""Neighbourhood attention on SDPA, in bounded memory.

Each tile of queries is a batch entry, with a copy of the keys that it reaches. Tiles that lie alike to the edges share
one small mask.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from wgpui_kernels.ops.layout import empty_dense
from wgpui_kernels.ops.neighbourhood_attention.windows import Axis, as_slice, attend_under, box_mask, pieces

TILE_FRAMES, TILE_SIDE = 4, 8
CHUNK_ELEMENTS = 2**27  # of the scores, should SDPA build them, and of the copied keys


def _alike_tiles(axis: Axis) -> list[list[range]]:
    """Runs of tiles whose windows lie alike."""

    def pattern(tile: range) -> tuple[int, ...]:
        keys = axis.reach(tile)
        return tile.start - keys.start, len(keys), *(axis.start(query) - keys.start for query in tile)

    return [list(run) for _, run in itertools.groupby(pieces(range(axis.size), TILE_SIDE), pattern)]


def _tiled(tensor: Tensor, rows: Sequence[range], columns: Sequence[range]) -> Tensor:
    """A view [batch, tiles down, tiles across, frames, rows, columns, heads, head_dim] of tiles, which may overlap."""
    area = tensor[:, :, rows[0].start : rows[-1].stop, columns[0].start : columns[-1].stop]
    return area.unfold(2, len(rows[0]), TILE_SIDE).unfold(3, len(columns[0]), TILE_SIDE).permute(0, 2, 3, 1, 6, 7, 4, 5)


def _attend_frames(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, sees_frames: Tensor, down: Axis, across: Axis, scale: float
) -> None:
    """Fill `out` for a few frames of queries. `sees_frames` is [their frames, the keys' frames]."""
    batch, _, _, _, heads, head_dim = q.shape
    runs = [[(run, axis.sees(run[0], q.device)) for run in _alike_tiles(axis)] for axis in (down, across)]
    for (rows, sees_rows), (columns, sees_columns) in itertools.product(*runs):
        mask = box_mask(sees_frames, sees_rows, sees_columns)
        tiles = max(1, CHUNK_ELEMENTS // (batch * heads * mask.shape[1] * max(mask.shape[0], 4 * head_dim)))
        wide = min(tiles, len(columns))
        tall = tiles // wide
        for top, left in itertools.product(range(0, len(rows), tall), range(0, len(columns), wide)):
            chunk = rows[top : top + tall], columns[left : left + wide]
            reach = list(map(down.reach, chunk[0])), list(map(across.reach, chunk[1]))
            queries, keys, values = _tiled(q, *chunk), _tiled(k, *reach), _tiled(v, *reach)
            attended = attend_under(mask, queries.flatten(0, 2), keys.flatten(0, 2), values.flatten(0, 2), scale)
            _tiled(out, *chunk).copy_(attended.view(queries.shape))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, linked: Sequence[Tensor], first_frame: int, window: Sequence[int], scale: float
) -> Tensor:
    """`linked` is the other k and v and the slots, or empty."""
    time, down, across = (Axis(size, side, not linked) for size, side in zip(k.shape[1:4], window, strict=True))
    out = empty_dense(q)
    for frames in pieces(range(q.shape[1]), min(TILE_FRAMES, window[0])):
        here, among_keys = as_slice(frames), range(first_frame + frames.start, first_frame + frames.stop)
        reach, sees = as_slice(time.reach(among_keys)), time.sees(among_keys, q.device)
        keys, values = k[:, reach], v[:, reach]
        if linked:
            linked_k, linked_v, slots = linked[0], linked[1], linked[2][here]
            repeated = (slots[:, :, None] == slots[:, None, :]).tril(-1).any(-1)
            live = (slots >= 0) & (slots < linked_k.shape[1]) & ~repeated
            own_row = torch.eye(len(slots), dtype=torch.bool, device=q.device)[:, :, None]
            sees = torch.cat([sees, (own_row & live).flatten(1)], 1)
            named = slots.flatten().clamp(0, linked_k.shape[1] - 1)
            keys, values = torch.cat([keys, linked_k[:, named]], 1), torch.cat([values, linked_v[:, named]], 1)
        _attend_frames(out[:, here], q[:, here], keys, values, sees, down, across, scale)
    return out


def shifted(q: Tensor, k: Tensor, v: Tensor, first_frame: int, window: Sequence[int], scale: float) -> Tensor:
    return _attend(q, k, v, (), first_frame, window, scale)


def joint(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plane_q: Tensor,
    plane_k: Tensor,
    plane_v: Tensor,
    frame_slots: Tensor,
    plane_slots: Tensor,
    window: Sequence[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    return (
        _attend(q, k, v, (plane_k, plane_v, frame_slots), 0, window, scale),
        _attend(plane_q, plane_k, plane_v, (k, v, plane_slots), 0, (1, *window[1:]), scale),
    )
