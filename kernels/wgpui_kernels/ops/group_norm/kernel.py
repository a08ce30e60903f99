"""GroupNorm in three steps: moments of runs of pixels, their sum for each group, and the norm itself."""

import triton.language as tl

from wgpui_kernels.ops.tiles import inside, sigmoid, size_free_jit


@size_free_jit
def group_norm_moments(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    pixels: tl.int64,
    runs: tl.int32,
    run_length: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each channel's mean and squared deviations over one run of a sample's pixels: [samples, runs, 2, CHANNELS]."""
    index = tl.program_id(0).to(tl.int64)
    first = index % runs * run_length
    count = tl.minimum(pixels - first, run_length).to(tl.int32)
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)
    tile = x_ptr + (index // runs * pixels + first) * CHANNELS + (row * CHANNELS + channel[None, :])
    live = channel < CHANNELS

    # Sums are taken about a rough mean: about zero, a large mean would cancel the variance's digits.
    x = tl.load(tile, (row < count) & live[None, :], other=0.0).to(tl.float32)
    pivot = tl.sum(x, 0) / tl.minimum(count, ROWS)
    sums, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, count, ROWS):
        mask = (start + row < count) & live[None, :]
        x = tl.where(mask, tl.load(tile, mask, other=0.0).to(tl.float32) - pivot[None, :], 0.0)
        sums += x
        squares += x * x
        tile += ROWS * CHANNELS
    total = tl.sum(sums, 0)
    results = moments_ptr + index * (2 * CHANNELS) + channel
    tl.store(results, pivot + total / count, live)
    tl.store(results + CHANNELS, tl.sum(squares, 0) - total * total / count, live)


@size_free_jit
def group_norm_statistics(
    moments_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    pixels: tl.int64,
    runs: tl.int32,
    run_length: tl.int32,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """One group's mean and reciprocal deviation, for each of its channels: [samples, 2, CHANNELS]."""
    GROUPS: tl.constexpr = CHANNELS // GROUP
    sample, member = (tl.program_id(0) // GROUPS).to(tl.int64), tl.arange(0, BLOCK)
    channel = tl.program_id(0) % GROUPS * GROUP + member
    run = tl.arange(0, RUNS)[:, None]
    tile = moments_ptr + (sample * runs + run) * (2 * CHANNELS) + channel[None, :]
    mean, variance = 0.0, 0.0
    for second_pass in tl.static_range(2):
        total = tl.zeros((RUNS, BLOCK), tl.float32)
        for start in range(0, runs, RUNS):
            mask = (start + run < runs) & (member < GROUP)[None, :]
            count = tl.minimum(pixels - (start + run).to(tl.int64) * run_length, run_length).to(tl.float32)
            offset = tl.where(mask, tl.load(tile + start * (2 * CHANNELS), mask, other=0.0) - mean, 0.0)
            if second_pass:
                total += tl.load(tile + start * (2 * CHANNELS) + CHANNELS, mask, other=0.0) + count * offset * offset
            else:
                total += count * offset
        if second_pass:
            variance = tl.sum(total) / (pixels * GROUP)
        else:
            mean = tl.sum(total) / (pixels * GROUP)
    results = statistics_ptr + sample * (2 * CHANNELS) + channel
    tl.store(results, mean, member < GROUP)
    tl.store(results + CHANNELS, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps), member < GROUP)


@size_free_jit
def group_norm(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    frames_per_sample: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """One program writes STEPS × ROWS pixels of one line, so that it reads the channels' four vectors only once."""
    across = tl.cdiv(out_width, STEPS * ROWS)
    line, first = tl.program_id(0) // across, tl.program_id(0) % across * (STEPS * ROWS)
    frame = (line // out_height).to(tl.int64)
    source = x_ptr + (frame * height + inside(line % out_height - top, height, MODE)) * width * CHANNELS
    target = out_ptr + line.to(tl.int64) * out_width * CHANNELS
    channel = tl.arange(0, BLOCK)[None, :]
    live = channel < CHANNELS
    statistics = statistics_ptr + frame // frames_per_sample * (2 * CHANNELS) + channel
    mean, factor = tl.load(statistics, live, other=0.0), tl.load(statistics + CHANNELS, live, other=0.0)
    if weight_ptr is not None:
        factor *= tl.load(weight_ptr + channel, live, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channel, live, other=0.0).to(tl.float32)
    for start in range(first, tl.minimum(first + STEPS * ROWS, out_width), ROWS):
        column = start + tl.arange(0, ROWS)[:, None]
        mask = (column < out_width) & live
        x = tl.load(source + inside(column - left, width, MODE).to(tl.int64) * CHANNELS + channel, mask, other=0.0)
        x = (x.to(tl.float32) - mean) * factor
        if bias_ptr is not None:
            x += bias
        if SILU:
            x *= sigmoid(x)
        tl.store(target + column.to(tl.int64) * CHANNELS + channel, x.to(out_ptr.dtype.element_ty), mask)
