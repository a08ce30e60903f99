"""Adds wgpui to the desktop's list of programs, for this user alone."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from wgpui import __version__
from wgpui.desktop import ICON
from wgpui.files import replacing
from wgpui_models.errors import Refusal

PACKAGE = Path(__file__).resolve().parents[1]
SUMMARY = "Generate video and music on this computer"
# A launcher starts with none of a shell's variables. These say where the user's things are.
KEPT_VARIABLES = "WGPUI_HOME", "HF_HOME", "HF_HUB_CACHE", "TRITON_CACHE_DIR"
# The values come as variables, so that no path is read as code.
MAKE_SHORTCUT = (
    "$link = (New-Object -ComObject WScript.Shell).CreateShortcut($env:LINK); $link.TargetPath = $env:TARGET; "
    "$link.Arguments = $env:ARGUMENTS; $link.IconLocation = $env:ICON; $link.WindowStyle = 7; $link.Save()"
)


def entry_path() -> Path:
    if sys.platform == "win32":
        return Path(os.environ["APPDATA"], "Microsoft", "Windows", "Start Menu", "Programs", "wgpui.lnk")
    if sys.platform == "darwin":
        return Path.home() / "Applications" / "wgpui.app"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "applications" / "wgpui.desktop"


def add() -> Path:
    path = entry_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        _write_shortcut(path, command())
    else:
        kept = [
            f"{name}={Path(value).expanduser().absolute()}" for name in KEPT_VARIABLES if (value := os.getenv(name))
        ]
        (write_bundle if sys.platform == "darwin" else write_desktop_entry)(path, ["/usr/bin/env", *kept, *command()])
    return path


def remove() -> Path:
    if not (path := entry_path()).exists():
        raise Refusal(f"There is no launcher entry at {path}.")
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    return path


def command() -> list[str]:
    """The way that this process was started: the scripts also keep their environment up to date."""
    checkout = PACKAGE.parent
    if not (checkout / "run.sh").exists():
        return [sys.executable, "-P", "-m", "wgpui", "--window"]
    if Path(sys.prefix).resolve() == checkout / ".venv":
        return [str(checkout / ("run.bat" if sys.platform == "win32" else "run.sh")), "--window"]
    return [sys.executable, str(checkout / "app.py"), "--window"]


def write_desktop_entry(path: Path, words: list[str]) -> None:
    """By freedesktop.org's Desktop Entry Specification: Exec is quoted, and then escaped as every value is."""
    quoted = ('"{}"'.format(re.sub(r'(["`$\\])', r"\\\1", word).replace("%", "%%")) for word in words)
    values = {"Type": "Application", "Name": "wgpui", "Comment": SUMMARY, "Exec": " ".join(quoted)}
    values |= {"Icon": str(PACKAGE / "ui" / "icon.svg"), "Categories": "AudioVideo;Video;", "StartupWMClass": "wgpui"}
    escapes = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
    lines = ["[Desktop Entry]", *(f"{key}={value.translate(escapes)}" for key, value in values.items())]
    with replacing(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_bundle(path: Path, words: list[str]) -> None:
    from PIL import Image

    script, icon = path / "Contents" / "MacOS" / "wgpui", path / "Contents" / "Resources" / "wgpui.icns"
    for file in script, icon:
        file.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f"#!/bin/sh\nexec {shlex.join(words)}\n", encoding="utf-8")
    script.chmod(0o755)
    with Image.open(ICON) as image:
        image.save(icon)
    about = {"CFBundleName": "wgpui", "CFBundleIdentifier": "local.wgpui", "CFBundlePackageType": "APPL"}
    about |= {"CFBundleExecutable": script.name, "CFBundleIconFile": icon.name, "CFBundleVersion": __version__}
    (path / "Contents" / "Info.plist").write_bytes(plistlib.dumps(about))


def _write_shortcut(path: Path, words: list[str]) -> None:
    values = {"LINK": str(path), "TARGET": words[0], "ARGUMENTS": subprocess.list2cmdline(words[1:]), "ICON": str(ICON)}
    shell = ["powershell", "-NoProfile", "-NonInteractive", "-Command", MAKE_SHORTCUT]
    done = subprocess.run(shell, env=os.environ | values, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Refusal(f"{path} cannot be written: {done.stderr.strip()}")
