"""The stages of one job: their clock, memory, progress, cancelling and retries."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wgpui_models import placement
from wgpui_models.errors import Cancelled, GenerationFailed
from wgpui_models.families import Job, Latents
from wgpui_models.loading import LoadedModel, Progress
from wgpui_models.routing.binding import watch
from wgpui_models.sound import Sound

STEP_TITLES = {"denoise": "Denoising step", "refine": "Refining step"}
ENCODING_TITLES = {"text": "The text encoder", "image": "Encoding the start image", "track": "Encoding the track"}


class Run:
    def __init__(
        self, loaded: LoadedModel, job: Job, progress: Progress | None, cancelled: Callable[[], bool] | None
    ) -> None:
        self.loaded, self.pipe, self.family = loaded, loaded.pipe, loaded.family
        self.job, self.progress, self.cancelled = job, progress, cancelled
        self.stage_seconds: dict[str, float] = {}
        self.peak_vram: dict[str, int] = {}
        self.notes: list[str] = []
        self.is_audio = loaded.spec.audio is not None
        self.source_stage = "track" if self.is_audio else "image"
        self.stage: str | None = None
        self.stage_started, self.stage_total = 0.0, 0

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
            self._end_stage()
        finally:
            self.loaded.clean_up()

    def denoise(self, source: Any) -> Latents:
        """`source` is the start image or the track, if there is one."""
        job = self.job
        self._note_truncation(job)
        while (latents := self._unless_out_of_memory(lambda: self._denoise_once(job, source))) is None:
            if self.stage == self.source_stage and not self.pipe.vae.use_tiling:
                self.pipe.vae.enable_tiling()
                self.notes.append(
                    f"{ENCODING_TITLES[self.source_stage]} ran out of GPU memory, so it was encoded in tiles."
                )
            elif (leaner := self.loaded.placement.leaner()) is not None:
                self.loaded.place(leaner)
                self.notes.append(f"The GPU ran out of memory, so the job started again with less on it: {leaner}.")
            else:
                less = "fewer seconds" if self.is_audio else "a smaller size or fewer frames"
                raise GenerationFailed(
                    f"There is not enough memory for {job.size} in the {self.stage} stage. Ask for {less}."
                )
            placement.end_turn(self.loaded.modules())
        self.loaded.stop_tiling()
        return latents

    def decode(self, latents: Tensor) -> np.ndarray:
        """To uint8 frames [T, H, W, 3], or float32 samples [channels, T]."""
        try:
            decoded = self._unless_out_of_memory(lambda: self._decode_once(latents))
            if decoded is None:
                self.family.start_tiling(self.pipe, self.job)
                self.notes.append("The decode ran out of GPU memory, so the same latents were decoded in tiles.")
                decoded = self._with_room(lambda: self._decode_once(latents))
            if decoded is None:
                raise GenerationFailed("The decode ran out of memory even in tiles. Ask for a smaller or shorter clip.")
            return decoded
        except GenerationFailed as failure:
            failure.latents = latents
            raise

    def decode_sound(self, latents: Tensor) -> Sound:
        self.begin("sound", 1)
        track = self._with_room(lambda: self.family.decode_sound(self.pipe, latents.to(self.loaded.device)))
        if track is None:
            raise GenerationFailed("Decoding the sound ran out of memory. Ask for a shorter video.")
        self.require_finite("Decoding the sound", torch.from_numpy(track.samples))
        self._advance(1)
        return track

    def after_step(self, pipe: Any, step: int, timestep: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # The step's one wait for the GPU, which also keeps the progress true.
        title = STEP_TITLES.get(self.stage or "", "Step")
        self.require_finite(f"{title} {step + 1} of {self.stage_total}", tensors["latents"])
        self._advance(step + 1)
        return {}

    def _denoise_once(self, job: Job, source: Any) -> Latents:
        self.begin("text", 1)
        text = self.family.encode_text(self.pipe, job, self.loaded.device)
        if text:  # else the pipeline reads the prompt, and the hooks below end the stage
            self.require_finite(ENCODING_TITLES["text"], *text.values())
            self._advance(1)
            self.begin(*(("denoise", job.steps) if source is None else (self.source_stage, 1)))

        def before_encoder(*_: Any) -> None:
            if self.stage == "text":
                self._advance(1)
                self.begin(self.source_stage, 1)
            self._check_cancelled()

        def before_denoiser(_module: Any, _args: Any, arguments: dict[str, Any]) -> None:
            if self.stage in ENCODING_TITLES:
                self.require_finite(ENCODING_TITLES[self.stage], *filter(torch.is_tensor, arguments.values()))
                self._advance(1)
                placement.end_turn(self.loaded.modules("vae"))
                self.begin("denoise", job.steps)
            self._check_cancelled()

        with ExitStack() as hooks:
            for denoiser in self.loaded.modules("denoiser").values():
                hooks.enter_context(denoiser.register_forward_pre_hook(before_denoiser, with_kwargs=True))
            if source is not None:
                hooks.enter_context(self.pipe.vae.encoder.register_forward_pre_hook(before_encoder))
            latents = self.family.denoise(self.pipe, job, text, source, self)
        if latents.sound is not None:
            self.require_finite("Denoising the sound", latents.sound)
        return Latents(latents.main.cpu(), None if latents.sound is None else latents.sound.cpu())

    def _decode_once(self, latents: Tensor) -> np.ndarray:
        meter, done = self.family.decode_meter(self.pipe, self.job, latents), 0.0
        extremes: list[Tensor] = []  # taken before a video VAE's clamp, which hides an infinity

        def after_piece(output: Tensor) -> None:
            nonlocal done
            if output.numel() and not self.is_audio:  # a streamed decoder may be holding its first frames back
                extremes.extend(output.aminmax())
            done += meter.share(output)
            self._advance(min(round(done), meter.total))

        self.begin("decode", meter.total)
        with watch(meter.module, after_piece):
            decoded = self.family.decode(self.pipe, self.job, latents.to(self.loaded.device))[0]
        self.require_finite("The decode", torch.stack([*extremes, *decoded.aminmax()]))
        result = decoded.float().cpu() if self.is_audio else _as_frames(decoded)
        if round(done) < meter.total:
            self._advance(meter.total)
        return result.numpy()

    def _with_room(self, attempt: Callable[[], Any]) -> Any:
        """Takes weights off the GPU until the attempt fits. None if it never does."""
        while (result := self._unless_out_of_memory(attempt)) is None and (leaner := self.loaded.placement.leaner()):
            self.loaded.place(leaner)
        return result

    def _unless_out_of_memory(self, attempt: Callable[[], Any]) -> Any:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            pass  # the traceback holds the attempt's tensors until this block ends
        self.family.reset(self.pipe)
        gc.collect()
        torch.cuda.empty_cache()
        return None

    def _note_truncation(self, job: Job) -> None:
        for label, text, limit in self.family.texts(job):
            tokens = len(self.pipe.tokenizer(text, verbose=False).input_ids) if self.pipe.tokenizer else 0
            if tokens > limit:
                self.notes.append(f"The {label} was cut short: it has {tokens:,} tokens, and the model reads {limit}.")

    def note(self, text: str) -> None:
        if text not in self.notes:  # a stage may be tried again
            self.notes.append(text)

    def require_finite(self, source: str, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            overflow = " This GPU has no bf16, and fp16 can overflow." if self.loaded.dtype is torch.float16 else ""
            raise GenerationFailed(
                f"{source} gave values that are not finite (NaN or infinity), so there is no {self.loaded.spec.medium}."
                f"{overflow} If the stock kernels fail too, the model's weights may be damaged."
            )

    def _check_cancelled(self) -> None:
        if self.cancelled and self.cancelled():
            raise Cancelled

    def _advance(self, done: int) -> None:
        if self.progress and self.stage:
            self.progress(self.stage, done, self.stage_total)
        self._check_cancelled()

    def begin(self, stage: str, total: int) -> None:
        self._end_stage()
        if self.loaded.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.loaded.device)
        self.stage, self.stage_started, self.stage_total = stage, time.perf_counter(), total
        self._advance(0)

    def _end_stage(self) -> None:
        """Every stage ends by reading a result from the GPU, so the clock needs no further wait."""
        if self.stage is None:
            return
        seconds = time.perf_counter() - self.stage_started
        self.stage_seconds[self.stage] = self.stage_seconds.get(self.stage, 0.0) + seconds
        if self.loaded.device.type == "cuda":
            self.peak_vram[self.stage] = torch.cuda.max_memory_allocated(self.loaded.device)


def _as_frames(video: Tensor) -> Tensor:
    frames = torch.empty((*video.shape[1:], 3), dtype=torch.uint8)
    for start in range(0, len(frames), 16):  # in pieces: the whole clip in fp32 can outweigh the decode itself
        piece = video[:, start : start + 16].permute(1, 2, 3, 0).float()
        frames[start : start + 16] = piece.mul(127.5).add_(127.5).round_().clamp_(0, 255).to(torch.uint8)
    return frames
