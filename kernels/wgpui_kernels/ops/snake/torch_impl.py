import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-9
TAPS = 12  # of both anti-aliasing filters


def reference(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool) -> Tensor:
    if logscale:
        alpha, beta = alpha.exp(), beta.exp()
    return (x + torch.sin(x * alpha).square() * (1 / (beta + EPS))).to(x.dtype)


def reference_in_place(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool) -> None:
    x.copy_(reference(x, alpha, beta, logscale))


def _into(out: Tensor, x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool) -> Tensor:
    if logscale:
        alpha, beta = alpha.exp(), beta.exp()
    return torch.addcmul(x, (x * alpha).sin_().square_(), (beta + EPS).reciprocal_(), out=out)


def native(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool) -> Tensor:
    return _into(x.new_empty(x.shape), x, alpha, beta, logscale)


def native_in_place(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool) -> None:
    _into(x, x, alpha, beta, logscale)


def _doubled(x: Tensor, up: Tensor) -> Tensor:
    """From [batch, samples, channels] to [batch, channels, 2 × samples]."""
    channels, edge = x.shape[2], TAPS // 2 - 1
    padded = F.pad(x.transpose(1, 2).contiguous(), (edge, edge), "replicate")
    wide = F.conv_transpose1d(padded, (2 * up).to(x.dtype).expand(channels, 1, TAPS), stride=2, groups=channels)
    return wide[..., 3 * edge : -3 * edge]


def _halved(x: Tensor, down: Tensor) -> Tensor:
    channels = x.shape[1]
    padded = F.pad(x, (TAPS // 2 - 1, TAPS // 2), "replicate")
    return F.conv1d(padded, down.to(x.dtype).expand(channels, 1, TAPS), stride=2, groups=channels).transpose(1, 2)


def smooth_reference(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool, up: Tensor, down: Tensor) -> Tensor:
    return _halved(reference(_doubled(x, up), alpha[:, None], beta[:, None], logscale), down)


def smooth_native(x: Tensor, alpha: Tensor, beta: Tensor, logscale: bool, up: Tensor, down: Tensor) -> Tensor:
    return _halved(native(_doubled(x, up), alpha[:, None], beta[:, None], logscale), down).contiguous()
