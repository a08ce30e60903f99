"""What is known about a model before it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

StartImage = Literal["refused", "optional", "required"]
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Defaults:
    width: int
    height: int
    frames: int
    steps: int
    guidance: float
    negative_prompt: str = ""
    example_prompt: str = ""


@dataclass(frozen=True)
class ModelSpec:
    name: str  # `resolve(name)` gives this spec again
    title: str
    description: str
    family: str  # a module of `wgpui_models.families`
    licence: str
    defaults: Defaults
    fps: int
    side_multiple: int  # width and height are multiples of this
    frame_multiple: int  # the frame count is a multiple of this, plus one
    start_image: StartImage = "refused"
    size_bytes: int = 0  # of its files; approximate for a catalog row, where `download_size` asks the hub
    repo: str | None = None
    folder: Path | None = None
    synthetic: bool = False  # seeded random weights: real timings, meaningless pictures
    words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by kind, if it knows only a few
    architecture: Mapping[str, Config] = field(default_factory=dict)  # configuration of each component
    settings: Config = field(default_factory=dict)  # the pipeline's own arguments
