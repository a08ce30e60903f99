"""What makes a call of `conv` valid."""

from collections.abc import Sequence

from torch import Tensor

from wgpui_kernels.ops.conv.geometry import is_folded, output_size
from wgpui_kernels.ops.layout import require

PAD_MODES = ("zeros", "replicate", "reflect")
MAX_HISTORY = 2


def check(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    history: Sequence[Tensor],
    residual: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    mode: str,
    upsample: bool,
    relu: bool,
) -> None:
    fits = x.ndim == 5 and filters.ndim == 6 and x.shape[4] == filters.shape[5] and x.dtype == filters.dtype
    require(
        fits, "conv", "x is channels-last, and matches the packed filter's channels and dtype", x=x, filters=filters
    )
    require(bias is None or bias.shape == filters.shape[1:2], "conv", "bias is [out]", filters=filters, bias=bias)
    if mode not in PAD_MODES or len(padding) != 6 or min(padding) < 0 or len(stride) != 3 or min(stride) < 1:
        raise ValueError(f"conv: cannot pad by {padding} with {mode!r} and stride by {stride}")
    if mode == "reflect" and not upsample:
        require(
            max(padding[2:4]) < x.shape[2] and max(padding[4:]) < x.shape[3],
            "conv",
            "reflect needs more pixels than it pads",
            x=x,
        )
    if upsample or len(filters) != 1:
        fits = filters.shape[3:5] == ((2, 2) if is_folded(filters) else (3, 3)) and len(filters) in (1, 4)
        fits = fits and upsample and tuple(padding[2:]) == (1, 1, 1, 1) and tuple(stride[1:]) == (1, 1)
        require(fits, "conv", "upsampling takes a 3×3 or folded filter, padded by 1 and not strided", filters=filters)
    if len(history) > min(MAX_HISTORY, padding[0], filters.shape[2] - 1):
        raise ValueError(
            f"conv: {len(history)} frames of history are more than the padding, the filter or {MAX_HISTORY} allow"
        )
    for frame in history:
        fits = frame.shape == (len(x), 1, *x.shape[2:]) and frame.dtype == x.dtype
        require(fits, "conv", "history holds single frames like x's", x=x, frame=frame)
    frames, height, width = output_size(x, filters, padding, stride, upsample)
    require(min(frames, height, width) > 0, "conv", "the padded input covers the filter", x=x, filters=filters)
    if residual is not None:
        fits = residual.ndim == 5 and (*residual.shape[:2], residual.shape[4]) == (len(x), frames, filters.shape[1])
        fits = (
            fits
            and height in (residual.shape[2], 2 * residual.shape[2])
            and width in (residual.shape[3], 2 * residual.shape[3])
        )
        require(
            fits and residual.dtype == x.dtype,
            "conv",
            "residual is like the output, or half as high or wide",
            x=x,
            residual=residual,
        )
