import triton.language as tl

from wgpui_kernels.ops.tiles import sigmoid, size_free_jit


@size_free_jit
def head_norm(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one head of one token. With a gate this is the gated RMSNorm, and without one the L2 norm."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, in_token = row // heads, row % heads * WIDTH + column
    live = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + token * x_stride * UNIT + in_token, live, other=0.0).to(tl.float32)
    if gate_ptr is None:
        out = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] + eps)
    else:
        gate = tl.load(gate_ptr + token * gate_stride * UNIT + in_token, live, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + column, column < WIDTH, other=0.0).to(tl.float32)
        out = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * weight * gate * sigmoid(gate)
    tl.store(out_ptr + row.to(tl.int64) * WIDTH + column, out.to(out_ptr.dtype.element_ty), live)
