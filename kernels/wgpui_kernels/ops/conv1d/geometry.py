"""The shapes of a 1-D convolution, and the layout of its filter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import ceil_div


def pack_filter(weight: Tensor) -> Tensor:
    """A Conv1d weight as [1, out, taps, in], which cuDNN also reads without a copy."""
    return weight.detach().transpose(1, 2).contiguous()[None]


def pack_transposed(weight: Tensor, stride: int) -> Tensor:
    """A ConvTranspose1d weight as [stride, out, taps, in]: a short, ordinary filter for each phase of the output."""
    whole_taps = F.pad(weight.detach(), (0, -weight.shape[2] % stride))
    return whole_taps.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 2, 0).contiguous()


def transposed_options(size: int, stride: int, padding: int) -> dict[str, tuple[int, int]]:
    """The `padding` and `trim` with which `pack_transposed`'s filters give ConvTranspose1d's result."""
    taps = ceil_div(size, stride)
    return {"padding": (taps - 1, taps - 1), "trim": (padding, padding + taps * stride - size)}


class Call(NamedTuple):
    """The op's arguments: see `conv1d`."""

    x: Tensor
    filters: Tensor
    bias: Tensor | None
    residual: Tensor | None
    alpha: Tensor | None
    beta: Tensor | None
    logscale: bool
    padding: Sequence[int]
    stride: int
    dilation: int
    trim: Sequence[int]

    @property
    def positions(self) -> int:
        """Where the filters are applied. Each gives a sample for every phase."""
        reach = self.dilation * (self.filters.shape[2] - 1)
        return (self.x.shape[1] + sum(self.padding) - reach - 1) // self.stride + 1

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return len(self.x), self.positions * len(self.filters) - sum(self.trim), self.filters.shape[1]
