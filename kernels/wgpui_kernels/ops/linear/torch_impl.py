import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import tf32_switches

APPROXIMATIONS = {"tanh": "tanh", "erf": "none"}  # each form of GELU, by PyTorch's name for it


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str) -> Tensor:
    out = F.linear(x, weight, bias)
    return F.gelu(out, approximate=APPROXIMATIONS[gelu]) if gelu else out


def native(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str) -> Tensor:
    if gelu == "tanh" and x.is_cuda:  # cuBLAS's epilogue is the tanh form; the CPU's is not
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True).view(
            *x.shape[:-1], -1
        )
    return gelu_(F.linear(x, weight, bias), gelu)


def gelu_(x: Tensor, form: str) -> Tensor:
    return torch.ops.aten.gelu_(x, approximate=APPROXIMATIONS[form]) if form else x


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.device.type != "cpu" and tf32_switches()[0]
