import triton.language as tl

from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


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
    x *= tl.rsqrt(tl.sum(x * x, 1) * (1.0 / CHANNELS) + eps)[:, None]
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + channel, channel < CHANNELS, other=0.0).to(tl.float32)[None, :]
    if scale_ptr is not None:
        entry = (pixel // pixels_per_batch)[:, None] * CHANNELS + channel[None, :]
        x *= 1.0 + tl.load(scale_ptr + entry, mask, other=0.0).to(tl.float32)
        x += tl.load(shift_ptr + entry, mask, other=0.0).to(tl.float32)
    if SILU:
        x *= sigmoid(x)
    tl.store(out_ptr + offsets, x.to(out_ptr.dtype.element_ty), mask)
