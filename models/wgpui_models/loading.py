"""Load a model's parts straight into their dtype and place, and route them through the kernel dispatch."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import diffusers
import psutil
import torch
import transformers
from torch import nn

from wgpui_models import placement, presets
from wgpui_models.adapters import Adapters
from wgpui_models.errors import Refusal
from wgpui_models.families import Family, Job, family_of
from wgpui_models.parts import Parts
from wgpui_models.placement import Footprint, Placement, Role
from wgpui_models.request import Request
from wgpui_models.routing import RouteReport, route
from wgpui_models.spec import ModelSpec

Progress = Callable[[str, int, int], None]
CPU = torch.device("cpu")


@dataclass
class LoadedModel:
    spec: ModelSpec
    pipe: Any
    device: torch.device
    dtype: torch.dtype  # of the denoiser and the VAE's decoder
    placement: Placement  # a string that says where the weights are
    weight_bytes: dict[str, int]
    routing: Any = None  # what `route` reported
    pinned: bool = False  # the caller chose the placement, so `fit` leaves it
    adapters: Adapters = field(init=False)

    def __post_init__(self) -> None:
        self.adapters = Adapters(self.pipe, self.spec.family)

    @property
    def family(self) -> Family:
        return family_of(presets.under(self.spec, self.adapters.preset))

    def modules(self, role: Role | None = None) -> dict[str, nn.Module]:
        return {
            name: getattr(self.pipe, name)
            for name, component in self.family.COMPONENTS.items()
            if getattr(self.pipe, name, None) is not None and role in (None, component.role)
        }

    def place(self, wanted: Placement) -> None:
        roles = {name: component.role for name, component in self.family.COMPONENTS.items()}
        leaving = [
            name
            for name, module in self.modules().items()
            if not wanted.keeps_on_device(roles[name]) and next(module.parameters()).is_cuda
        ]
        check_host_memory(self.spec.title, sum(self.weight_bytes[name] for name in leaving))
        try:
            placement.apply(wanted, self.modules(), roles, self.device)
            self.placement = wanted
        except torch.OutOfMemoryError:
            if (leaner := wanted.leaner()) is None:
                raise
            self.place(leaner)

    def adapt(self, request: Request) -> list[str]:
        """Give the model a settled request's LoRAs and preset. Returns a note on each LoRA that fits only in part."""
        self.adapters.choose_preset(request.preset)
        if self.adapters.differ_from(request.loras):
            denoisers = self.modules("denoiser")
            home = self.device if self.placement.keeps_on_device("denoiser") else CPU
            placement.apply(Placement.CPU, denoisers, dict.fromkeys(denoisers, "denoiser"), home)  # takes hooks off
            try:
                self.adapters.apply(request.loras)
            finally:
                self.weight_bytes |= {name: sum(p.nbytes for p in one.parameters()) for name, one in denoisers.items()}
                self.place(self.placement)
        return self.adapters.notes

    def clean_up(self) -> None:
        """Undo a job's tiling, and drop what it left behind if it was interrupted."""
        self.stop_tiling()
        self.family.reset(self.pipe)

    def stop_tiling(self) -> None:
        for module in self.modules("vae").values():
            if getattr(module, "use_tiling", False):
                module.disable_tiling()  # type: ignore[operator]

    def fit(self, job: Job) -> None:
        """Change the placement if a job of this size, in the VRAM that is free now, calls for another."""
        placement.end_turn(self.modules())
        if self.device.type == "cuda" and not self.pinned:
            free = placement.free_vram(self.device, self.modules())
            wanted = placement.choose(_footprint(self.spec, self.weight_bytes, job), free)
            if wanted is not self.placement:
                self.place(wanted)

    def release(self) -> None:
        """Give back the model's memory. It cannot be used afterwards."""
        self.pipe, self.adapters = None, Adapters(None, self.spec.family)
        gc.collect()
        torch.cuda.empty_cache()


def job_of(request: Request) -> Job:
    """For a settled request."""
    return Job(**{field.name: value for field in fields(Job) if (value := getattr(request, field.name)) is not None})


def load(
    spec: ModelSpec,
    progress: Progress | None = None,
    *,
    dtype: torch.dtype | None = None,
    pin: Placement | None = None,
) -> LoadedModel:
    """Load a downloaded, local or synthetic model, calling `progress("load", parts done, parts in all)`.

    `dtype` and `pin` override the precision and the placement, which otherwise follow from the GPU.
    """
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU
    dtype = dtype or dtype_for(device)
    with quiet():  # importing diffusers' image pipelines warns of torchvision, which they don't need
        family = family_of(spec)
        source = Parts(spec, dtype)
        if not source.are_at_hand:
            raise Refusal(f"{spec.title} is not downloaded yet.")
        weight_bytes = source.weight_bytes()

    where = pin or Placement.CPU
    if device.type == "cuda" and pin is None:
        usual = Job(
            "", "", spec.defaults.width, spec.defaults.height, spec.defaults.frames, seconds=spec.defaults.seconds
        )
        where = placement.choose(_footprint(spec, weight_bytes, usual), placement.free_vram(device, {}))
    homes = {name: device if where.keeps_on_device(family.COMPONENTS[name].role) else CPU for name in weight_bytes}
    check_host_memory(spec.title, sum(source.copied_bytes(name) for name in homes if homes[name] == CPU))

    report = progress or (lambda *_: None)
    report("load", 0, len(weight_bytes))
    with quiet():
        parts = source.small_parts()
        for done, name in enumerate(weight_bytes, start=1):
            parts[name] = source.module(name, device, homes[name])
            report("load", done, len(weight_bytes))
        pipe = family_of(replace(spec, settings=source.settings)).assemble(parts, dtype)
    pipe.set_progress_bar_config(disable=True)
    loaded = LoadedModel(spec, pipe, device, dtype, where, weight_bytes, pinned=pin is not None)
    loaded.routing = _route(loaded)
    loaded.place(where)
    return loaded


def _route(loaded: LoadedModel) -> RouteReport:
    """The pipeline, and the models that it does not count among its components, such as a second decoder."""
    report = route(loaded.pipe)
    for name, module in loaded.modules().items():
        if name not in loaded.pipe.components:
            own, class_name = route(module), type(module).__name__
            report.routed += [name for _ in own.routed]
            report.left_stock |= {part.replace(class_name, name, 1): why for part, why in own.left_stock.items()}
    return report


def dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _footprint(spec: ModelSpec, weight_bytes: Mapping[str, int], job: Job) -> Footprint:
    family = family_of(spec)

    def sizes(role: Role) -> tuple[int, ...]:
        return tuple(size for name, size in weight_bytes.items() if family.COMPONENTS[name].role == role)

    return Footprint(sum(sizes("encoder")), sizes("denoiser"), sum(sizes("vae")), *family.working_bytes(job))


def check_host_memory(title: str, needed: int) -> None:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    if needed > free:
        raise Refusal(
            f"{title} needs {needed / 1e9:.1f} GB of system memory for the weights that are not on a GPU, and "
            f"{free / 1e9:.1f} GB is free. Close other programs, add swap or choose a smaller model."
        )


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the libraries' progress bars off the terminal, and transformers' table of keys, which is checked here."""
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()
    showing = [log for log in (diffusers.utils.logging, transformers.utils.logging) if log.is_progress_bar_enabled()]
    for log in showing:
        log.disable_progress_bar()
    try:
        yield
    finally:
        transformers.utils.logging.set_verbosity(verbosity)
        for log in showing:
            log.enable_progress_bar()
