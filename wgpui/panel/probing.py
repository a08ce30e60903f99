"""Times one denoiser call and one decode under several sets of kernels. For the worker: this touches the GPU."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

import wgpui_kernels as kernels
from wgpui.worker.context import JobContext
from wgpui_models import probes
from wgpui_models.errors import GenerationFailed
from wgpui_models.loading import LoadedModel
from wgpui_models.request import Request

T = TypeVar("T")
Switch = Callable[[], AbstractContextManager[object]]  # puts one set of kernels in force

PARTS = ("denoiser", "decode")
TILED = "The decode did not fit in the GPU's memory, so it was timed in tiles."


@dataclass
class Timed:
    """One set of kernels on the probes. Each field is keyed by part."""

    first_s: dict[str, float] = field(default_factory=dict)  # the warm-up, which pays for compiles
    seconds: dict[str, list[float]] = field(default_factory=dict)  # the runs after it
    peak_vram: dict[str, int] = field(default_factory=dict)  # weights included; empty on the CPU


def rounds_for(seconds: float) -> int:
    """A longer call varies less, and costs more to repeat."""
    return 2 if seconds > 3 else 3 if seconds > 0.3 else 9


def in_turn(names: list[str], rounds: int) -> Iterator[str]:
    """A B, B A, A B: heat and clock drift fall on all alike."""
    for index in range(rounds):
        yield from names[:: -1 if index % 2 else 1]


class Probes:
    """A loaded model's two probes, and the compiles that running them causes."""

    def __init__(self, context: JobContext, loaded: LoadedModel, request: Request, latent_frames: int | None) -> None:
        self.context, self.loaded, self.request = context, loaded, request
        self.calls = {
            "denoiser": probes.denoiser_call(loaded, request),
            "decode": probes.decode_call(loaded, request, latent_frames),
        }
        self._job = probes.fitted_job(loaded, request)
        self.autoencoder = loaded.family.autoencoder(loaded.pipe, self._job)
        self.notes: list[str] = []
        self._watched: list[kernels.Recording] = []

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Keeps the weights where this size put them, and leaves the model clean however the job ends."""
        was_pinned, self.loaded.pinned = self.loaded.pinned, True
        try:
            yield
        finally:
            self.loaded.pinned = was_pinned
            self.loaded.clean_up()

    @contextmanager
    def watching(self) -> Iterator[kernels.Recording]:
        """Records, and shows each wait for a compile on the progress line. Nothing is timed by the clock in here."""
        with kernels.record(on_compile=self.context.compiling) as log:
            self._watched.append(log)
            yield log

    def compile_log(self) -> dict[str, Any]:
        return {
            "compiles": [asdict(compiled) for log in self._watched for compiled in log.compiles],
            "compile_wait_s": sum(log.compile_wait_s for log in self._watched),
        }

    def clocked(self, call: Callable[[], T]) -> tuple[T, float]:
        self._synchronise()
        start = time.perf_counter()
        result = call()
        self._synchronise()
        return result, time.perf_counter() - start

    def run(self, part: str) -> Tensor:
        """A decode that does not fit is tiled from then on, as in a generation."""
        self.context.stop_if_cancelled()
        try:
            return self.calls[part]()
        except torch.OutOfMemoryError:
            if part != "decode" or self.autoencoder.use_tiling:
                raise
        self.free_memory()
        self.loaded.family.start_tiling(self.loaded.pipe, self._job)
        self.notes.append(TILED)
        return self.calls[part]()

    def free_memory(self) -> None:
        self.loaded.family.reset(self.loaded.pipe)
        gc.collect()
        torch.cuda.empty_cache()

    def warm_up(self, part: str, switches: Mapping[str, Switch], timed: Mapping[str, Timed]) -> dict[str, Tensor]:
        """Returns each one's output, on the CPU."""
        outputs, tiled = {}, TILED in self.notes
        for name, switch in switches.items():
            self.context.progress("warming_up", detail=f"{part}, {name}")
            with switch(), self.watching():
                output, timed[name].first_s[part] = self.clocked(lambda: self.run(part))
            if not output.isfinite().all():
                raise GenerationFailed(f"The {part} gave NaN or infinity on {name}, so its speed means nothing.")
            outputs[name] = output.cpu()
            del output
        if tiled != (TILED in self.notes):  # whatever ran before the tiling began is cold again
            return self.warm_up(part, switches, timed)
        return outputs

    def time(self, part: str, switches: Mapping[str, Switch], timed: Mapping[str, Timed]) -> None:
        """By the wall clock between two waits for the GPU, with no recorder."""
        names = list(switches)

        def once(name: str, done: int, total: int) -> float:
            self.context.progress("timing", done, total, part)
            on_gpu = self.loaded.device.type == "cuda"
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(self.loaded.device)
            with switches[name]():
                seconds = self.clocked(lambda: self.run(part))[1]
            timed[name].seconds.setdefault(part, []).append(seconds)
            if on_gpu:
                timed[name].peak_vram[part] = torch.cuda.max_memory_allocated(self.loaded.device)
            return seconds

        rounds = rounds_for(max(once(name, 0, 0) for name in names))
        for done, name in enumerate(in_turn(names[::-1], rounds - 1), start=len(names)):
            once(name, done, rounds * len(names))

    def recorded(self, name: str, switch: Switch, peak_vram: dict[str, int]) -> dict[str, Any]:
        """One more pass of each part, kernel by kernel. It has a clock of its own, so that its parts add up."""
        self.context.progress("recording_kernels", detail=name)
        stage_seconds = {}
        with switch(), self.watching() as log:
            for part in PARTS:
                log.stage = part
                stage_seconds[part] = self.clocked(lambda: self.run(part))[1]  # noqa: B023 (called at once)
        recording = log.to_dict()
        return {
            "recording": self.context.save_recording(recording, name),
            "stage_seconds": {} if log.interpreted else stage_seconds,
            "peak_vram": peak_vram,
            "kernels": [total | {"ms": None} if log.interpreted else total for total in recording["totals"]],
            "interpreted": log.interpreted,
        }

    def _synchronise(self) -> None:
        if self.loaded.device.type == "cuda":
            torch.cuda.synchronize(self.loaded.device)
