import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import tf32_switches


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    out = F.linear(x, weight, bias)
    return F.gelu(out, approximate="tanh") if gelu else out


def native(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if gelu and bias is not None and x.is_cuda:  # cuBLAS's epilogue is the tanh form; the CPU's is not
        return torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True).view(
            *x.shape[:-1], -1
        )
    out = F.linear(x, weight, bias)
    return gelu_(out) if gelu else out


def gelu_(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_(x, approximate="tanh")


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.device.type != "cpu" and tf32_switches()[0]
