"""Repacked convolution filters, kept for as long as the weight they came from."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# Keyed by the weight's memory: offloading, `.to()` and loading all replace it, and the copy goes with it.
_packed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def packed(weight: Tensor, pack: Callable[[Tensor], Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return pack(weight)
    memory = weight.untyped_storage()
    copies: dict[Hashable, tuple[int, Tensor]] = _packed.get(memory) or {}
    key, version = (pack, weight.storage_offset(), weight.shape), 0 if weight.is_inference() else weight._version
    if key in copies and copies[key][0] == version:
        return copies[key][1]
    filters = pack(weight)
    if filters.untyped_storage() is not memory:  # a view would keep its own key alive
        _packed[memory] = copies | {key: (version, filters)}
    return filters


def forget(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            _packed.pop(module.weight.untyped_storage(), None)
