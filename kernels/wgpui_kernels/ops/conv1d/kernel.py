"""conv1d as an implicit matrix product: a tile of positions times one of filters, summed over taps and channels."""

import triton
import triton.language as tl

from wgpui_kernels.ops.snake_math import apply_snake, snake_factors
from wgpui_kernels.ops.tiles import multiply_add, size_free_jit


@triton.jit
def _finish(
    total: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    place: tl.tuple,
    LOGSCALE: tl.constexpr,
) -> None:
    has_residual, out_channel, offsets, mask = place
    if bias_ptr is not None:
        total += tl.load(bias_ptr + out_channel).to(tl.float32)
    if has_residual:
        total += tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)
    if alpha_ptr is not None:
        frequency, height = snake_factors(alpha_ptr, beta_ptr, out_channel, out_channel >= 0, LOGSCALE)
        total = apply_snake(total, frequency, height)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), mask)


@size_free_jit
def conv1d(
    x: tl.tensor,
    filters: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    in_samples: tl.int32,
    positions: tl.int32,
    out_samples: tl.int32,
    taps: tl.int32,
    stride: tl.int32,
    dilation: tl.int32,
    pad: tl.int32,
    trim: tl.int32,
    has_residual: tl.int32,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    PHASES: tl.constexpr,
    LOGSCALE: tl.constexpr,
    TF32: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A position's PHASES × C_OUT results are that many neighbouring samples, so a transposed filter needs no more.

    Taps and dilation are not constants: a vocoder has nine mixes of them at each width, and they share one binary.
    """
    N: tl.constexpr = PHASES * C_OUT
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    DEPTH_TILES: tl.constexpr = (C_IN + BLOCK_K - 1) // BLOCK_K
    first_column, tile = tl.program_id(0) % COLUMN_TILES * BLOCK_N, tl.program_id(0) // COLUMN_TILES
    tiles = tl.cdiv(positions, BLOCK_M)
    batch, first = tile // tiles, tile % tiles * BLOCK_M
    position, column = first + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(taps * DEPTH_TILES):
        tap, depth = step // DEPTH_TILES, step % DEPTH_TILES * BLOCK_K
        if DESCRIPTORS:  # what lies outside the tensor reads as zero, which is the padding
            samples = x.load([batch, first + tap * dilation - pad, depth]).reshape(BLOCK_M, BLOCK_K)
            weights = filters.load([tap, first_column, depth]).reshape(BLOCK_N, BLOCK_K)
        else:
            sample = (position * stride + (tap * dilation - pad))[:, None]
            channel = depth + tl.arange(0, BLOCK_K)[None, :]
            present = (sample >= 0) & (sample < in_samples) & (channel < C_IN)
            samples = tl.load(x + (batch.to(tl.int64) * in_samples + sample) * C_IN + channel, present, other=0.0)
            rows = (tl.minimum(column, N - 1) * taps + tap)[:, None]
            weights = tl.load(filters + rows * C_IN + channel, channel < C_IN, other=0.0)
        total = multiply_add(samples, weights.T, total, TF32)

    column = column[None, :]
    out_channel, out_sample = column % C_OUT, (position * PHASES - trim)[:, None]
    offsets = (batch.to(tl.int64) * out_samples + out_sample) * C_OUT + column
    if PHASES > 1:
        out_sample += column // C_OUT
    mask = (out_sample >= 0) & (out_sample < out_samples) & (column < N)
    place = has_residual, out_channel, offsets, mask
    _finish(total, bias_ptr, residual_ptr, alpha_ptr, beta_ptr, out_ptr, place, LOGSCALE)


@size_free_jit
def narrow_conv1d(
    x_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    in_samples: tl.int32,
    out_samples: tl.int32,
    taps: tl.int32,
    dilation: tl.int32,
    pad: tl.int32,
    has_residual: tl.int32,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    LOGSCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """To mono or stereo. All taps are columns of one product, which are shifted and added, so x is read only once."""
    whole = BLOCK_M - (taps - 1) * dilation  # outputs that have all their samples in the tile
    tiles = tl.cdiv(out_samples, whole)
    batch, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * whole
    row, column, channel = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    sample, tap = first + row - pad, column // C_OUT
    present = (sample >= 0) & (sample < in_samples) & (channel < C_IN)
    samples = tl.load(x_ptr + (batch * in_samples + sample) * C_IN + channel, present, other=0.0)
    filters = filters_ptr + (column % C_OUT * taps + tap)[:, None] * C_IN + channel
    weights = tl.load(filters, (tap < taps)[:, None] & (channel < C_IN), other=0.0)
    shifted = tl.gather(tl.dot(samples, weights.T), tl.minimum(row + tap[None, :] * dilation, BLOCK_M - 1), 0)
    total = tl.sum(tl.where((tap < taps)[None, :], shifted, 0.0).reshape(BLOCK_M, BLOCK_N // C_OUT, C_OUT), 1)
    out_channel, mask = tl.arange(0, C_OUT)[None, :], (row < whole) & (first + row < out_samples)
    offsets = (batch * out_samples + first + row) * C_OUT + out_channel
    place = has_residual, out_channel, offsets, mask
    _finish(total, bias_ptr, residual_ptr, alpha_ptr, beta_ptr, out_ptr, place, LOGSCALE)
