"""The models on offer, and how a name, a folder or a hub id becomes a `ModelSpec`. Imports no torch."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from wgpui_models import architectures, folders, hub, starter
from wgpui_models.errors import Refusal
from wgpui_models.spec import Config, Defaults, ModelSpec

__all__ = ["CATALOG", "STARTER", "SYNTHETIC", "Defaults", "ModelSpec", "resolve"]

SYNTHETIC = "synthetic:"
MAX_NAME_LENGTH = 4096
HUB_ID = re.compile(r"(?:https://(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/tree/main)?/?", re.ASCII)

STARTER = ModelSpec(
    name="starter-video",
    title="Starter (built in)",
    description="A tiny trained Wan pipeline that needs no download. It draws one coloured shape moving on a dark "
    "background, and nothing else.",
    family="wan",
    licence="MIT",
    defaults=Defaults(
        starter.SIDE, starter.SIDE, starter.FRAMES, starter.STEPS, starter.GUIDANCE, "", "a red circle moving left"
    ),
    fps=starter.FPS,
    side_multiple=16,
    frame_multiple=4,
    size_bytes=sum(file.stat().st_size for file in starter.FOLDER.glob("*/*")),
    folder=starter.FOLDER,
    words={"colour": tuple(starter.COLOURS), "shape": starter.SHAPES, "direction": tuple(starter.DIRECTIONS)},
    architecture=starter.ARCHITECTURE,
)

_WAN_480P = Defaults(
    width=832,
    height=480,
    frames=81,
    steps=50,
    guidance=5.0,
    negative_prompt="Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, "
    "static, overall gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, "
    "poorly drawn hands, poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, "
    "messy background, three legs, many people in the background, walking backwards",
    example_prompt="A cat walks through tall grass at sunrise, the camera following close behind",
)
_wan = partial(
    ModelSpec, family="wan", licence="Apache-2.0", defaults=_WAN_480P, fps=16, side_multiple=16, frame_multiple=4
)

_ROWS = (
    STARTER,
    _wan(
        name="wan2.1-t2v-1.3b",
        title="Wan 2.1 1.3B",
        description="Text to video at 480p. The smallest and quickest Wan.",
        repo="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        size_bytes=29 * 10**9,
        architecture={"transformer": architectures.WAN_1B3, "vae": architectures.WAN21_VAE},
    ),
    _wan(
        name="wan2.1-t2v-14b",
        title="Wan 2.1 14B",
        description="Text to video at 480p or 720p.",
        repo="Wan-AI/Wan2.1-T2V-14B-Diffusers",
        size_bytes=80 * 10**9,
        architecture={"transformer": architectures.WAN_14B, "vae": architectures.WAN21_VAE},
    ),
    _wan(
        name="wan2.1-i2v-14b-480p",
        title="Wan 2.1 14B, image to video",
        description="Animates a start image at 480p.",
        repo="Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        size_bytes=90 * 10**9,
        start_image="required",
        architecture={
            "image_encoder": architectures.SHALLOW_CLIP,
            "transformer": architectures.WAN21_I2V_14B,
            "vae": architectures.WAN21_VAE,
        },
    ),
    _wan(
        name="wan2.2-ti2v-5b",
        title="Wan 2.2 5B",
        description="Text or a start image to video at 720p and 24 frames a second.",
        repo="Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        size_bytes=34 * 10**9,
        defaults=replace(_WAN_480P, width=1280, height=704, frames=121),
        fps=24,
        side_multiple=32,
        start_image="optional",
        architecture={"transformer": architectures.WAN_5B, "vae": architectures.WAN22_VAE},
        settings={"expand_timesteps": True},
    ),
    _wan(
        name="wan2.2-t2v-a14b",
        title="Wan 2.2 A14B",
        description="Text to video at 480p or 720p, with one 14B denoiser for high noise and one for low.",
        repo="Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        size_bytes=126 * 10**9,
        architecture={
            "transformer": architectures.WAN_14B,
            "transformer_2": architectures.WAN_14B,
            "vae": architectures.WAN21_VAE,
        },
        settings={"boundary_ratio": 0.875},
    ),
    _wan(
        name="wan2.2-i2v-a14b",
        title="Wan 2.2 A14B, image to video",
        description="Animates a start image at 480p or 720p, with two 14B denoisers.",
        repo="Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        size_bytes=126 * 10**9,
        start_image="required",
        architecture={
            "transformer": architectures.WAN22_I2V_14B,
            "transformer_2": architectures.WAN22_I2V_14B,
            "vae": architectures.WAN21_VAE,
        },
        settings={"boundary_ratio": 0.9},
    ),
)
CATALOG: dict[str, ModelSpec] = {row.name: row for row in _ROWS}


def _like_wan(index: Config, configs: Mapping[str, Config]) -> ModelSpec:
    """The row whose defaults suit a Wan folder, with the folder's own size rules."""
    for needed in ("tokenizer", "text_encoder", "transformer", "vae", "scheduler"):
        if needed not in folders.components(dict(index)):
            raise Refusal(f"This model's {folders.INDEX} names no {needed}.")
    denoiser, vae, two_denoisers = configs["transformer"], configs["vae"], "transformer_2" in configs
    if denoiser.get("pos_embed_seq_len"):
        raise Refusal("This model needs both a first and a last frame. wgpui gives a model only a start image.")
    if starter.ARCHITECTURE["transformer"].items() <= denoiser.items():
        return STARTER
    if index.get("expand_timesteps"):
        name = "wan2.2-ti2v-5b"
    elif index["_class_name"] == "WanImageToVideoPipeline":
        name = "wan2.2-i2v-a14b" if two_denoisers else "wan2.1-i2v-14b-480p"
    else:
        name = "wan2.2-t2v-a14b" if two_denoisers else "wan2.1-t2v-1.3b"
    return replace(
        CATALOG[name],
        side_multiple=int(vae.get("scale_factor_spatial") or 8) * int(denoiser.get("patch_size", (1, 2, 2))[1]),
        frame_multiple=int(vae.get("scale_factor_temporal") or 4),
        settings={key: index[key] for key in ("boundary_ratio", "expand_timesteps") if key in index},
    )


_PIPELINES: dict[str, Callable[[Config, Mapping[str, Config]], ModelSpec]] = {
    "WanPipeline": _like_wan,
    "WanImageToVideoPipeline": _like_wan,
}


def resolve(model: str | os.PathLike[str]) -> ModelSpec:
    """A catalog name, `synthetic:<catalog name>`, a diffusers folder or a hub id. Only the last may use the network."""
    text = os.fspath(model).strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”", "‘’"):
        text = text[1:-1].strip()
    if not text:
        raise Refusal(f"Name a model: {', '.join(CATALOG)}, a diffusers folder or a hub id.")
    if len(text) > MAX_NAME_LENGTH or "\0" in text:
        raise Refusal(f"A model's name or path has at most {MAX_NAME_LENGTH} characters, none of them NUL.")
    if text.lower().startswith(SYNTHETIC):
        return _synthetic(_row(text[len(SYNTHETIC) :].strip()))
    if text.lower() in CATALOG:
        return CATALOG[text.lower()]
    try:
        path = Path(text).expanduser()
        if path.exists():
            return _from_folder(path.resolve())
    except (OSError, RuntimeError) as error:
        raise Refusal(f"{text} cannot be read: {error}") from None
    if hub_id := HUB_ID.fullmatch(text):
        known = [row for row in _ROWS if row.repo and row.repo.lower() == hub_id[1].lower()]
        if known or not path.parent.is_dir():
            return known[0] if known else _from_hub(hub_id[1])
    if "/" in text or "\\" in text:
        raise Refusal(f"The folder {path} does not exist.")
    return _row(text)


def _row(name: str) -> ModelSpec:
    if name.lower() in CATALOG:
        return CATALOG[name.lower()]
    close = difflib.get_close_matches(name.lower(), CATALOG, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The catalog has {', '.join(CATALOG)}."
    raise Refusal(f"There is no model named {name!r}. {hint}")


def _synthetic(row: ModelSpec) -> ModelSpec:
    return replace(
        row,
        name=SYNTHETIC + row.name,
        title=f"{row.title}, synthetic weights",
        description=f"The architecture of {row.title} with seeded random weights, to tune and time this GPU with no "
        "download. Its videos are noise.",
        licence="MIT",
        size_bytes=0,
        repo=None,
        folder=None,
        synthetic=True,
        words={},
    )


def _describe(folder: Path) -> ModelSpec:
    index = folders.read_index(folder)
    pipeline = index.get("_class_name")
    if isinstance(pipeline, list):
        raise Refusal("This model's pipeline is custom code, which wgpui never runs.")
    if not isinstance(pipeline, str) or pipeline not in _PIPELINES:
        raise Refusal(f"The pipeline class in {folder} is {pipeline!r}. wgpui runs {' and '.join(_PIPELINES)}.")
    configs = folders.read_configs(folder, index)
    try:
        spec = _PIPELINES[pipeline](index, configs)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise Refusal(f"A config.json in {folder} has a value of the wrong kind: {error}") from None
    if min(spec.side_multiple, spec.frame_multiple) < 1:
        raise Refusal(f"A config.json in {folder} has a scale factor or patch size below 1.")
    return replace(spec, architecture=configs, repo=None, folder=None)


def _from_folder(path: Path) -> ModelSpec:
    if path.is_file() and path.name != folders.INDEX:
        raise Refusal(f"{path} is a single file. Name a diffusers pipeline folder: the one that holds {folders.INDEX}.")
    folder = path.parent if path.is_file() else path
    return replace(
        _describe(folder),
        name=str(folder),
        title=folder.name,
        description=f"The diffusers pipeline in {folder}.",
        licence="that of its publisher",
        size_bytes=sum(weights.file_bytes for weights in folders.check(folder).values()),
        folder=folder,
    )


@cache
def _from_hub(repo: str) -> ModelSpec:
    licence, size = f"see the model card of {repo}", 0
    folder = hub.cached_folder(repo)
    try:
        size = sum(weights.file_bytes for weights in folders.check(folder).values()) if folder else 0
    except Refusal:
        folder = None
    if folder is None:
        listing = hub.listing(repo)
        folder = hub.fetch_configs(repo, listing)
        licence, size = listing.licence or licence, sum(listing.files.values())
    return replace(
        _describe(folder),
        name=repo,
        title=repo,
        description=f"The diffusers pipeline {repo} from the Hugging Face hub.",
        licence=licence,
        size_bytes=size,
        repo=repo,
    )
