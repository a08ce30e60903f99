import triton
import triton.language as tl

from wgpui_kernels.ops.tiles import inside, sigmoid, size_free_jit


@triton.jit
def _normalise(
    x: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    clip: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    """x holds a pixel in each row, and `clip` says which entry of the batch each is from."""
    channel = tl.arange(0, x.shape[1])
    x *= tl.rsqrt(tl.sum(x * x, 1) * (1.0 / CHANNELS) + eps)[:, None]
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + channel, channel < CHANNELS, other=0.0).to(tl.float32)[None, :]
    if scale_ptr is not None:
        entry = clip * CHANNELS + channel[None, :]
        x *= 1.0 + tl.load(scale_ptr + entry, mask, other=0.0).to(tl.float32)
        x += tl.load(shift_ptr + entry, mask, other=0.0).to(tl.float32)
    if SILU:
        x *= sigmoid(x)
    return x


@size_free_jit
def channel_norm(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    pixels: tl.int64,
    pixels_per_batch: tl.int64,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, BLOCK)
    mask = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    offsets = pixel[:, None] * CHANNELS + channel[None, :]
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    x = _normalise(x, weight_ptr, scale_ptr, shift_ptr, (pixel // pixels_per_batch)[:, None], mask, eps, CHANNELS, SILU)
    tl.store(out_ptr + offsets, x.to(out_ptr.dtype.element_ty), mask)


@size_free_jit
def bordered_channel_norm(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    frames: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program stays within one line of the output, so that no pixel needs a division of its own."""
    across = tl.cdiv(out_width, ROWS)
    line, column = tl.program_id(0) // across, tl.program_id(0) % across * ROWS + tl.arange(0, ROWS)[:, None]
    frame, channel = line // out_height, tl.arange(0, BLOCK)[None, :]
    source = x_ptr + (frame.to(tl.int64) * height + inside(line % out_height - top, height, MODE)) * width * CHANNELS
    mask = (column < out_width) & (channel < CHANNELS)
    x = tl.load(source + inside(column - left, width, MODE).to(tl.int64) * CHANNELS + channel, mask, other=0.0)
    clip = (frame // frames).to(tl.int64)
    x = _normalise(x.to(tl.float32), weight_ptr, scale_ptr, shift_ptr, clip, channel < CHANNELS, eps, CHANNELS, SILU)
    target = out_ptr + (line.to(tl.int64) * out_width + column) * CHANNELS + channel
    tl.store(target, x.to(out_ptr.dtype.element_ty), mask)
