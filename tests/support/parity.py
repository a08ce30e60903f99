"""Holds a routed model to the accuracy rule, against its stock self."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.overrides import TorchFunctionMode

import wgpui_kernels as kernels
from support.kernel_checks import DEVICE
from wgpui_models import route, unroute

# Under `triton`, any of these means that a call went around the dispatch. Hand-written norms show by their root.
BYPASSES = {
    *("conv1d", "conv2d", "conv3d", "linear", "scaled_dot_product_attention", "softmax"),
    *("layer_norm", "rms_norm", "group_norm", "normalize", "rsqrt", "sqrt"),
}


@dataclass
class Work:
    model: torch.nn.Module
    run: Callable
    inputs: tuple

    def __call__(self):
        with torch.no_grad():
            return self.run(self.model, *self.inputs)

    def widened(self):
        model = torch.nn.Module.double(copy.deepcopy(self.model))
        for module in model.modules():  # stock casts these norms' inputs to fp32 whatever their weights are
            if type(module).__name__ == "FP32LayerNorm":
                module.float()
        return Work(model, self.run, tuple(x.double() if x.is_floating_point() else x for x in self.inputs))


def build(cls, dtype, **config):
    """Fresh weights hide faults: ones can be skipped, zero gates mute their branch, flat attention ignores RoPE."""
    torch.manual_seed(0)
    model = cls(**config).eval().requires_grad_(False)
    keep = set(cls._keep_in_fp32_modules or ())
    for name, parameter in model.named_parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        if {"norm_q", "query_norm"} & set(name.split(".")):
            parameter.mul_(2.5)
        if not keep & set(name.split(".")):
            parameter.data = parameter.data.to(dtype)
    return torch.nn.Module.to(model, DEVICE)


def noise(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def error(value, truth):
    assert value.shape == truth.shape
    return float((value.double() - truth.double()).norm() / truth.double().norm())


class TorchCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(getattr(function, "__name__", ""))
        return function(*args, **kwargs or {})


def check_parity(work, family, dtype, left_stock=()):
    truth, stock = work.widened()(), work()
    assert set(route(work.model).left_stock) == set(left_stock)
    with kernels.use(family), kernels.record() as log, TorchCalls() as torch_calls:
        ours = work()
    assert ours.dtype == stock.dtype
    assert error(ours, truth) <= (1e-4 if dtype == torch.float32 else 1.25 * error(stock, truth))
    assert {call.family for call in log.calls} == {family}
    unroute(work.model)
    assert torch.equal(work(), stock)
    return {call.op for call in log.calls}, torch_calls.names


def check_gradients_are_stocks(work):
    def gradient():
        x = work.inputs[0].clone().requires_grad_()
        return torch.autograd.grad(work.run(work.model, x, *work.inputs[1:]).square().sum(), x)[0]

    stock = gradient()
    route(work.model)
    assert error(gradient(), stock) < 1e-4
