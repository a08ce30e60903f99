"""Which keys a run of queries sees along one axis, and attention under a box of such runs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN compiles a kernel for each shape, and a clip's edges make dozens.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Axis(NamedTuple):
    size: int
    window: int
    shifted: bool  # at an edge the window moves inward; otherwise it is cut off

    def start(self, query: int) -> int:
        start = query - self.window // 2
        return max(0, min(start, self.size - self.window)) if self.shifted else start

    def reach(self, queries: range) -> range:
        """The keys that any of the queries sees."""
        return range(max(0, self.start(queries[0])), min(self.start(queries[-1]) + self.window, self.size))

    def sees(self, queries: range, device: torch.device) -> Tensor:
        """A boolean [queries, reach]."""
        keys, first = self.reach(queries), queries.start - self.window // 2
        starts = torch.arange(first, first + len(queries), device=device)
        if self.shifted:
            starts.clamp_(0, self.size - self.window)
        offsets = torch.arange(keys.start, keys.stop, device=device) - starts[:, None]
        return (offsets >= 0) & (offsets < self.window)


def pieces(whole: range, length: int) -> list[range]:
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def as_slice(places: range) -> slice:
    return slice(places.start, places.stop)


def box_mask(frames: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[queries, keys] of a box, from those of its three axes."""
    mask = frames[:, None, None, :, None, None] & rows[:, None, None, :, None] & columns[:, None, None, :]
    return mask.flatten(3).flatten(0, 2)


def attend_under(mask: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """q, k, v and the result are [batch, frames, rows, columns, heads, head_dim]."""
    queries, keys, values = (tensor.contiguous().flatten(1, 3).transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(BACKENDS):
        attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=scale)
    return attended.transpose(1, 2).view(q.shape)
