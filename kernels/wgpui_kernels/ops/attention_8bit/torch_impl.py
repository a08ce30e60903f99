from collections.abc import Callable
from typing import Any

from torch import Tensor

from wgpui_kernels.ops.attention import torch_impl as attention
from wgpui_kernels.ops.layout import empty_dense
from wgpui_kernels.ops.rms_norm_rope import torch_impl as norm_rope


def rotated(*args: Any, turn_: Callable[..., None] = norm_rope.native) -> tuple[Tensor, Tensor]:
    """A call's queries and keys, normalised and rotated."""
    q, k, _, q_weight, k_weight, cos, *rest = args
    if q_weight is not None or cos is not None:
        q, k = empty_dense(q).copy_(q), empty_dense(k).copy_(k)
        for heads, weight in ((q, q_weight), (k, k_weight)):
            turn_(heads, weight, cos, *rest, "none" if weight is None else "rms")
    return q, k


def reference(*args: Any) -> Tensor:
    q, k = rotated(*args, turn_=norm_rope.reference)
    return attention.reference(q, k, args[2], None, False, -1, q.shape[3] ** -0.5)


def native(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    across_heads: bool,
    interleaved: bool,
) -> Tensor:
    q, k = rotated(q, k, v, q_weight, k_weight, cos, sin, eps, across_heads, interleaved)
    return attention.native(q, k, v, None, False, -1, q.shape[3] ** -0.5)
