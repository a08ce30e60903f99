"""Linear layers whose weights stay in fp8 or in GGUF's blocks, and are widened for each call."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IN_A_BLOCK = re.compile(r"(?:blocks?|layers)\.\d+\.")
ALL = slice(None)


class QuantisedLinear(nn.Linear):
    """`weight` holds each row's bytes as int8, which `.to(dtype)`, `model.dtype`, peft and T5's casts all pass over.

    A new layer takes the bias of the one that it replaces, and has its weight on the meta device.
    """

    def __init__(self, like: nn.Linear, row_bytes: int) -> None:
        super().__init__(like.in_features, like.out_features, bias=False, device="meta")
        self.weight = frozen(torch.empty(like.out_features, row_bytes, dtype=torch.int8, device="meta"))
        self.bias = like.bias
        self.train(like.training)

    def widened(self, dtype: torch.dtype, rows: slice | Tensor = ALL) -> Tensor:
        """A fresh copy of these rows of the true weight."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.widened(input.dtype), self.bias)


class Fp8Linear(QuantisedLinear):
    """The true weight is `fp8` times `scale`, which has no rows at all, one, or one for each output."""

    def __init__(self, like: nn.Linear, kind: torch.dtype = torch.float8_e4m3fn, scales: int = 1) -> None:
        super().__init__(like, like.in_features)
        self.kind = kind
        # With no dimensions, a scale would be rounded to the weight's dtype before the product.
        self.scale = frozen(torch.empty(scales, 1, dtype=torch.float32, device="meta")) if scales else None

    @property
    def fp8(self) -> Tensor:
        return self.weight.view(self.kind)

    def widened(self, dtype: torch.dtype, rows: slice | Tensor = ALL) -> Tensor:
        weight = self.weight[rows].view(self.kind).to(dtype)
        if self.scale is None:
            return weight
        return weight.mul_(self.scale if len(self.scale) == 1 else self.scale[rows])

    def hold(self, weight: Tensor, home: torch.device) -> None:
        """Round `weight` to fp8, with one scale for it all."""
        largest = torch.finfo(self.kind).max
        scale = (weight.abs().amax().float() / largest).clamp_(min=torch.finfo(torch.float32).tiny).view(1, 1)
        self.weight = frozen((weight / scale).clamp_(-largest, largest).to(self.kind).view(torch.int8).to(home))
        self.scale = frozen(scale.to(home))


class GgufLinear(QuantisedLinear):
    def __init__(self, like: nn.Linear, kind: str, row_bytes: int) -> None:
        super().__init__(like, row_bytes)
        self.kind = kind

    def widened(self, dtype: torch.dtype, rows: slice | Tensor = ALL) -> Tensor:
        return dequantised(self.weight[rows], self.kind).to(dtype)


def dequantised(rows: Tensor, kind: str) -> Tensor:
    """Rows of bytes in one of GGUF's formats, such as Q4_K, to rows of fp16."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    number = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[number]
    return dequantize_functions[number](rows.view(torch.uint8).reshape(-1, size), values, size).reshape(len(rows), -1)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """The names of the modules that `from_pretrained(dtype=dtype)` spares. transformers does so only for fp16."""
    if dtype != torch.float16 and hasattr(model, "_keep_in_fp32_modules_strict"):
        return set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def quantisable(model: nn.Module, dtype: torch.dtype) -> dict[str, nn.Linear]:
    """The layers of the repeated blocks. The rest are small, sensitive, and asked for the model's dtype."""
    spared = kept_in_fp32(model, dtype)
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and IN_A_BLOCK.search(name) and spared.isdisjoint(name.split("."))
    }


def hold_in_fp8(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    """Put an `Fp8Linear` in the place of each quantisable layer. One with no weights yet waits for `hold`."""
    for name, layer in quantisable(model, dtype).items():
        model.set_submodule(name, held := Fp8Linear(layer))
        if not layer.weight.is_meta:
            held.hold(layer.weight.detach(), layer.weight.device)
    return model
