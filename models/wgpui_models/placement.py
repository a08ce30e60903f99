"""Choose where a model's weights live from the free VRAM, and put them there with accelerate."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import accelerate
import torch
from accelerate.hooks import CpuOffload, ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from transformers import PreTrainedModel

Role = Literal["encoder", "denoiser", "vae"]  # with the VAE go the upsampler, other decoders and the vocoder
GIB = 2**30
HEADROOM = GIB  # library workspaces and the allocator's fragments
STREAMED_ENCODER = 5 * GIB // 2  # an encoder's largest layer is its embedding table: 2 GiB in UMT5-XXL and Gemma


class Placement(StrEnum):
    """On a GPU, each placement needs less VRAM than the one before, and is slower."""

    CPU = "on the CPU"
    GPU = "all on the GPU"
    STREAM_ENCODERS = "denoiser and VAE on the GPU, encoders streamed by layer"
    TAKE_TURNS = "one model on the GPU at a time, encoders streamed by layer"
    STREAM_BLOCKS = "denoiser streamed by block, encoders by layer"

    def leaner(self) -> "Placement | None":
        order = list(Placement)
        return None if self in (Placement.CPU, order[-1]) else order[order.index(self) + 1]

    def keeps_on_device(self, role: Role) -> bool:
        return self in (Placement.CPU, Placement.GPU) or (self is Placement.STREAM_ENCODERS and role != "encoder")


@dataclass(frozen=True)
class Footprint:
    """Bytes of weights, and of the working memory that one request needs on top of them."""

    encoders: int
    denoisers: tuple[int, ...]
    vae: int
    denoising: int
    decoding: int


def choose(footprint: Footprint, free_bytes: int) -> Placement:
    """The fastest placement that fits."""
    room = free_bytes - HEADROOM
    resident = sum(footprint.denoisers) + footprint.vae
    working = max(footprint.denoising, footprint.decoding)
    if footprint.encoders + resident + working <= room:
        return Placement.GPU
    if resident + max(working, min(footprint.encoders, STREAMED_ENCODER)) <= room:
        return Placement.STREAM_ENCODERS
    if max(footprint.denoisers) + footprint.denoising <= room:
        return Placement.TAKE_TURNS
    return Placement.STREAM_BLOCKS


def free_vram(device: torch.device, modules: Mapping[str, nn.Module]) -> int:
    """What the GPU would have free with `modules` taken off it."""
    held = sum(weight.nbytes for module in modules.values() for weight in module.parameters() if weight.is_cuda)
    pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + pooled + held


def apply(
    placement: Placement, modules: Mapping[str, nn.Module], roles: Mapping[str, Role], device: torch.device
) -> None:
    """Move `modules` from whatever placement they have to this one.

    The hooks go on the components, not on a pipeline, so that pipelines which share components share the placement.
    """
    taking_turns: list[nn.Module] = []
    for name, module in modules.items():
        _remove_hooks(module)
        if placement.keeps_on_device(roles[name]):
            continue
        module.to("cpu")
        if roles[name] == "encoder":
            accelerate.cpu_offload(module, device)
        elif roles[name] == "denoiser" and placement is Placement.STREAM_BLOCKS:
            blocks = getattr(module, "_no_split_modules", None) or getattr(module, "_repeated_blocks", None)
            accelerate.cpu_offload(module, device, preload_module_classes=blocks)
        else:
            taking_turns.append(module)
            add_hook_to_module(module, _TakeTurns(device, taking_turns))
    for name, module in modules.items():  # last, when the others have made room
        if placement.keeps_on_device(roles[name]):
            module.to(device)
            if placement is Placement.STREAM_ENCODERS:
                add_hook_to_module(module, _Resident(device))


def end_turn(modules: Mapping[str, nn.Module]) -> None:
    """Take off the GPU whichever model's turn it was."""
    for module in modules.values():
        if isinstance(getattr(module, "_hf_hook", None), _TakeTurns):
            module.to("cpu")


def _remove_hooks(module: nn.Module) -> None:
    if not hasattr(module, "_hf_hook"):
        return
    remove_hook_from_module(module, recurse=True)
    for part in module.modules():  # accelerate leaves the class's own forward bound on each instance
        if getattr(vars(part).get("forward"), "__func__", None) is type(part).forward:
            del part.forward
    if isinstance(module, PreTrainedModel):
        module.tie_weights()  # streaming unties them, and UMT5's embedding table would go to the GPU twice


class _Resident(ModelHook):
    """Does nothing but name the device: a pipeline finds it from the hooks only if every component has one."""

    def __init__(self, device: torch.device) -> None:
        self.execution_device = device


class _TakeTurns(CpuOffload):
    """accelerate's model offload, in any order: its own chain leaves the VAE on the GPU after it encodes an image."""

    def __init__(self, device: torch.device, group: list[nn.Module]) -> None:
        super().__init__(execution_device=device)
        self.group = group

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for other in self.group:
            if other is not module and next(other.parameters()).device.type != "cpu":
                other.to("cpu")
        return super().pre_forward(module, *args, **kwargs)
