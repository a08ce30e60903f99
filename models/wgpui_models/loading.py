"""Load a model's parts straight into their dtype and place, and route them through the kernel dispatch."""

import gc
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import diffusers
import psutil
import torch
import transformers
from torch import nn
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from wgpui_models import folders, hub, placement, synthetic
from wgpui_models.download import is_downloaded, locate
from wgpui_models.errors import Refusal
from wgpui_models.families import Component, Family, Job, family_of
from wgpui_models.placement import Footprint, Placement, Role
from wgpui_models.request import Request
from wgpui_models.routing import RouteReport, route
from wgpui_models.spec import ModelSpec

Progress = Callable[[str, int, int], None]
CPU = torch.device("cpu")
FILE_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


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

    @property
    def family(self) -> Family:
        return family_of(self.spec)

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
        _check_host_memory(self.spec, sum(self.weight_bytes[name] for name in leaving))
        try:
            placement.apply(wanted, self.modules(), roles, self.device)
            self.placement = wanted
        except torch.OutOfMemoryError:
            if (leaner := wanted.leaner()) is None:
                raise
            self.place(leaner)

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
        self.pipe = None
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
    dtype = dtype or _dtype_for(device)
    with _quiet():  # importing diffusers' image pipelines warns of torchvision, which they don't need
        family = family_of(spec)
    source = _Synthetic(spec, device) if spec.synthetic else _Folder(spec)
    dtypes = {name: torch.float32 if family.COMPONENTS[name].fp32 else dtype for name in source.parameters}
    weight_bytes = {name: count * dtypes[name].itemsize for name, count in source.parameters.items()}

    where = pin or Placement.CPU
    if device.type == "cuda" and pin is None:
        usual = Job(
            "", "", spec.defaults.width, spec.defaults.height, spec.defaults.frames, seconds=spec.defaults.seconds
        )
        where = placement.choose(_footprint(spec, weight_bytes, usual), placement.free_vram(device, {}))
    homes = {name: device if where.keeps_on_device(family.COMPONENTS[name].role) else CPU for name in weight_bytes}
    copied = [name for name in homes if homes[name] == CPU and not source.is_mapped(name, dtypes[name])]
    _check_host_memory(spec, sum(weight_bytes[name] for name in copied))

    report = progress or (lambda *_: None)
    report("load", 0, len(weight_bytes))
    with _quiet():
        parts = source.small_parts()
        for done, name in enumerate(weight_bytes, start=1):
            parts[name] = source.module(name, family.COMPONENTS[name], dtypes[name], homes[name]).requires_grad_(False)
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


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _footprint(spec: ModelSpec, weight_bytes: Mapping[str, int], job: Job) -> Footprint:
    family = family_of(spec)

    def sizes(role: Role) -> tuple[int, ...]:
        return tuple(size for name, size in weight_bytes.items() if family.COMPONENTS[name].role == role)

    return Footprint(sum(sizes("encoder")), sizes("denoiser"), sum(sizes("vae")), *family.working_bytes(job))


def _check_host_memory(spec: ModelSpec, needed: int) -> None:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    if needed > free:
        raise Refusal(
            f"{spec.title} needs {needed / 1e9:.1f} GB of system memory for the weights that are not on a GPU, and "
            f"{free / 1e9:.1f} GB is free. Close other programs, add swap or choose a smaller model."
        )


@contextmanager
def _quiet() -> Iterator[None]:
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


class _Synthetic:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        components = family_of(spec).COMPONENTS
        self.device, self.settings = device, spec.settings
        self.skeletons = {
            name: synthetic.skeleton(components[name].class_for(config), config)
            for name, config in spec.architecture.items()
        }
        self.parameters = {name: sum(p.numel() for p in model.parameters()) for name, model in self.skeletons.items()}

    def is_mapped(self, name: str, dtype: torch.dtype) -> bool:
        return False

    def small_parts(self) -> dict[str, Any]:
        return {}

    def module(self, name: str, component: Component, dtype: torch.dtype, home: torch.device) -> nn.Module:
        return synthetic.fill(self.skeletons[name], name, dtype, self.device, home)


class _Folder:
    def __init__(self, spec: ModelSpec) -> None:
        folder = hub.cached_folder(spec.repo) if spec.repo and is_downloaded(spec) else spec.folder
        if folder is None:
            raise Refusal(f"{spec.title} is not downloaded yet.")
        self.pipeline, self.paths = folders.Pipeline(folder), locate(spec)
        self.weights = folders.check_parts(self.paths)
        self.settings = {name: self.pipeline.index.get(name, value) for name, value in spec.settings.items()}
        self.parameters = {name: weights.parameters for name, weights in self.weights.items()}

    def is_mapped(self, name: str, dtype: torch.dtype) -> bool:
        """Weights that need no conversion stay mapped from their file, and the system can page them out."""
        return FILE_DTYPES[dtype] in self.weights[name].dtypes and len(self.weights[name].dtypes) == 1

    def small_parts(self) -> dict[str, Any]:
        parts = {}
        for name in self.paths.keys() - self.weights.keys():
            with self._reading(name) as path:
                if "scheduler" in name:
                    parts[name] = self._scheduler_class(name).from_pretrained(path)
                else:
                    loader: Any = transformers.AutoTokenizer if "tokenizer" in name else AutoImageProcessor
                    parts[name] = loader.from_pretrained(path, trust_remote_code=False)
        return parts

    def module(self, name: str, component: Component, dtype: torch.dtype, home: torch.device) -> nn.Module:
        with self._reading(name) as path:
            model, report = component.class_for(folders.read_config(name, path)).from_pretrained(
                path,
                dtype=dtype,
                device_map=None if home == CPU else {"": home},
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):  # the libraries only warn, and leave these random or empty
            raise Refusal(
                f"{path} lacks {len(missing)} of the weights that its config.json needs, such as {missing[0]}."
            )
        return model

    def _scheduler_class(self, name: str) -> Any:
        class_name = self.pipeline.class_of(name)
        found = getattr(diffusers.schedulers, class_name or "", None)
        if not (isinstance(found, type) and issubclass(found, diffusers.SchedulerMixin)):
            raise ValueError(f"diffusers has no scheduler named {class_name}")
        return found

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.paths[name]
        except torch.OutOfMemoryError:
            raise Refusal(f"The GPU ran out of memory while loading the {name}. Close other programs on it.") from None
        except Exception as error:  # tokenizers raises a bare Exception for a damaged file
            cause = textwrap.shorten(str(error), 300) or type(error).__name__
            raise Refusal(f"{self.paths[name]} cannot be loaded: {cause}") from error
