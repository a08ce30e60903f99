"""Settings that the user has saved under a name."""

from dataclasses import asdict, replace
from typing import Any

from filelock import FileLock

from wgpui.files import Format
from wgpui.home import Home
from wgpui.typed_fields import checked_fields
from wgpui_models.errors import Refusal
from wgpui_models.request import PATH_FIELDS, Request

PRESETS = Format("wgpui-presets", 1)
MAX_NAME_LENGTH, MAX_PRESETS = 100, 1_000
# What belongs to one clip, or means nothing without its input files.
PER_CLIP = {
    "prompt",
    "lyrics",
    "seed",
    *PATH_FIELDS,
    "video_strength",
    "task",
    "strength",
    "repaint_start",
    "repaint_end",
}


def names(home: Home) -> list[str]:
    return sorted(_read(home), key=str.casefold)


def save(home: Home, name: str, request: Request) -> None:
    """Replaces a preset of that name."""
    if not 0 < len(name := _tidy(name)) <= MAX_NAME_LENGTH:
        raise Refusal(f"A preset needs a name of 1 to {MAX_NAME_LENGTH} characters.")
    kept = {field: value for field, value in asdict(request).items() if field not in PER_CLIP}
    with _changing(home):
        presets = _read(home) | {name: checked_fields(kept, f"The preset {name}")}
        if len(presets) > MAX_PRESETS:
            raise Refusal(f"There are {MAX_PRESETS:,} presets, which is the limit. Delete one first.")
        PRESETS.write(home.presets, {"presets": presets}, indent=2)


def load(home: Home, name: str) -> Request:
    presets = _read(home)
    return Request(**checked_fields(presets[_known(presets, name)], f"The preset {name} in {home.presets}"))


def apply(preset: Request, request: Request) -> Request:
    """The preset, with the request's prompt, seed and input files."""
    return replace(preset, **{field: value for field, value in vars(request).items() if field in PER_CLIP})


def delete(home: Home, name: str) -> None:
    with _changing(home):
        presets = _read(home)
        del presets[_known(presets, name)]
        PRESETS.write(home.presets, {"presets": presets}, indent=2)


def _tidy(name: str) -> str:
    return " ".join(name.split())


def _known(presets: dict[str, Any], name: str) -> str:
    if _tidy(name) not in presets:
        raise Refusal(f"There is no preset named {name[:MAX_NAME_LENGTH]!r}.")
    return _tidy(name)


def _changing(home: Home) -> FileLock:
    home.root.mkdir(parents=True, exist_ok=True)
    return FileLock(home.presets.with_suffix(".lock"))


def _read(home: Home) -> dict[str, dict[str, Any]]:
    presets = PRESETS.read(home.presets).get("presets") if home.presets.exists() else {}
    if not isinstance(presets, dict) or not all(isinstance(preset, dict) for preset in presets.values()):
        raise Refusal(f"{home.presets} cannot be used; mend or delete it. It does not list presets by name.")
    return presets
