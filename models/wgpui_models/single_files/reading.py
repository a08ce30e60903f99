"""Fill a model from a file's tensors, one at a time, so that no second copy of the weights is ever held."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from wgpui_models import quantised
from wgpui_models.quantised import Fp8Linear, GgufLinear, QuantisedLinear
from wgpui_models.single_files.headers import Entry, Header

FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
DTYPES = FP8 | {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES |= {"I64": torch.int64, "I32": torch.int32}  # a LoRA's alpha
CHUNK = 2**24  # values that are converted at once
WINDOW = 2**30  # Linux refuses one private mapping that is larger than the memory
CPU = torch.device("cpu")


class File:
    def __init__(self, header: Header) -> None:
        self.header, self._windows = header, dict[int, np.ndarray]()

    @cached_property
    def _spans(self) -> dict[int, tuple[int, int]]:
        """Each window reaches from the first tensor that starts in it to the end of the last."""
        spans: dict[int, tuple[int, int]] = {}
        for entry in self.header.entries.values():
            start, end = spans.get(entry.start // WINDOW, (entry.start, 0))
            spans[entry.start // WINDOW] = min(start, entry.start), max(end, entry.start + entry.size)
        return spans

    def mapped(self, entry: Entry) -> Tensor:
        """The bytes, which the system reads when they are used and can drop again."""
        start, end = self._spans[window := entry.start // WINDOW]
        if window not in self._windows:
            self._windows[window] = np.memmap(self.header.path, np.int8, "c", start, end - start)
        return torch.from_numpy(self._windows[window][entry.start - start :][: entry.size])

    def read(self, start: int, size: int) -> Tensor:
        return torch.from_numpy(np.fromfile(self.header.path, np.int8, size, offset=start))


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Its true values are those stored, times `scale`, plus `shift`."""

    file: File
    key: str
    scale: "Stored | None" = None
    shift: float = 0

    @property
    def entry(self) -> Entry:
        return self.file.header.entries[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def is_usable_as(self, dtype: torch.dtype) -> bool:
        plain = self.scale is None and not self.shift
        return plain and DTYPES.get(self.entry.dtype) == dtype and self.entry.start % dtype.itemsize == 0

    def packed(self, home: torch.device) -> Tensor:
        entry = self.entry
        return self.file.mapped(entry) if home == CPU else self.file.read(entry.start, entry.size).to(home)

    def values(self, dtype: torch.dtype, home: torch.device = CPU) -> Tensor:
        if self.is_usable_as(dtype):
            return self.packed(home).view(dtype).view(self.shape)
        return self.copy(dtype, home)

    def copy(self, dtype: torch.dtype, home: torch.device = CPU) -> Tensor:
        """Read, not mapped: mapped pages would count beside the copy."""
        entry, rows = self.entry, self.shape[0] if len(self.shape) > 1 else 1
        out = torch.empty(rows, entry.elements // rows, dtype=dtype, device=home)
        if out.is_meta:
            return out.view(self.shape)
        scale = self.scale.copy(torch.float32, home).view(-1, 1).expand(rows, 1) if self.scale else None
        row_bytes, step = entry.size // rows, max(CHUNK // out.shape[1], 1)
        for first in range(0, rows, step):
            part = out[first : first + step]
            chunk = self.file.read(entry.start + first * row_bytes, len(part) * row_bytes).view(len(part), -1).to(home)
            chunk = (
                chunk.view(DTYPES[entry.dtype]) if entry.dtype in DTYPES else quantised.dequantised(chunk, entry.dtype)
            )
            if scale is not None:
                chunk = chunk.float() * scale[first : first + step]
            part.copy_(chunk.float() + self.shift if self.shift else chunk)
        return out.view(self.shape)


def tensors_of(header: Header) -> dict[str, Stored]:
    file = File(header)
    return {key: Stored(file, key) for key in header.entries}


def slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The key, the owner, the attribute and the tensor of all that a file has to supply. A tied weight comes once."""
    seen = set()
    for key, tensor in model.state_dict(keep_vars=True).items():
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        if id(tensor) not in seen and not (isinstance(owner, Fp8Linear) and name == "scale"):
            seen.add(id(tensor))
            yield key, owner, name, tensor


def check(model: nn.Module, stored: Mapping[str, Stored]) -> None:
    """Raises ValueError unless each of the model's weights is there, in its shape."""
    shapes = {key: tuple(tensor.shape) for key, _, _, tensor in slots(model)}
    if missing := sorted(shapes.keys() - stored.keys()):
        raise ValueError(f"it lacks {len(missing)} of the model's weights, such as {missing[0]}")
    for key, shape in shapes.items():
        found = stored[key]
        # GGUF drops sides of 1, and some of its writers merge a fifth dimension into the fourth.
        sides = [[side for side in sides if side != 1] for sides in (shape, found.shape)]
        if sides[0] != sides[1] and (len(shape) < 5 or math.prod(shape) != found.entry.elements):
            raise ValueError(f"its {found.key} has the shape {list(found.shape)}, and the model needs {list(shape)}")


def keep_quantised(model: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype) -> None:
    """Give a skeleton the layers that hold the file's fp8 and GGUF weights as they are."""
    for name, layer in quantised.quantisable(model, dtype).items():
        weight = stored[f"{name}.weight"]
        if (kind := weight.entry.dtype) in FP8:
            model.set_submodule(name, Fp8Linear(layer, FP8[kind], weight.scale.entry.elements if weight.scale else 0))
        elif kind not in DTYPES:
            model.set_submodule(name, GgufLinear(layer, kind, weight.entry.size // layer.out_features))


def _is_packed(owner: nn.Module, name: str, weight: Stored) -> bool:
    """Whether the layer takes the file's bytes. An `Fp8Linear` may instead be waiting for wider weights to round."""
    return name == "weight" and (
        isinstance(owner, GgufLinear) or (isinstance(owner, Fp8Linear) and weight.entry.dtype in FP8)
    )


def copied_bytes(model: nn.Module, stored: Mapping[str, Stored]) -> int:
    """What `fill` cannot leave mapped from the file."""
    return sum(
        tensor.nbytes
        for key, owner, name, tensor in slots(model)
        if not (_is_packed(owner, name, stored[key]) or stored[key].is_usable_as(tensor.dtype))
    )


def fill(model: nn.Module, stored: Mapping[str, Stored], device: torch.device, home: torch.device) -> None:
    """Give a skeleton its weights, on `home`. Rounding to fp8 is done on `device`."""
    for key, owner, name, blank in list(slots(model)):
        weight = stored[key]
        if not (isinstance(owner, QuantisedLinear) and name == "weight"):
            values = weight.values(blank.dtype, home).view(blank.shape)
            setattr(owner, name, quantised.frozen(values) if isinstance(blank, nn.Parameter) else values)
        elif _is_packed(owner, name, weight):
            owner.weight = quantised.frozen(weight.packed(home).view(blank.shape))
            if isinstance(owner, Fp8Linear) and weight.scale:
                owner.scale = quantised.frozen(weight.scale.copy(torch.float32, home).view(-1, 1))
        else:
            assert isinstance(owner, Fp8Linear)
            owner.hold(weight.copy(torch.float32, device).view(blank.shape), home)
