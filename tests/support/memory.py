"""The most memory that a call's tensors hold at once, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ledger(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(value.untyped_storage()) for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)}
        for memory in (value.untyped_storage() for value in tree_leaves(result) if torch.is_tensor(value)):
            if id(memory) not in given and id(memory) not in self.live:
                self.live[id(memory)] = memory.nbytes()
                weakref.finalize(memory, self.live.pop, id(memory))
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(call):
    with Ledger() as ledger:
        call()
    return ledger.peak
