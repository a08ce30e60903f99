# Tuples grow as Triton unrolls a loop, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

import triton.language as tl

from wgpui_kernels.ops.snake_math import apply_snake, snake_factors
from wgpui_kernels.ops.tiles import size_free_jit


@size_free_jit
def snake(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    samples: tl.int64,
    batch_stride: tl.int64,
    sample_stride: tl.int64,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    LOGSCALE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """x and out have the same strides, and may be the same tensor."""
    tiles = tl.cdiv(samples, ROWS).to(tl.int32)
    batch, first = tl.program_id(0) // tiles, (tl.program_id(0) % tiles).to(tl.int64) * ROWS
    sample, channel = first + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets = (batch * batch_stride + sample * sample_stride) * UNIT + channel
    mask = (sample < samples) & (channel < CHANNELS)
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    frequency, height = snake_factors(alpha_ptr, beta_ptr, channel, channel < CHANNELS, LOGSCALE)
    tl.store(out_ptr + offsets, apply_snake(x, frequency, height).to(out_ptr.dtype.element_ty), mask)


@size_free_jit
def anti_aliased_snake(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    up_ptr: tl.tensor,
    down_ptr: tl.tensor,
    samples: tl.int32,
    units: tl.int32,
    UNIT: tl.constexpr,
    LOGSCALE: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Each lane takes RUN samples of one channel, so that the doubled signal never leaves its registers.

    Step m makes the doubled signal's samples 2m + 1 and 2m + 2 from x[m - 2] to x[m + 3]. Output i needs steps i - 3
    to i + 2. The width is not a constant: a vocoder has a dozen, and so much unrolled code is slow to compile.
    """
    channels = units * UNIT
    tiles = tl.cdiv(tl.cdiv(samples, RUN).to(tl.int64) * channels, LANES).to(tl.int32)
    lane = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    first, channel = lane // channels * RUN, lane % channels
    start = (tl.program_id(0) // tiles).to(tl.int64) * samples * channels + channel
    frequency, height = snake_factors(alpha_ptr, beta_ptr, channel, channel < channels, LOGSCALE)
    up, down, x = (), (), ()
    for tap in tl.static_range(12):
        up += (2 * tl.load(up_ptr + tap).to(tl.float32),)
        down += (tl.load(down_ptr + tap).to(tl.float32),)
    for index in tl.static_range(RUN + 10):  # all before the first store, which loads could not pass
        sample = tl.minimum(tl.maximum(first + (index - 5), 0), samples - 1)
        x += (tl.load(x_ptr + start + sample.to(tl.int64) * channels).to(tl.float32),)

    doubled = ()
    for step in tl.static_range(RUN + 5):
        odd, even = up[10] * x[step], up[11] * x[step]
        for tap in tl.static_range(1, 6):
            odd += up[10 - 2 * tap] * x[step + tap]
            even += up[11 - 2 * tap] * x[step + tap]
        odd, even = apply_snake(odd, frequency, height), apply_snake(even, frequency, height)
        if step >= 3:  # past its end, the doubled signal repeats its last sample
            odd = tl.where(first + (step - 3) < samples, odd, doubled[2 * step - 1])
            even = tl.where(first + (step - 2) < samples, even, odd)
        doubled += (odd, even)
        if step == 2:  # and before its start, its first
            padded = ()
            for index in tl.static_range(6):
                padded += (tl.where(first == 0, even, doubled[index]),)
            doubled = padded
        if step >= 5:
            total = down[0] * doubled[2 * step - 10]
            for tap in tl.static_range(1, 12):
                total += down[tap] * doubled[2 * step - 10 + tap]
            sample = first + (step - 5)
            target = out_ptr + start + sample.to(tl.int64) * channels
            tl.store(target, total.to(out_ptr.dtype.element_ty), sample < samples)
