"""Wan 2.1 and 2.2."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from PIL.Image import Image
from torch import Tensor

from wgpui_models.families import Component, Job
from wgpui_models.spec import ModelSpec
from wgpui_models.synthetic import noise

COMPONENTS = {
    "text_encoder": Component("encoder", transformers.UMT5EncoderModel),
    "image_encoder": Component("encoder", transformers.CLIPVisionModel, fp32=True),
    "transformer": Component("denoiser", WanTransformer3DModel),
    "transformer_2": Component("denoiser", WanTransformer3DModel),
    "vae": Component("vae", AutoencoderKLWan, fp32=True),
}
MAX_PROMPT_TOKENS = 512
CLIP_TOKENS = 257


def assemble(spec: ModelSpec, parts: dict[str, Any], dtype: torch.dtype) -> Any:
    # The encoder stays in fp32. It comes first, so `vae.dtype`, to which the pipeline casts a start image, is fp32.
    parts["vae"].post_quant_conv.to(dtype)
    parts["vae"].decoder.to(dtype)
    if spec.synthetic:
        scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
        parts = parts | {"tokenizer": None, "text_encoder": None, "scheduler": scheduler}
        if "image_encoder" in parts:
            parts["image_processor"] = transformers.CLIPImageProcessorPil()
    if spec.start_image == "required":
        return WanImageToVideoPipeline(**parts, **spec.settings)
    return WanPipeline(**{name: part for name, part in parts.items() if "image" not in name}, **spec.settings)


def working_bytes(spec: ModelSpec, job: Job) -> tuple[int, int]:
    denoiser, vae = spec.architecture["transformer"], spec.architecture["vae"]
    pixels = job.width * job.height
    tokens = pixels // spec.side_multiple**2 * ((job.frames - 1) // spec.frame_multiple + 1)
    width = denoiser.get("num_attention_heads", 40) * denoiser.get("attention_head_dim", 128)
    # Sized for the stock model, which Compare runs: the feed-forward's two 16-bit activations, a few fp32 copies of
    # the hidden state and, where each token has a timestep, six rows of modulation for each.
    per_channel = 56 if spec.settings.get("expand_timesteps") else 20
    denoising = tokens * (4 * denoiser.get("ffn_dim", 13824) + per_channel * width)
    # The convolutions' history and four frames of the last stage, then the clip as it is joined and clamped.
    channels = (vae.get("decoder_base_dim") or vae.get("base_dim", 96)) / (vae.get("patch_size") or 1) ** 2
    per_channel = 192 if vae.get("is_residual") else 128
    return denoising, int(pixels * (per_channel * channels + 12 * job.frames))


def encode_text(pipe: Any, job: Job, device: torch.device) -> dict[str, Tensor]:
    prompts = {"prompt_embeds": job.prompt}
    if job.guidance > 1:
        prompts["negative_prompt_embeds"] = job.negative_prompt
    if pipe.text_encoder is None:
        return {name: _seeded_text(pipe, prompt).to(device) for name, prompt in prompts.items()}
    # One batch, so that a streamed encoder crosses the bus once.
    embeddings, _ = pipe.encode_prompt(
        list(prompts.values()), do_classifier_free_guidance=False, max_sequence_length=MAX_PROMPT_TOKENS, device=device
    )
    return dict(zip(prompts, embeddings.split(1), strict=True))


def denoise(
    pipe: Any, job: Job, text: dict[str, Tensor], image: Image | None, after_step: Callable[..., Any]
) -> Tensor:
    if image is not None and "image_encoder" not in pipe.components:
        # Not `from_pipe`, which casts the shared components.
        pipe = WanImageToVideoPipeline(
            **pipe.components, boundary_ratio=pipe.config.boundary_ratio, expand_timesteps=pipe.config.expand_timesteps
        )
    pipe.set_progress_bar_config(disable=True)
    return pipe(
        **text,
        **({} if image is None else {"image": image}),
        width=job.width,
        height=job.height,
        num_frames=job.frames,
        num_inference_steps=job.steps,
        guidance_scale=job.guidance,
        generator=torch.Generator().manual_seed(job.seed),  # on the CPU, so a seed means the same noise on any GPU
        callback_on_step_end=after_step,
        output_type="latent",
    ).frames


def decode(pipe: Any, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    vae = pipe.vae
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=latents.device)
    mean, deviation = statistics[..., None, None, None]
    scaled = latents.float() * deviation + mean
    return vae.decode(scaled.to(dtype or next(vae.decoder.parameters()).dtype), return_dict=False)[0]


def decoder_calls(pipe: Any, latents: Tensor) -> int:
    vae = pipe.vae
    frames = latents.shape[2]
    height, width = (side * vae.spatial_compression_ratio for side in latents.shape[3:])
    if vae.use_tiling and (height > vae.tile_sample_min_height or width > vae.tile_sample_min_width):
        rows, columns = height / vae.tile_sample_stride_height, width / vae.tile_sample_stride_width
        return frames * math.ceil(rows) * math.ceil(columns)
    return frames


def reset(pipe: Any) -> None:
    pipe.vae.clear_cache()


def latent_shape(pipe: Any, job: Job) -> tuple[int, ...]:
    frames, scale = (job.frames - 1) // pipe.vae_scale_factor_temporal + 1, pipe.vae_scale_factor_spatial
    return 1, pipe.vae.config.z_dim, frames, job.height // scale, job.width // scale


def denoiser_inputs(pipe: Any, job: Job, has_image: bool) -> dict[str, Tensor]:
    config, dtype = pipe.transformer.config, pipe.transformer.dtype
    frames, height, width = latent_shape(pipe, job)[2:]
    timestep = torch.full((1,), 500.0)
    if pipe.config.expand_timesteps:
        per_frame = height // config.patch_size[1] * (width // config.patch_size[2])
        timestep = timestep.repeat(1, frames * per_frame)
        if has_image:
            timestep[:, :per_frame] = 0  # the start frame is clean
    inputs = {
        "hidden_states": noise(1, 1, config.in_channels, frames, height, width).to(dtype),
        "timestep": timestep,
        "encoder_hidden_states": noise(2, 1, MAX_PROMPT_TOKENS, config.text_dim).to(dtype),
    }
    if config.image_dim:
        inputs["encoder_hidden_states_image"] = noise(3, 1, CLIP_TOKENS, config.image_dim).to(dtype)
    return inputs


def _seeded_text(pipe: Any, prompt: str) -> Tensor:
    return noise(zlib.crc32(prompt.encode()), 1, MAX_PROMPT_TOKENS, pipe.transformer.config.text_dim)
