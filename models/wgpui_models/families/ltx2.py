"""LTX-2, 2.3 and 2.5: one denoiser makes the video and its sound."""

from typing import Any, ClassVar

import torch
import transformers
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2ConditionPipeline,
    LTX2ImageToVideoPipeline,
    LTX2LatentUpsamplerModel,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoDiffusionDecoderModel,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder, LTX2VocoderWithBWE
from torch import Tensor
from torch.nn import functional

from wgpui_models.catalog.ltx2 import UNSHIFTED
from wgpui_models.families import TILE_OVERLAP, Component, Job, Latents, Meter, Stages, sibling, tiling, without_head
from wgpui_models.families.ltx import LtxBase, has_two_stages
from wgpui_models.pictures import Pictures
from wgpui_models.sound import Sound
from wgpui_models.synthetic import PROMPT_TOKENS, noise, text_noise

SHIFTED = {
    "use_dynamic_shifting": True,
    "base_shift": 0.95,
    "max_shift": 2.05,
    "base_image_seq_len": 1024,
    "max_image_seq_len": 4096,
    "shift_terminal": 0.1,
}
# The pipeline turns all of these on by default, whatever `guidance_scale` is, and each costs a denoiser call.
UNPERTURBED = {"stg_scale": 0.0, "audio_stg_scale": 0.0}
UNGUIDED = UNPERTURBED | {
    "audio_guidance_scale": 1.0,
    "modality_scale": 1.0,
    "audio_modality_scale": 1.0,
    "guidance_rescale": 0.0,
    "audio_guidance_rescale": 0.0,
}


class Ltx2(LtxBase):
    COMPONENTS: ClassVar = {
        "text_encoder": Component(
            "encoder",
            transformers.Gemma3ForConditionalGeneration,
            alternatives=(transformers.Gemma4UnifiedForConditionalGeneration,),
        ),
        "connectors": Component("encoder", LTX2TextConnectors),
        "transformer": Component("denoiser", LTX2VideoTransformer3DModel),
        "vae": Component("vae", AutoencoderKLLTX2Video),
        "latent_upsampler": Component("vae", LTX2LatentUpsamplerModel),
        "diffusion_decoder": Component("vae", LTX2VideoDiffusionDecoderModel),
        "audio_vae": Component("vae", AutoencoderKLLTX2Audio, fp32=True),
        "vocoder": Component("vae", LTX2Vocoder, fp32=True, alternatives=(LTX2VocoderWithBWE,)),
    }
    MAX_PROMPT_TOKENS = 1024
    TEXT_PARAMETERS = 12_190_000_000

    def assemble(self, parts: dict[str, Any], dtype: torch.dtype) -> Any:
        without_head(parts)
        scheduler: Any = parts.get("scheduler") or FlowMatchEulerDiscreteScheduler(**SHIFTED)
        if self.distilled:
            scheduler = type(scheduler).from_config(scheduler.config, **UNSHIFTED)
        return self.pipeline(LTX2Pipeline, parts | {"scheduler": scheduler})

    def seeded_text(self, pipe: Any, prompts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        config, padding = pipe.connectors.config, self.MAX_PROMPT_TOKENS - PROMPT_TOKENS
        embeddings = text_noise(prompts, PROMPT_TOKENS, config.caption_channels * config.text_proj_in_factor)
        mask = torch.arange(self.MAX_PROMPT_TOKENS).repeat(len(prompts), 1) >= padding
        return functional.pad(embeddings.to(device, pipe.transformer.dtype), (0, 0, padding, 0)), mask.long().to(device)

    def denoise(self, pipe: Any, job: Job, text: dict[str, Tensor], source: Pictures | None, stages: Stages) -> Latents:
        config, run, given = pipe.transformer.config, pipe, source or Pictures()
        arguments = text | job.sampling(stages) | {"frame_rate": float(self.spec.fps), "return_dict": False}
        arguments["use_cross_timestep"] = config.cross_attn_mod  # from 2.3 on
        if job.guidance <= 1:
            arguments |= UNGUIDED
        elif not config.perturbed_attn:  # 2.0's blocks ignore the perturbation
            arguments |= UNPERTURBED
        first = _noise_levels(DISTILLED_SIGMA_VALUES) if self.distilled else {}
        if given.video is not None and job.video_strength:
            run = sibling(pipe, LTX2ConditionPipeline)
            first["conditions"] = LTX2VideoCondition(given.video, strength=1 - job.video_strength)
        elif given.first is not None and given.last is not None:
            run = sibling(pipe, LTX2ConditionPipeline)
            arguments["conditions"] = [LTX2VideoCondition(given.first), LTX2VideoCondition(given.last, index=-1)]
        elif given.first is not None:
            run, arguments["image"] = sibling(pipe, LTX2ImageToVideoPipeline), given.first
        video, sound = run(**arguments | self.first_size(job) | first)
        if not has_two_stages(job):
            return Latents(video, sound)
        stages.begin("upsample", 1)
        video = pipe.latent_upsampler(video.to(pipe.latent_upsampler.dtype)).float()
        stages.require_finite("The latent upsampler", video)
        levels = STAGE_2_DISTILLED_SIGMA_VALUES
        stages.begin("refine", len(levels))
        return Latents(
            *run(**arguments | _noise_levels(levels), latents=video, audio_latents=sound, noise_scale=levels[0])
        )

    def autoencoder(self, pipe: Any, job: Job) -> Any:
        return pipe.diffusion_decoder if _decodes_by_diffusion(job) else pipe.vae

    def decodes_tiles_apart(self, job: Job) -> bool:
        return not _decodes_by_diffusion(job)

    def start_tiling(self, model: Any, job: Job, side: int) -> None:
        scale, usual = model.spatial_compression_ratio, side - TILE_OVERLAP
        # A last tile that is one latent wide cannot be padded by reflection.
        down, across = (usual - scale * (length % usual == scale) for length in (job.height, job.width))
        model.enable_tiling(**tiling(side, down, across))

    def decode(self, pipe: Any, job: Job, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not _decodes_by_diffusion(job):
            return super().decode(pipe, job, latents, dtype)
        # Its noise is as large as the clip, and drawing that on the CPU would take longer than the decode.
        decoder = pipe.diffusion_decoder
        generator = None if latents.is_meta else torch.Generator(latents.device).manual_seed(job.seed)
        return decoder.decode(latents.to(dtype or decoder.dtype), generator, return_dict=False)[0]

    def decode_meter(self, pipe: Any, job: Job, latents: Tensor) -> Meter:
        if _decodes_by_diffusion(job) and not pipe.diffusion_decoder.use_tiling:  # every pixel comes at the very end
            return Meter(pipe.diffusion_decoder.decoder, 1)
        return super().decode_meter(pipe, job, latents)

    def decode_sound(self, pipe: Any, latents: Tensor) -> Sound:
        waveform = pipe.vocoder(pipe.audio_vae.decode(latents.float(), return_dict=False)[0])
        return Sound(waveform[0].cpu().numpy(), pipe.vocoder.config.output_sampling_rate)

    def denoiser_inputs(self, pipe: Any, job: Job, has_image: bool) -> dict[str, Any]:
        config, dtype, words = pipe.transformer.config, pipe.transformer.dtype, self.MAX_PROMPT_TOKENS
        per_second = pipe.audio_sampling_rate / pipe.audio_hop_length / pipe.audio_vae_temporal_compression_ratio
        length = round(job.frames / self.spec.fps * per_second)
        widths = config.cross_attention_dim, config.audio_cross_attention_dim
        if config.use_prompt_embeddings:
            widths = config.caption_channels, config.caption_channels
        timestep = torch.full((1,), 500.0)
        mask = torch.ones(1, words, dtype=torch.long)  # the connectors fill the padding
        return self.video_inputs(pipe, job, has_image) | {
            "audio_hidden_states": noise(5, 1, length, config.audio_in_channels).to(dtype),
            "encoder_hidden_states": noise(2, 1, words, widths[0]).to(dtype),
            "audio_encoder_hidden_states": noise(3, 1, words, widths[1]).to(dtype),
            "encoder_attention_mask": mask,
            "audio_encoder_attention_mask": mask,
            "audio_timestep": timestep,
            "sigma": timestep,
            "audio_num_frames": length,
            "fps": float(self.spec.fps),
            "use_cross_timestep": config.cross_attn_mod,
        }


def _decodes_by_diffusion(job: Job) -> bool:
    return job.options.get("decoder") == "diffusion"


def _noise_levels(sigmas: list[float]) -> dict[str, Any]:
    return {"sigmas": sigmas, "num_inference_steps": len(sigmas)}


FAMILY = Ltx2
