"""What differs between model families. Each module here is one `Family`, named by its catalog rows."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from PIL.Image import Image
from torch import Tensor

from wgpui_models.placement import Role
from wgpui_models.spec import ModelSpec


@dataclass(frozen=True)
class Component:
    """A part with weights. Its class is fixed here, never taken from the model's files."""

    role: Role
    model_class: Any
    fp32: bool = False


@dataclass(frozen=True)
class Job:
    """A settled request, with no value left out."""

    prompt: str
    negative_prompt: str
    width: int
    height: int
    frames: int
    steps: int
    guidance: float
    seed: int


class Family(Protocol):
    COMPONENTS: Mapping[str, Component]
    MAX_PROMPT_TOKENS: int

    def assemble(self, spec: ModelSpec, parts: dict[str, Any], dtype: torch.dtype) -> Any:
        """The pipeline. A synthetic model brings only the parts in `spec.architecture`."""

    def working_bytes(self, spec: ModelSpec, job: Job) -> tuple[int, int]:
        """An estimate of the VRAM above the weights that denoising and decoding take."""

    def encode_text(self, pipe: Any, job: Job, device: torch.device) -> dict[str, Tensor]:
        """The pipeline arguments that stand for the prompts."""

    def denoise(
        self, pipe: Any, job: Job, text: dict[str, Tensor], image: Image | None, after_step: Callable[..., Any]
    ) -> Tensor:
        """Run the pipeline as far as the latents. `after_step` is its `callback_on_step_end`."""

    def decode(self, pipe: Any, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Latents to [B, 3, T, H, W] in -1 to 1, fed to the VAE in `dtype` or else the decoder's own."""

    def decoder_calls(self, pipe: Any, latents: Tensor) -> int:
        """How many times `decode` will call `pipe.vae.decoder`."""

    def reset(self, pipe: Any) -> None:
        """Drop what an interrupted run left behind."""

    def latent_shape(self, pipe: Any, job: Job) -> tuple[int, ...]:
        """[B, C, T, H, W]."""

    def denoiser_inputs(self, pipe: Any, job: Job, has_image: bool) -> dict[str, Tensor]:
        """Seeded arguments of one `pipe.transformer` call: activations in its dtype, the timestep in fp32."""


def family_of(spec: ModelSpec) -> Family:
    return cast(Family, importlib.import_module(f"{__name__}.{spec.family}"))
