"""The border that a norm writes around its output, since a tensor descriptor can pad a convolution only with zeros."""

from collections.abc import Sequence

from torch import Tensor

from wgpui_kernels.ops.layout import copy_rows_, empty_dense, require

NO_BORDER = (0, 0, 0, 0)  # top, bottom, left, right
MODES = ("replicate", "reflect")


def check_border(op: str, x: Tensor, border: Sequence[int], mode: str) -> None:
    if len(border) != 4 or min(border) < 0 or (any(border) and mode not in MODES):
        raise ValueError(f"{op}: cannot add a border of {border} with {mode!r}; the modes are {' and '.join(MODES)}")
    if any(border):
        require(x.ndim == 5, op, "a border needs [batch, frames, height, width, channels]", x=x)
        fits = mode != "reflect" or (max(border[:2]) < x.shape[2] and max(border[2:]) < x.shape[3])
        require(fits, op, "reflect needs more pixels than it pads", x=x)


def empty_bordered(x: Tensor, border: Sequence[int]) -> Tensor:
    if not any(border):
        return empty_dense(x)
    batch, frames, height, width, channels = x.shape
    return x.new_empty(batch, frames, height + sum(border[:2]), width + sum(border[2:]), channels)


def interior(out: Tensor, border: Sequence[int]) -> Tensor:
    top, bottom, left, right = border
    return out[:, :, top : out.shape[2] - bottom, left : out.shape[3] - right] if any(border) else out


def fill_border_(out: Tensor, border: Sequence[int], mode: str) -> Tensor:
    """From the interior, which is written already."""
    for axis, before, after in ((2, *border[:2]), (3, *border[2:])):
        for edge, outward, count in ((before, -1, before), (-1 - after, 1, after)):
            for step in range(outward, outward * (count + 1), outward):
                out.select(axis, edge + step).copy_(out.select(axis, edge - step if mode == "reflect" else edge))
    return out


def with_border(x: Tensor, border: Sequence[int], mode: str) -> Tensor:
    if not any(border):
        return x
    check_border("padding", x, border, mode)
    out = empty_bordered(x, border)
    copy_rows_(interior(out, border), x)
    return fill_border_(out, border, mode)
