"""Channels-last conv3d and conv2d, which read their own padding, temporal history and upsampling."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from wgpui_kernels.declaration import Args, Cost, Op, dtype_of, nbytes, part
from wgpui_kernels.dispatch import entry_point
from wgpui_kernels.ops.conv import cases, torch_impl
from wgpui_kernels.ops.conv.checks import check
from wgpui_kernels.ops.conv.geometry import fold_upsampling, output_size, pack_filter

__all__ = ["conv", "fold_upsampling", "pack_filter"]

LARGE_PIXELS = 8000
MIN_SCRATCH_ROWS = 8


def _output_shape(x: Tensor, filters: Tensor, *rest: Any) -> tuple[int, ...]:
    _, _, _, padding, stride, _, upsample, _ = rest
    return len(x), *output_size(x, filters, padding, stride, upsample), filters.shape[1]


def _constants(x: Tensor, filters: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Hashable, ...]:
    _, _, _, stride, mode, upsample, relu = rest
    return *filters.shape, dtype_of(bias), *stride, mode, upsample, relu, torch_impl.uses_tf32(x)


def _describe(x: Tensor, filters: Tensor, *rest: Any) -> str:
    _, _, _, _, stride, mode, upsample, relu = rest
    features = {"strided": max(stride) > 1, mode: mode != "zeros", "upsampling": upsample, "ReLU": relu}
    size = f"{x.shape[-1]} → {filters.shape[1]}, {'×'.join(map(str, filters.shape[2:5]))}"
    return ", ".join([size, *(name for name, present in features.items() if present)])


def _cost(x: Tensor, filters: Tensor, *rest: Any) -> Cost:
    """Counts the products that are made: taps on temporal padding are skipped."""
    _, history, residual, padding, stride, *_ = rest
    batch, frames, height, width, c_out = _output_shape(x, filters, *rest)
    starts = [frame * stride[0] - padding[0] for frame in range(frames)]
    taps_t = sum(min(start + filters.shape[2], x.shape[1]) - max(start, -len(history)) for start in starts)
    per_frame = batch * height * width * c_out
    written = frames * per_frame * x.element_size()
    return Cost(2 * per_frame * taps_t * math.prod(filters.shape[3:]), nbytes(x, filters, residual, *history) + written)


def _shrink(share: float, x: Tensor, filters: Tensor, *rest: Any) -> Args:
    bias, history, residual, *options = rest
    rows = max(part(x.shape[2], share), MIN_SCRATCH_ROWS)
    height, new_height = (_output_shape(whole, filters, *rest)[2] for whole in (x, x[:, :, :rows]))
    if residual is not None:
        residual = residual[:, :, : new_height * residual.shape[2] // height]
    return x[:, :, :rows], filters, bias, tuple(frame[:, :, :rows] for frame in history), residual, *options


CONV = Op(
    name="conv",
    summary="The VAE's 3-D and 2-D convolutions, with their padding, history, upsampling and residual.",
    reference=torch_impl.reference,
    native=torch_impl.native,
    check=check,
    blank=lambda x, *rest: x.new_empty(_output_shape(x, *rest)),
    constants=_constants,
    describe=_describe,
    large=lambda *args: math.prod(_output_shape(*args)[1:4]) >= LARGE_PIXELS,
    cost=_cost,
    shrink=_shrink,
    cases=cases.CASES,
    benchmarks=cases.BENCHMARKS,
    families={"triton": f"{__name__}.host"},
)
_call = entry_point(CONV)


def conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: Sequence[int] = (0, 0, 0, 0, 0, 0),
    stride: Sequence[int] = (1, 1, 1),
    mode: str = "zeros",
    history: Sequence[Tensor] = (),
    upsample: bool = False,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Convolve x [batch, frames, height, width, channels] with `pack_filter(weight)`; add bias and residual; then ReLU.

    padding   (before, after) for time, height and width. `mode` fills height and width; time is filled with zeros.
    history   up to two single frames that came before x, oldest first. They take the place of temporal padding.
    upsample  read x as if doubled in height and width, for a 3×3 filter padded by 1. See `fold_upsampling`.
    residual  the output's shape; one of half its height or width is read as if doubled.
    """
    return _call(x, filters, bias, history, residual, padding, stride, mode, upsample, relu)
