"""LTX-Video, and what LTX-2 shares with it."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import transformers
from diffusers import (
    AutoencoderKLLTXVideo,
    FlowMatchEulerDiscreteScheduler,
    LTXConditionPipeline,
    LTXImageToVideoPipeline,
    LTXLatentUpsamplePipeline,
    LTXLatentUpsamplerModel,
    LTXPipeline,
    LTXVideoTransformer3DModel,
)
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition, linear_quadratic_schedule
from torch import Tensor

from wgpui_models.families import Component, Family, Job, Latents, Meter, Stages, as_video, sibling, tile_sides
from wgpui_models.pictures import Pictures
from wgpui_models.routing import ltx_vae
from wgpui_models.synthetic import PROMPT_TOKENS, noise, text_noise

BESIDE_THE_PIPELINE = ("latent_upsampler", "diffusion_decoder")
DECODE_NOISE, IMAGE_NOISE = 0.025, 0.025
DISTILLED_TIMESTEPS = [1000, 993, 987, 981, 975, 909, 725, 0.03]
# A strength under 1 skips the first timestep. The published list also ends in a 0, a step that changes nothing.
DISTILLED_REFINING: dict[str, Any] = {"timesteps": [1000, 909, 725, 421], "denoise_strength": 0.999}
GUIDED_REFINING: dict[str, Any] = {"num_inference_steps": 10, "denoise_strength": 0.4}
TONE_MAPPING = 0.6


class LtxBase(Family):
    """Its latents are in the decoder's own scale."""

    SHORT_MEETS_EVERY_SHAPE = False  # its early stages take many frames at once, and only then count as large
    DECODE_TIMESTEP: ClassVar[float] = 0.0

    @property
    def distilled(self) -> bool:
        return "steps" in self.spec.fixed

    def pipeline(self, pipeline_class: Any, parts: dict[str, Any]) -> Any:
        absent = {"tokenizer": None, "text_encoder": None}
        pipe = pipeline_class(
            **absent | {name: part for name, part in parts.items() if name not in BESIDE_THE_PIPELINE}
        )
        for name in parts.keys() & BESIDE_THE_PIPELINE:
            setattr(pipe, name, parts[name])
        return pipe

    @abstractmethod
    def seeded_text(self, pipe: Any, prompts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """What a synthetic model has for embeddings and their mask."""

    def encode_text(self, pipe: Any, job: Job, device: torch.device) -> dict[str, Tensor]:
        prompts = list(job.prompts.values())
        if pipe.text_encoder is None:
            embeddings, mask = self.seeded_text(pipe, prompts, device)
        else:  # one batch, so that a streamed encoder crosses the bus once
            embeddings, mask, *_ = pipe.encode_prompt(
                prompts, do_classifier_free_guidance=False, max_sequence_length=self.MAX_PROMPT_TOKENS, device=device
            )
        text = {}
        for row, sign in enumerate(job.prompts):
            text[f"{sign}prompt_embeds"] = embeddings[row : row + 1].to(pipe.transformer.dtype)
            text[f"{sign}prompt_attention_mask"] = mask[row : row + 1]
        return text

    def first_size(self, job: Job) -> dict[str, int]:
        shrink = 2 if has_two_stages(job) else 1
        return {"width": job.width // shrink, "height": job.height // shrink}

    def _decoder_inputs(self, vae: Any, latents: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        latents, conditioned = latents.to(dtype or vae.dtype), vae.config.timestep_conditioning
        return latents, latents.new_full((len(latents),), self.DECODE_TIMESTEP) if conditioned else None

    def decode(self, pipe: Any, job: Job, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with global_seed(job.seed, latents.device):  # 0.9.1's decoder adds noise of its own
            return pipe.vae.decode(*self._decoder_inputs(pipe.vae, latents, dtype), return_dict=False)[0]

    def decode_pieces(self, pipe: Any, job: Job, latents: Tensor) -> Iterator[Tensor]:
        vae = self.autoencoder(pipe, job)
        if vae.use_tiling or not ltx_vae.can_stream(vae.decoder):
            yield self.decode(pipe, job, latents)
            return
        with global_seed(job.seed, latents.device):
            yield from ltx_vae.decode_pieces(vae.decoder, *self._decoder_inputs(vae, latents, None))

    def decode_meter(self, pipe: Any, job: Job, latents: Tensor) -> Meter:
        """In frames. The last layer's output holds the pixels: the whole clip's at once, or a chunk's when routed."""
        model = self.autoencoder(pipe, job)
        frames = (latents.shape[2] - 1) * model.temporal_compression_ratio + 1
        per_frame = 3 * math.prod(map(sum, tile_sides(model, latents))) * model.spatial_compression_ratio**2
        return Meter(model.decoder.conv_out, frames, lambda pixels: pixels.numel() / per_frame)

    def video_inputs(self, pipe: Any, job: Job, has_image: bool) -> dict[str, Any]:
        _, channels, frames, height, width = self.latent_shape(pipe, job)
        timestep = torch.full((1,), 500.0)
        if has_image:
            timestep = timestep.repeat(1, frames * height * width)
            timestep[:, : height * width] = 0  # the start frame is clean
        video = noise(1, 1, frames * height * width, channels).to(pipe.transformer.dtype)
        return {"hidden_states": video, "timestep": timestep, "num_frames": frames, "height": height, "width": width}


class LtxVideo(LtxBase):
    COMPONENTS: ClassVar = {
        "text_encoder": Component("encoder", transformers.T5EncoderModel),
        "transformer": Component("denoiser", LTXVideoTransformer3DModel),
        "vae": Component("vae", AutoencoderKLLTXVideo),
        "latent_upsampler": Component("vae", LTXLatentUpsamplerModel),
    }
    MAX_PROMPT_TOKENS = 256
    TEXT_PARAMETERS = 4_760_000_000
    DECODE_TIMESTEP = 0.05

    def assemble(self, parts: dict[str, Any], dtype: torch.dtype) -> Any:
        return self.pipeline(LTXConditionPipeline, {"scheduler": FlowMatchEulerDiscreteScheduler()} | parts)

    def seeded_text(self, pipe: Any, prompts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        embeddings = text_noise(prompts, self.MAX_PROMPT_TOKENS, pipe.transformer.config.caption_channels)
        mask = torch.arange(self.MAX_PROMPT_TOKENS).repeat(len(prompts), 1) < PROMPT_TOKENS
        return embeddings.to(device), mask.to(device)

    def denoise(self, pipe: Any, job: Job, text: dict[str, Tensor], source: Pictures | None, stages: Stages) -> Latents:
        given = source or Pictures()
        arguments: dict[str, Any] = text | job.sampling(stages) | {"frame_rate": self.spec.fps}
        with global_seed(job.seed, text["prompt_embeds"].device):  # a stochastic scheduler is given no generator
            if pipe.scheduler.config.get("use_dynamic_shifting"):
                older = sibling(pipe, LTXPipeline if given.first is None else LTXImageToVideoPipeline)
                image = {} if given.first is None else {"image": given.first}
                latents = older(**arguments, **image).frames.mT.reshape(self.latent_shape(pipe, job))
            else:
                latents = self._in_stages(pipe, job, given, arguments, stages)
        vae = pipe.vae
        mean, deviation = (row.to(latents).view(-1, 1, 1, 1) for row in (vae.latents_mean, vae.latents_std))
        latents = latents * deviation / vae.config.scaling_factor + mean
        if vae.config.timestep_conditioning:  # this decoder takes the last step of denoising
            latents = latents.lerp(
                torch.randn(latents.shape, generator=arguments["generator"]).to(latents), DECODE_NOISE
            )
        return Latents(latents)

    def steps(self, pipe: Any, job: Job) -> int:
        return len(self._timesteps(job))

    def _timesteps(self, job: Job) -> list[float]:
        """A redrawn video starts at its strength."""
        every = DISTILLED_TIMESTEPS if self.distilled else (1000 * linear_quadratic_schedule(job.steps)).tolist()
        if job.video_strength is None:
            return every
        start = 1000 * job.video_strength
        return [start, *(timestep for timestep in every if timestep < start - 1)]

    def _in_stages(self, pipe: Any, job: Job, given: Pictures, arguments: dict[str, Any], stages: Stages) -> Tensor:
        arguments = arguments | {"image_cond_noise_scale": 0.0 if self.distilled else IMAGE_NOISE}
        ends = {0: given.first, job.frames - 1: given.last} if given.last else {0: given.first}
        if given.first is not None:
            arguments["conditions"] = [LTXVideoCondition(image, frame_index=at) for at, image in ends.items()]
        first: dict[str, Any] = {"timesteps": self._timesteps(job)} if self.distilled or job.video_strength else {}
        if given.video is not None and job.video_strength:
            video: Any = as_video(given.video)
            first["conditions"] = LTXVideoCondition(video=video, strength=1 - job.video_strength)
        latents = pipe(**arguments | self.first_size(job) | first).frames
        if not has_two_stages(job):
            return latents
        stages.begin("upsample", 1)
        matching = {"adain_factor": 1.0, "tone_map_compression_ratio": TONE_MAPPING} if self.distilled else {}
        upsample: Any = LTXLatentUpsamplePipeline(pipe.vae, pipe.latent_upsampler)
        size = {"width": job.width, "height": job.height}
        latents = upsample(latents=latents, **size, **matching, output_type="latent").frames
        stages.require_finite("The latent upsampler", latents)
        refining, steps = (DISTILLED_REFINING, 3) if self.distilled else (GUIDED_REFINING, 4)
        stages.begin("refine", steps)
        return pipe(**arguments | refining, latents=latents).frames

    def denoiser_inputs(self, pipe: Any, job: Job, has_image: bool) -> dict[str, Any]:
        embeddings, mask = self.seeded_text(pipe, [""], torch.device("cpu"))
        scale = pipe.vae.spatial_compression_ratio
        return self.video_inputs(pipe, job, has_image) | {
            "encoder_hidden_states": embeddings.to(pipe.transformer.dtype),
            "encoder_attention_mask": mask,
            "rope_interpolation_scale": (pipe.vae.temporal_compression_ratio / self.spec.fps, scale, scale),
        }


def has_two_stages(job: Job) -> bool:
    return job.options.get("stages") == "2"


@contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


FAMILY = LtxVideo
