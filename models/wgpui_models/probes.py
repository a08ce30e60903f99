"""One denoiser call or one decode on seeded inputs of a request's size, for tuning and comparing kernels.

A request here needs no prompt and no start image.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import wgpui_kernels as kernels
from wgpui_models.families import Job
from wgpui_models.loading import LoadedModel, job_of
from wgpui_models.request import Request, settle
from wgpui_models.synthetic import noise


def denoiser_call(loaded: LoadedModel, request: Request) -> Callable[[], Tensor]:
    inputs = _denoiser_inputs(loaded, request)
    return torch.no_grad()(lambda: loaded.pipe.transformer(**inputs, return_dict=False)[0])


def decode_call(loaded: LoadedModel, request: Request, latent_frames: int | None = None) -> Callable[[], Tensor]:
    """`latent_frames` shortens the clip. Three meet every shape that a longer decode does."""
    latents = _latents(loaded, request, latent_frames)
    return torch.no_grad()(lambda: loaded.family.decode(loaded.pipe, latents))


def denoiser_truth(loaded: LoadedModel, request: Request) -> Tensor:
    """What `denoiser_call` gives when the stock model computes in fp32, on the same weights and inputs."""
    inputs = {name: _widen(value) for name, value in _denoiser_inputs(loaded, request).items()}
    with _stock_in_fp32():
        return loaded.pipe.transformer(**inputs, return_dict=False)[0]


def decode_truth(loaded: LoadedModel, request: Request, latent_frames: int | None = None) -> Tensor:
    """What `decode_call` gives when the stock model computes in fp32."""
    latents = _latents(loaded, request, latent_frames)
    with _stock_in_fp32():
        return loaded.family.decode(loaded.pipe, latents, torch.float32)


def _fitted_job(loaded: LoadedModel, request: Request) -> Job:
    image = "unused" if loaded.spec.start_image == "required" else None
    job = job_of(settle(replace(request, prompt="unused", image=image), spec=loaded.spec).request)
    loaded.fit(job)
    return job


def _denoiser_inputs(loaded: LoadedModel, request: Request) -> dict[str, Tensor]:
    inputs = loaded.family.denoiser_inputs(loaded.pipe, _fitted_job(loaded, request), bool(request.image))
    return {name: tensor.to(loaded.device) for name, tensor in inputs.items()}


def _latents(loaded: LoadedModel, request: Request, latent_frames: int | None) -> Tensor:
    shape = loaded.family.latent_shape(loaded.pipe, _fitted_job(loaded, request))
    return noise(4, *shape)[:, :, :latent_frames].contiguous().to(loaded.device)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


class _WidenWeights(TorchFunctionMode):
    """Widens each weight as it is used: the model is left alone, and no fp32 copy of it has to fit in memory.

    Elementwise arithmetic needs no help, since it promotes to the activations' fp32.
    """

    LAYERS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "layer_norm", "rms_norm", "group_norm"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self.LAYERS:
            return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        return func(*args, **kwargs)


@contextmanager
def _stock_in_fp32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        with torch.no_grad(), kernels.use("stock"), _WidenWeights():
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
