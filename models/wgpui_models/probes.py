"""One denoiser call or one decode on seeded inputs of a request's size, for tuning and comparing kernels.

A request here needs no prompt, start image or track.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import wgpui_kernels as kernels
from wgpui_models.families import Job, job_of
from wgpui_models.loading import LoadedModel
from wgpui_models.request import Request, settle
from wgpui_models.routing import splitting
from wgpui_models.spec import TRACK_FIELDS
from wgpui_models.synthetic import noise

NARROW = (torch.float16, torch.bfloat16)


def denoiser_call(loaded: LoadedModel, request: Request) -> Callable[[], Tensor]:
    inputs = _denoiser_inputs(loaded, request)
    return torch.no_grad()(lambda: _denoise(loaded, inputs))


def decode_call(loaded: LoadedModel, request: Request, latent_frames: int | None = None) -> Callable[[], Tensor]:
    """`latent_frames` shortens the clip, as to its family's `SHORT_DECODE`."""
    job = fitted_job(loaded, request)
    latents = _latents(loaded, job, latent_frames)
    return torch.no_grad()(lambda: _decode(loaded, job, latents))


def denoiser_truth(loaded: LoadedModel, request: Request) -> Tensor:
    """What `denoiser_call` gives when the stock model computes in fp32, on the same weights and inputs."""
    inputs = tree_map_only(Tensor, _widen, _denoiser_inputs(loaded, request))
    with stock_in_fp32():
        return _denoise(loaded, inputs)


def decode_truth(loaded: LoadedModel, request: Request, latent_frames: int | None = None) -> Tensor:
    """What `decode_call` gives when the stock model computes in fp32."""
    job = fitted_job(loaded, request)
    latents = _latents(loaded, job, latent_frames)
    with stock_in_fp32():
        return _decode(loaded, job, latents, torch.float32)


def fitted_job(loaded: LoadedModel, request: Request) -> Job:
    """The probes' job, with the model's plan made for its size and for the kernel family in force."""
    image = "unused" if loaded.spec.start_image == "required" else None
    no_track: dict[str, Any] = dict.fromkeys(TRACK_FIELDS)
    settled = settle(replace(request, prompt="unused", image=image, seed=0, **no_track), spec=loaded.spec).request
    loaded.adapt(settled)
    loaded.fit(replace(settled, image=request.image))
    return job_of(settled)


def _decode(loaded: LoadedModel, job: Job, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    loaded.tile_decoder(job)
    loaded.bring_decoder(job)
    return loaded.family.decode(loaded.pipe, job, latents, dtype)


def _denoise(loaded: LoadedModel, inputs: dict[str, Any]) -> Tensor:
    """The video's velocity and the sound's come back as one vector."""
    with splitting.use(loaded.plan.split):
        outputs = tree_leaves(loaded.pipe.transformer(**inputs, return_dict=False))
    return outputs[0] if len(outputs) == 1 else torch.cat([output.flatten() for output in outputs])


def _denoiser_inputs(loaded: LoadedModel, request: Request) -> dict[str, Any]:
    inputs = loaded.family.denoiser_inputs(loaded.pipe, fitted_job(loaded, request), bool(request.image))
    return tree_map_only(Tensor, lambda tensor: tensor.to(loaded.device), inputs)


def _latents(loaded: LoadedModel, job: Job, latent_frames: int | None) -> Tensor:
    shape = loaded.family.latent_shape(loaded.pipe, job)
    return noise(4, *shape)[:, :, :latent_frames].contiguous().to(loaded.device)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


class _WidenWeights(TorchFunctionMode):
    """Widens each weight as it is used: the model is left alone, and no fp32 copy of it has to fit in memory.

    Elementwise arithmetic needs no help, since it promotes to the activations' fp32. A cast down to 16 bits,
    which a model makes to suit its weights, is skipped.
    """

    LAYERS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "layer_norm", "rms_norm", "group_norm"})
    # Oobleck derives its filters and Snake's frequencies from weights alone, with no activation to promote them.
    LAYERS |= {"conv_transpose1d", "_weight_norm", "exp"}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self.LAYERS:
            return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        result = func(*args, **kwargs)
        if func is Tensor.to and args[0].dtype is torch.float32 and result.dtype in NARROW:
            return args[0].to(result.device)
        return result


@contextmanager
def stock_in_fp32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        with torch.no_grad(), kernels.use("stock"), _WidenWeights():
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
