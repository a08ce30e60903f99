import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127, FP8: 448}
SMALLEST_SCALE = 1e-18


def quantised(x: Tensor, gelu: str, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    if gelu:
        x = F.gelu(x, approximate="tanh" if gelu == "tanh" else "none")
    largest = torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True).float()
    scales = largest.div_(LARGEST[kind]).clamp_(min=SMALLEST_SCALE)
    values = x / scales
    return (values if kind == FP8 else values.round_()).to(kind).contiguous(), scales
