"""Run a loaded model from a prompt to frames and sound, with progress, cancelling and checks on what comes out."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from wgpui_models import placement, sound
from wgpui_models.errors import Cancelled, GenerationFailed, Refusal
from wgpui_models.families import Job, Latents
from wgpui_models.loading import LoadedModel, Progress, job_of
from wgpui_models.request import Request, settle
from wgpui_models.routing.binding import watch
from wgpui_models.sound import Sound

STEP_TITLES = {"denoise": "Denoising step", "refine": "Refining step"}
BLACK_LEVEL = 3  # of 255


@dataclass
class Clip:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    fps: int
    latents: Tensor  # on the CPU; `decode` turns them into the frames again
    stage_seconds: dict[str, float]
    peak_vram: dict[str, int]  # bytes allocated, weights included, by stage; empty on the CPU
    notes: list[str]
    request: Request  # as settled
    sound: Sound | None = None  # as long as the frames


def generate(
    loaded: LoadedModel,
    request: Request,
    image: Image.Image | None = None,
    progress: Progress | None = None,
    cancelled: Callable[[], bool] | None = None,
) -> Clip:
    """Make the video. `progress(stage, done, total)` is called as each stage starts and as it advances.

    The stages are text, image, denoise, upsample, refine, decode and sound, less those that the job does not have.
    """
    if request.image and image is None:
        raise Refusal(f"The start image {request.image} was named but not opened.")
    settled = settle(request, image.size if image else None, loaded.spec)
    job = job_of(settled.request)
    run = _Run(loaded, job, progress, cancelled)
    if replace(settled.request, model=request.model) != request:  # else the caller settled it, and has these notes
        run.notes += settled.notes
    if image is None and loaded.spec.start_image == "required":  # a synthetic model, which is run for its timings
        image = Image.radial_gradient("L")
    if image is not None:
        image = ImageOps.fit(image.convert("RGB"), (job.width, job.height), Image.Resampling.LANCZOS)

    loaded.fit(job)
    with run.running():
        latents = run.denoise(image)
        frames = run.decode(latents.video)
        track = None if latents.sound is None else run.decode_sound(latents.sound)
    if frames.shape != (job.frames, job.height, job.width, 3):
        count, height, width, _ = frames.shape
        raise GenerationFailed(
            f"The model made {count} frames of {width}×{height}, not {job.frames} of {job.width}×{job.height}. "
            "The scale factors in its VAE's config.json may be wrong."
        )
    if frames.max() <= BLACK_LEVEL:
        raise GenerationFailed("Every frame came out black. The model's weights may be damaged.")
    fps = loaded.spec.fps
    track = track and sound.finished(track, job.frames / fps)
    return Clip(frames, fps, latents.video, run.stage_seconds, run.peak_vram, run.notes, settled.request, track)


def decode(
    loaded: LoadedModel,
    clip: Clip,
    progress: Progress | None = None,
    cancelled: Callable[[], bool] | None = None,
) -> np.ndarray:
    """A clip's latents to uint8 frames [T, H, W, 3]."""
    run = _Run(loaded, job_of(clip.request), progress, cancelled)
    with run.running():
        return run.decode(clip.latents)


class _Run:
    """The stages of one job: their clock, memory, progress and retries."""

    def __init__(
        self, loaded: LoadedModel, job: Job, progress: Progress | None, cancelled: Callable[[], bool] | None
    ) -> None:
        self.loaded, self.pipe, self.family = loaded, loaded.pipe, loaded.family
        self.job, self.progress, self.cancelled = job, progress, cancelled
        self.stage_seconds: dict[str, float] = {}
        self.peak_vram: dict[str, int] = {}
        self.notes: list[str] = []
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

    def denoise(self, image: Image.Image | None) -> Latents:
        job = self.job
        self._note_truncation(job)
        while (latents := self._unless_out_of_memory(lambda: self._denoise_once(job, image))) is None:
            if self.stage == "image" and not self.pipe.vae.use_tiling:
                self.pipe.vae.enable_tiling()
                self.notes.append("Encoding the start image ran out of GPU memory, so it was encoded in tiles.")
            elif (leaner := self.loaded.placement.leaner()) is not None:
                self.loaded.place(leaner)
                self.notes.append(f"The GPU ran out of memory, so the job started again with less on it: {leaner}.")
            else:
                raise GenerationFailed(
                    f"There is not enough memory for {job.width}×{job.height} and {job.frames} frames in the "
                    f"{self.stage} stage. Ask for a smaller size or fewer frames."
                )
            placement.end_turn(self.loaded.modules())
        self.loaded.stop_tiling()
        return latents

    def decode(self, latents: Tensor) -> np.ndarray:
        try:
            frames = self._unless_out_of_memory(lambda: self._decode_once(latents))
            if frames is None:
                self.family.start_tiling(self.pipe, self.job)
                self.notes.append("The decode ran out of GPU memory, so the same latents were decoded in tiles.")
                frames = self._with_room(lambda: self._decode_once(latents))
            if frames is None:
                raise GenerationFailed(
                    "The decode ran out of memory even in tiles. Ask for a smaller or shorter video."
                )
            return frames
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

    def _denoise_once(self, job: Job, image: Image.Image | None) -> Latents:
        self.begin("text", 1)
        text = self.family.encode_text(self.pipe, job, self.loaded.device)
        self.require_finite("The text encoder", *text.values())
        self._advance(1)

        def before_denoiser(_module: Any, _args: Any, arguments: dict[str, Any]) -> None:
            if self.stage == "image":
                self.require_finite("Encoding the start image", *filter(torch.is_tensor, arguments.values()))
                self._advance(1)
                placement.end_turn(self.loaded.modules("vae"))
                self.begin("denoise", job.steps)
            self._check_cancelled()

        with ExitStack() as hooks:
            for denoiser in self.loaded.modules("denoiser").values():
                hooks.enter_context(denoiser.register_forward_pre_hook(before_denoiser, with_kwargs=True))
            if image is not None:
                hooks.enter_context(self.pipe.vae.encoder.register_forward_pre_hook(lambda *_: self._check_cancelled()))
            self.begin(*(("denoise", job.steps) if image is None else ("image", 1)))
            latents = self.family.denoise(self.pipe, job, text, image, self)
        if latents.sound is not None:
            self.require_finite("Denoising the sound", latents.sound)
        return Latents(latents.video.cpu(), None if latents.sound is None else latents.sound.cpu())

    def _decode_once(self, latents: Tensor) -> np.ndarray:
        meter, done = self.family.decode_meter(self.pipe, self.job, latents), 0.0
        extremes: list[Tensor] = []  # taken before a VAE's clamp, which hides an infinity

        def after_piece(output: Tensor) -> None:
            nonlocal done
            if output.numel():  # a streamed decoder may be holding its first frames back
                extremes.extend(output.aminmax())
            done += meter.share(output)
            self._advance(min(round(done), meter.total))

        self.begin("decode", meter.total)
        with watch(meter.module, after_piece):
            video = self.family.decode(self.pipe, self.job, latents.to(self.loaded.device))[0]
        self.require_finite("The decode", torch.stack([*extremes, *video.aminmax()]))
        frames = torch.empty((*video.shape[1:], 3), dtype=torch.uint8)
        for start in range(0, len(frames), 16):  # in pieces: the whole clip in fp32 can outweigh the decode itself
            piece = video[:, start : start + 16].permute(1, 2, 3, 0).float()
            frames[start : start + 16] = piece.mul(127.5).add_(127.5).round_().clamp_(0, 255).to(torch.uint8)
        if round(done) < meter.total:
            self._advance(meter.total)
        return frames.numpy()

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
        limit = self.family.MAX_PROMPT_TOKENS
        for label, text in (("prompt", job.prompt), ("negative prompt", job.negative_prompt)):
            tokens = len(self.pipe.tokenizer(text, verbose=False).input_ids) if self.pipe.tokenizer else 0
            if tokens > limit:
                self.notes.append(f"The {label} was cut short: it has {tokens:,} tokens, and the model reads {limit}.")

    def require_finite(self, source: str, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            overflow = " This GPU has no bf16, and fp16 can overflow." if self.loaded.dtype is torch.float16 else ""
            raise GenerationFailed(
                f"{source} gave values that are not finite (NaN or infinity), so there is no video.{overflow} "
                "If the stock kernels fail too, the model's weights may be damaged."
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
