"""Where results are kept, and how they are written."""

import os
import sys
import uuid
from pathlib import Path


def home() -> Path:
    """`WGPUI_HOME`, or the platform's user data folder. Spelled out here because this package needs only torch."""
    if chosen := os.environ.get("WGPUI_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local") / "wgpui"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Application Support" / "wgpui"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "wgpui"


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
