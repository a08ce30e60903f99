"""ACE-Step 1.5: music from a style prompt and lyrics, or from a track to cover or repaint."""

import functools
import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from diffusers import (
    AceStepConditionEncoder,
    AceStepPipeline,
    AceStepTransformer1DModel,
    AutoencoderOobleck,
    FlowMatchEulerDiscreteScheduler,
)
from diffusers.pipelines.ace_step.modeling_ace_step import AceStepAudioTokenDetokenizer, AceStepAudioTokenizer
from torch import Tensor

from wgpui_models.families import Component, Family, Job, Latents, Meter, Stages
from wgpui_models.prompt_cache import PromptCache
from wgpui_models.sound import Sound
from wgpui_models.synthetic import PROMPT_TOKENS, noise, text_noise

NO_VOICE = "[Instrumental]"
FORM_TOKENS = 64  # kept for the instruction, tempo, key and length that the pipeline puts around the prompt
MAX_LYRIC_TOKENS = 2048


class _SeededText(AceStepPipeline):
    """For synthetic weights, which have no text encoder."""

    condition_encoder: Any
    transformer: Any

    def encode_prompt(self, prompt: str, lyrics: str, device: torch.device, **_: Any) -> Any:  # type: ignore[override]
        width = self.condition_encoder.config.text_hidden_dim
        text, words = text_noise([prompt, lyrics], 1, PROMPT_TOKENS, width).to(device, self.transformer.dtype)
        mask = torch.ones(1, PROMPT_TOKENS, dtype=torch.bool, device=device)
        return text, mask, words, mask


class AceStep(Family):
    COMPONENTS: ClassVar = {
        "text_encoder": Component("encoder", transformers.Qwen3Model),
        "condition_encoder": Component("encoder", AceStepConditionEncoder),
        "transformer": Component("denoiser", AceStepTransformer1DModel),
        "vae": Component("vae", AutoencoderOobleck),
        "audio_tokenizer": Component("vae", AceStepAudioTokenizer),
        "audio_token_detokenizer": Component("vae", AceStepAudioTokenDetokenizer),
    }
    MAX_PROMPT_TOKENS = 256 - FORM_TOKENS
    TEXT_PARAMETERS = 600_000_000
    SHORT_DECODE = 512  # about one chunk of the routed decoder

    def assemble(self, parts: dict[str, Any], dtype: torch.dtype) -> Any:
        parts["transformer"]._repeated_blocks = ["AceStepTransformerBlock"]  # what is compiled as one
        # The pipeline reads this outside the encoder's forward, where an offloaded parameter is not on the GPU.
        conditioner = parts["condition_encoder"]
        unconditioned = conditioner.null_condition_emb.data
        del conditioner.null_condition_emb
        conditioner.register_buffer("null_condition_emb", unconditioned)
        if not self.spec.synthetic:
            return AceStepPipeline(**parts)
        scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, shift=1.0)
        return _SeededText(**parts | {"tokenizer": None, "text_encoder": None, "scheduler": scheduler})

    def start_tiling(self, model: Any, job: Job, side: int) -> None:
        model.enable_tiling()

    def texts(self, job: Job) -> list[tuple[str, str, int]]:
        return [("prompt", job.prompt, self.MAX_PROMPT_TOKENS), ("lyric", job.lyrics, MAX_LYRIC_TOKENS)]

    def denoise(self, pipe: Any, job: Job, text: dict[str, Tensor], source: Sound | None, stages: Stages) -> Latents:
        _, width, frames = self.latent_shape(pipe, job)
        device, pipe.encode_prompt = pipe._execution_device, functools.partial(_cached_prompt, pipe, stages.prompts)
        # The pipeline samples a track's latents from the global generator.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(job.seed)
            latents = pipe(
                self._fitted_prompt(pipe, job.prompt),
                job.lyrics or NO_VOICE,
                audio_duration=job.seconds,
                vocal_language=job.language,
                bpm=job.tempo,
                keyscale=job.key,
                num_inference_steps=job.steps,
                guidance_scale=job.guidance,
                # Left to draw them, the pipeline rounds some lengths up a second time, and fails.
                latents=noise(job.seed, 1, frames, width),
                callback_on_step_end=stages.after_step,
                output_type="latent",
                **({} if source is None else _track_arguments(pipe, job, source, frames, stages)),
            ).audios
        return Latents(latents.mT.contiguous())

    def _fitted_prompt(self, pipe: Any, prompt: str) -> str:
        """The pipeline would cut from the end, where the tempo, key and length are."""
        tokens = pipe.tokenizer(prompt, verbose=False).input_ids if pipe.tokenizer else []
        if len(tokens) <= self.MAX_PROMPT_TOKENS:
            return prompt
        return pipe.tokenizer.decode(tokens[: self.MAX_PROMPT_TOKENS], skip_special_tokens=True)

    def decode(self, pipe: Any, job: Job, latents: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return pipe.vae.decode(latents.to(dtype or pipe.vae.dtype), return_dict=False)[0]

    def decode_meter(self, pipe: Any, job: Job, latents: Tensor) -> Meter:
        return Meter(pipe.vae.decoder.block[-1], math.ceil(job.seconds), lambda out: out.shape[2] / pipe.sample_rate)

    def latent_shape(self, pipe: Any, job: Job) -> tuple[int, ...]:
        return 1, pipe.transformer.config.audio_acoustic_hidden_dim, math.ceil(job.seconds * pipe.latents_per_second)

    def denoiser_inputs(self, pipe: Any, job: Job, has_image: bool) -> dict[str, Any]:
        _, width, frames = self.latent_shape(pipe, job)
        inputs = {
            "hidden_states": noise(1, 1, frames, width),
            "timestep": torch.full((1,), 0.5),
            "timestep_r": torch.full((1,), 0.5),
            "encoder_hidden_states": noise(2, 1, 2 * PROMPT_TOKENS, pipe.condition_encoder.config.hidden_size),
            "context_latents": noise(3, 1, frames, 2 * width),
        }
        batch = 2 if job.guidance > 1 else 1
        return {name: torch.cat([value] * batch).to(pipe.transformer.dtype) for name, value in inputs.items()}


def _cached_prompt(pipe: Any, prompts: PromptCache, **song: Any) -> tuple[Tensor, ...]:
    """The pipeline takes no embeddings, so its own call of `encode_prompt` is cached."""

    def encode() -> dict[str, Tensor]:
        return {str(index): tensor for index, tensor in enumerate(type(pipe).encode_prompt(pipe, **song))}

    return tuple(prompts.get(tuple(song.items()), encode).values())


def _track_arguments(pipe: Any, job: Job, track: Sound, frames: int, stages: Stages) -> dict[str, Any]:
    samples = torch.from_numpy(track.samples)
    samples = F.pad(samples, (0, frames * pipe.vae.hop_length - samples.shape[1]))
    if job.task == "repaint":
        # The pipeline rounds both ends down to a latent frame. Half a frame short of the next one rounds the end up.
        end = (math.ceil(job.repaint_end * pipe.latents_per_second) + 0.5) / pipe.latents_per_second
        span = {"repainting_start": job.repaint_start, "repainting_end": end}
        return {"task_type": "repaint", "src_audio": samples, **span}
    cover = {"task_type": "cover", "audio_cover_strength": job.strength}
    if pipe.audio_tokenizer is None or pipe.audio_token_detokenizer is None:
        stages.note("This copy of the model has no audio tokenizer: the cover takes the track's timbre, not its tune.")
        return cover | {"reference_audio": samples}
    return cover | {"src_audio": samples}


FAMILY = AceStep
