"""One denoiser call or one decode on seeded inputs of a request's size, for tuning and comparing kernels.

A request here needs no prompt, start image or track.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from wgpui_models.families import Job, job_of
from wgpui_models.loading import LoadedModel
from wgpui_models.request import Request, settle
from wgpui_models.routing import splitting
from wgpui_models.spec import TRACK_FIELDS
from wgpui_models.synthetic import noise
from wgpui_models.widening import stock_in_fp32, widen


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
    inputs = tree_map_only(Tensor, widen, _denoiser_inputs(loaded, request))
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
