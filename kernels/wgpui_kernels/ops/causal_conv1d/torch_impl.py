import torch
import torch.nn.functional as F
from torch import Tensor

from wgpui_kernels.ops.layout import empty_dense
from wgpui_kernels.ops.sequences import spans


def native(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, offsets: Tensor | None) -> Tensor:
    out, (channels, taps), kept = empty_dense(x), weight.shape, state.shape[2]
    filters, bias = weight.to(x.dtype).unsqueeze(1), None if bias is None else bias.to(x.dtype)
    for states, tokens in spans(x, offsets):
        inputs = torch.cat([state[states], x[:, tokens].mT], 2)
        state[states] = inputs[..., -kept:]
        mixed = F.conv1d(inputs, filters, bias, groups=channels)[..., kept - taps + 1 :]
        torch.ops.aten.silu.out(mixed.mT, out=out[:, tokens])
    return out
