"""The tuning file as the worker sees it. Only the worker can tell what is stale, so it publishes a listing."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from wgpui.files import Format
from wgpui.gpu import current_gpu
from wgpui.home import Home

LISTING = Format("wgpui-tuning-list", 1)


def _path(home: Home) -> Path:
    return home.workers / f"gpu-{current_gpu()}-tuning.json"


def without_emulated_times(candidates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [found if found["family"] == "native" else found | {"ms": None} for found in candidates]


def publish_listing(home: Home) -> None:
    """Touches the GPU."""
    import wgpui_kernels as kernels
    from wgpui_kernels.targets import INTERPRETER

    rows = []
    for entry in kernels.tuning_file().entries():
        row = asdict(entry) | {"setup": entry.setup._asdict()}
        if entry.setup.target == INTERPRETER.name:
            row["candidates"] = without_emulated_times(row["candidates"])
        rows.append(row)
    LISTING.write(_path(home), {"entries": rows})


def read_listing(home: Home) -> list[dict[str, Any]]:
    try:
        return LISTING.read(_path(home))["entries"]
    except FileNotFoundError:
        return []
