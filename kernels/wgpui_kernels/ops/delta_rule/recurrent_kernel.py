import triton.language as tl

from wgpui_kernels.ops.delta_rule.token_math import gates, inverse_length
from wgpui_kernels.ops.sequence_tiles import sequence_span
from wgpui_kernels.ops.tiles import size_free_jit


@size_free_jit
def recurrent_delta_rule(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_stride: tl.int64,
    k_stride: tl.int64,
    v_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    shared_by: tl.int32,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A state's columns don't meet, so one program takes COLUMNS of one head through a whole sequence."""
    GROUPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    matrix = tl.program_id(0) // GROUPS
    sequence, head = matrix // heads, matrix % heads
    start, length, _ = sequence_span(offsets_ptr, sequence, tokens, 1)
    row, column = tl.arange(0, KEY_BLOCK), tl.program_id(0) % GROUPS * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = row < KEY_DIM, column < VALUE_DIM
    key_part, value_part = head // shared_by * KEY_DIM + row, head * VALUE_DIM + column
    cells = state_ptr + (matrix.to(tl.int64) * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    state = tl.load(cells, in_key[:, None] & in_value[None, :], other=0.0)

    for position in range(length):
        token = start + position
        q = tl.load(q_ptr + token * q_stride * UNIT + key_part, in_key, other=0.0).to(tl.float32)
        k = tl.load(k_ptr + token * k_stride * UNIT + key_part, in_key, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + token * v_stride * UNIT + value_part, in_value, other=0.0).to(tl.float32)
        a, b = tl.load(a_ptr + token * a_stride + head), tl.load(b_ptr + token * b_stride + head)
        g, beta = gates(a, b, a_log_ptr + head, dt_bias_ptr + head)
        key = (k * inverse_length(k, 0))[:, None]
        state *= tl.exp(g)
        state += key * (beta * (v - tl.sum(state * key, 0)))[None, :]
        out = tl.sum(state * q[:, None], 0) * (inverse_length(q, 0) * KEY_DIM**-0.5)
        tl.store(out_ptr + token * heads * VALUE_DIM + value_part, out.to(out_ptr.dtype.element_ty), in_value)
    tl.store(cells, state, in_key[:, None] & in_value[None, :])
