"""Repacked convolution filters, kept for as long as the weight they came from stays as it is."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

Pack = Callable[[Tensor], Tensor]


class _Copy(NamedTuple):
    pack: Pack
    filters: Tensor
    checksum: Tensor  # of the weight. Its version would miss writes through `.data`, which is how LoRAs are merged.


# Keyed by the weight's memory: offloading and `.to()` replace it, and the copy goes with it.
_copies: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _checksum(weight: Tensor) -> Tensor:
    return weight.detach().sum(dtype=torch.promote_types(weight.dtype, torch.float32))


def _place(weight: Tensor) -> Hashable:
    """Several weights may share one block of memory."""
    return weight.storage_offset(), weight.shape


def packed(weight: Tensor, pack: Pack) -> Tensor:
    if torch.compiler.is_compiling():
        return pack(weight)
    memory = weight.untyped_storage()
    copies: dict[Hashable, _Copy] = _copies.get(memory) or {}
    if (copy := copies.get(_place(weight))) and copy.pack is pack:
        return copy.filters
    filters = pack(weight)
    if filters.untyped_storage() is not memory:  # a view would keep its own key alive
        _copies[memory] = copies | {_place(weight): _Copy(pack, filters, _checksum(weight))}
    return filters


def _packed_weights(model: nn.Module) -> Iterator[tuple[Tensor, dict[Hashable, _Copy]]]:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            copies = _copies.get(module.weight.untyped_storage()) or {}
            if _place(module.weight) in copies:
                yield module.weight, copies


def drop_changed(model: nn.Module) -> None:
    """Call this at the start of each clip: it reads every weight once, and waits for the GPU."""
    if torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    checks = [
        (weight, copies, _checksum(weight) == copies[_place(weight)].checksum)
        for weight, copies in _packed_weights(model)
    ]
    for weight, copies, unchanged in checks:
        if not unchanged:
            copies.pop(_place(weight), None)


def forget(model: nn.Module) -> None:
    for weight, copies in list(_packed_weights(model)):
        copies.pop(_place(weight), None)
