import triton
import triton.language as tl

from wgpui_kernels.ops.sequence_tiles import block_span
from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


@triton.jit
def _inputs(
    columns: tl.tensor, position: tl.tensor, length: tl.tensor, stride: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(columns + position * stride, live & (position >= 0) & (position < length), other=0.0)


@size_free_jit
def causal_conv1d(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    x_stride: tl.int64,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """ROWS covers the taps, so a sequence's first block alone reads the state, and can then overwrite it."""
    GROUPS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    sequence, start, length, first = block_span(offsets_ptr, tl.program_id(0) // GROUPS, sequences, tokens, ROWS)
    channel = tl.program_id(0) % GROUPS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position, live = first + tl.arange(0, ROWS)[:, None], channel < CHANNELS
    stride = x_stride * UNIT
    columns, weights = x_ptr + start * stride + channel, weight_ptr + channel * TAPS + TAPS - 1

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for back in tl.static_range(TAPS):
        weight = tl.load(weights - back, live, other=0.0).to(tl.float32)
        total += _inputs(columns, position - back, length, stride, live).to(tl.float32) * weight
    if first == 0:
        state_end = state_ptr + (sequence.to(tl.int64) * CHANNELS + channel + 1) * KEPT
        for back in tl.static_range(1, TAPS):
            earlier = tl.load(state_end + position - back, live & (position < back), other=0.0)
            total += earlier.to(tl.float32) * tl.load(weights - back, live, other=0.0).to(tl.float32)
        place = tl.arange(0, KEPT_BLOCK)[:, None] - KEPT
        source = length + place
        carried = tl.load(state_end + source, live & (source < 0), other=0.0)
        last = tl.where(source < 0, carried, _inputs(columns, source, length, stride, live))
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state_end + place, last, live & (place < 0))
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, live, other=0.0).to(tl.float32)
    out = (total * sigmoid(total)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (start + position) * CHANNELS + channel, out, live & (position < length))
