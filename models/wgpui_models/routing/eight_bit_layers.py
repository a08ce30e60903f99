"""A denoiser's layers in 8 bits, while a call under precision `fast` has selected them.

A weight is rounded afresh at each use, which costs a long clip about 1%. So no copy takes memory or goes stale.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wgpui_kernels.dispatch import is_rehearsing
from wgpui_kernels.ops.attention import attention
from wgpui_kernels.ops.attention_8bit import attention_8bit
from wgpui_kernels.ops.linear import EVERY, is_bare, linear_by_weight, weights_at_hand
from wgpui_kernels.ops.linear.eight_bit import UNIT, linear_8bit
from wgpui_kernels.ops.linear.torch_impl import APPROXIMATIONS
from wgpui_kernels.ops.modulated_norm import norm_8bit
from wgpui_kernels.ops.quantise import Rows, quantise_rows
from wgpui_kernels.ops.rms_norm_rope import rms_norm_rope_
from wgpui_kernels.timing import median_ms
from wgpui_models.quantised import Fp8Linear


@dataclass
class Measurements:
    """Each selected layer runs both ways, and hands on its exact result."""

    squares: dict[str, Tensor] = field(default_factory=dict)  # by layer: of the difference and of the exact result
    attention_ms: list[float] | None = None  # of the first layer, in 8 bits and exact

    def compare(self, name: str, rounded: Tensor, exact: Tensor) -> Tensor:
        lengths = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in (rounded.sub_(exact), exact)]
        self.squares[name] = self.squares.get(name, 0) + torch.stack(lengths).double().square()
        return exact


@dataclass(frozen=True, eq=False)
class Selection:
    """The layers in 8 bits, with their names."""

    kind: torch.dtype
    linears: dict[nn.Module, str]
    attention: dict[nn.Module, str]  # by the layers that project for it
    norms: set[nn.Module]
    measurements: Measurements | None = None


current: Selection | None = None


@contextmanager
def use(selection: Selection | None) -> Iterator[None]:
    global current
    before, current = current, selection
    try:
        yield
    finally:
        current = before


def normalise(x: Tensor, add: Any, **options: Any) -> Any:
    """As `modulated_norm` or `gated_add_norm`. The norm carries its own rounding to the layers that read it."""
    assert current is not None
    *outputs, values, scales = norm_8bit(x, add, current.kind, **options)
    vars(outputs[-1])["rounding"] = outputs[-1]._version, Rows(values, scales)
    return outputs[0] if add is None else tuple(outputs)


def _rounded(x: Tensor, kind: torch.dtype, gelu: str) -> Rows:
    carried = vars(x).get("rounding")
    return carried[1] if carried and carried[0] == x._version else quantise_rows(x, kind, gelu)


def _rounded_weight(layer: Any, like: Tensor, outputs: slice | None, kind: torch.dtype) -> tuple[Rows, Any] | None:
    """With the bias. An fp8 checkpoint's is used as it is."""
    if type(layer) is Fp8Linear and layer.kind == kind and is_bare(layer) and layer.weight.device == like.device:
        rows = outputs or EVERY
        scales = like.new_ones(1, 1, dtype=torch.float32) if layer.scale is None else layer.scale.float()
        weight = Rows(layer.fp8[rows], scales.expand(layer.out_features, 1)[rows].contiguous())
        return weight, None if layer.bias is None else layer.bias[rows]
    weights = weights_at_hand(layer, like, outputs)
    return weights and (quantise_rows(weights[0], kind), weights[1])


def product(layer: nn.Module, base: nn.Module, like: Tensor, outputs: slice | None) -> Callable[..., Tensor] | None:
    """`base(x)[..., outputs]` as a function of x and of a GELU to come first. `base` is `layer` without its LoRAs.

    None where the layer is not selected, or has to be called as it is.
    """
    selection = current
    if selection is None or layer not in selection.linears:
        return None
    found = _rounded_weight(base, like, outputs, selection.kind)
    if found is None or len(found[0].values) % UNIT:
        return None

    def multiply(x: Tensor, gelu: str = "") -> Tensor:
        out = linear_8bit(_rounded(x, selection.kind, gelu), *found, x.dtype)
        if selection.measurements is None or is_rehearsing():
            return out
        weights: Any = weights_at_hand(base, x, outputs)
        exact = linear_by_weight(F.gelu(x, approximate=APPROXIMATIONS[gelu]) if gelu else x, *weights)
        return selection.measurements.compare(selection.linears[layer], out, exact)

    return multiply


def attend(key_layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *operands: Tensor | None, **options: Any) -> Tensor:
    """As `attention_8bit`, but it may overwrite q and k where it is given their norms."""
    assert current is not None
    measurements, out = current.measurements, attention_8bit(q, k, v, *operands, **options)
    if measurements is None or is_rehearsing():
        return out

    def exactly() -> Tensor:
        for heads, weight in zip((q, k), operands[:2], strict=False):
            across_heads = weight is not None and len(weight) != q.shape[3]
            rms_norm_rope_(heads, weight, *operands[2:], across_heads=across_heads, **options)
        return attention(q, k, v)

    exact = measurements.compare(current.attention[key_layer], out, exactly())
    if q.is_cuda and measurements.attention_ms is None:
        measurements.attention_ms = median_ms(
            [lambda: attention_8bit(q, k, v, *operands, **options), exactly], q.device
        )
    return exact
