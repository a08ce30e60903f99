"""A linear layer, or a range of its outputs, with GELU as an optional epilogue."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wgpui_kernels.declaration import Args, Case, Cost, Draw, Op, dtype_of, nbytes, part
from wgpui_kernels.dispatch import entry_point, run_outside
from wgpui_kernels.ops.layout import require
from wgpui_kernels.ops.linear import torch_impl

LARGE_ROWS = 2048


def _case(batch: int, tokens: int, k: int, n: int, *, gelu: str = "", biased: bool = True) -> Case:
    def build(draw: Draw, grow: int) -> Args:
        return draw(batch, tokens + grow, k), draw(n, k, scale=k**-0.5), draw(n) if biased else None, gelu

    return build


def _cost(x: Tensor, outputs: int) -> Cost:
    rows, inputs = x.numel() // x.shape[-1], x.shape[-1]
    return Cost(2 * rows * inputs * outputs, nbytes(x) + (rows + inputs) * outputs * x.element_size())


def _shrink(share: float, x: Tensor, *rest: Any) -> Args:
    rows = x.reshape(-1, x.shape[-1])
    return rows[: part(len(rows), share)], *rest


def _describe(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str) -> str:
    return f"{weight.shape[1]} → {len(weight)}" + {"": "", "tanh": ", GELU", "erf": ", exact GELU"}[gelu]


def _check(x: Tensor, weight: Tensor, *rest: Any) -> None:
    require(x.shape[-1] == weight.shape[1], "linear", "x is as wide as the layer's input", x=x, weight=weight)


LINEAR = Op(
    name="linear",
    summary="The matrix products of projections and feed-forward layers.",
    reference=torch_impl.reference,
    native=torch_impl.native,
    check=_check,
    blank=lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
    constants=lambda x, weight, bias, gelu: (*weight.shape, dtype_of(bias), gelu, torch_impl.uses_tf32(x)),
    describe=_describe,
    large=lambda x, *_: x.numel() >= LARGE_ROWS * x.shape[-1],
    cost=lambda x, weight, *_: _cost(x, len(weight)),
    shrink=_shrink,
    cases={
        "one row": _case(1, 1, 64, 96),
        "a row past the tile, GELU": _case(1, 129, 96, 160, gelu="tanh"),
        "a row short of the tile, no bias": _case(1, 127, 72, 264, biased=False),
        "more than one group of tiles": _case(3, 383, 32, 136),
        "odd widths, GELU": _case(2, 9, 37, 19, gelu="tanh"),
        "GELU, no bias": _case(1, 5, 32, 48, gelu="tanh", biased=False),
        "exact GELU, no bias": _case(2, 9, 32, 136, gelu="erf", biased=False),
    },
    benchmarks={
        "Wan 1.3B projection": _case(1, 32_760, 1536, 1536),
        "Wan 1.3B feed-forward in": _case(1, 32_760, 1536, 8960, gelu="tanh"),
        "Wan 1.3B feed-forward out": _case(1, 32_760, 8960, 1536),
        "Kandinsky Lite feed-forward in": _case(1, 47_616, 1792, 7168, gelu="erf", biased=False),
    },
    families={"triton": f"{__name__}.host"},
)
_call = entry_point(LINEAR)


def _is_plain(layer: nn.Module, x: Tensor) -> bool:
    """Whether calling the layer would do nothing but multiply by a weight that is at hand."""
    if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    # Offloading replaces `forward` on the instance; removing it leaves the class's own method there.
    if getattr(layer.forward, "__func__", None) is not nn.Linear.forward:
        return False
    return _is_at_hand(layer.weight, x)


def _is_at_hand(weight: Tensor, x: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype == x.dtype and weight.device == x.device


def _outside(x: Tensor, outputs: int, run: Callable[[], Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return run()
    return run_outside("linear", "the layer is wrapped, quantised or offloaded", _cost(x, outputs), x.device, run)


def linear(
    x: Tensor, layer: nn.Module, *, gelu: bool | Literal["tanh", "erf"] = False, outputs: slice | None = None
) -> Tensor:
    """`layer(x)[..., outputs]`, then GELU, for which True is the tanh form. The result is the caller's to overwrite."""
    form = "tanh" if gelu is True else gelu or ""
    if form and form not in torch_impl.APPROXIMATIONS:
        raise ValueError(f"linear: gelu is True, False, 'tanh' or 'erf', but it is {gelu!r}")
    if _is_plain(layer, x):
        assert isinstance(layer, nn.Linear)
        weight: Tensor = layer.weight
        bias: Tensor | None = layer.bias
        if outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        return _call(x, weight, bias, form)

    def call_layer() -> Tensor:
        out = layer(x) if outputs is None else layer(x)[..., outputs]
        return torch_impl.gelu_(out.clone() if layer._forward_hooks else out, form)  # a hook may have kept the output

    return _outside(x, getattr(layer, "out_features", 0), call_layer)


def linear_by_weight(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for use inside a layer's own forward, where its hooks have run."""
    if _is_at_hand(weight, x):
        return _call(x, weight, bias, "")
    return _outside(x, len(weight), lambda: F.linear(x, weight, bias))
