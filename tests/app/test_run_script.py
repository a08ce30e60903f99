"""run.sh on a real virtual environment, with pip confined to wheels made here."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.running_app import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="run.sh chooses torch's build only on Linux")


def make_wheel(folder, name, version, needs=None):
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n" + (
        f"Requires-Dist: {needs}\n" if needs else ""
    )
    files = {
        f"{name}.py": "",
        f"{name}-{version}.dist-info/METADATA": about,
        f"{name}-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-{version}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def test_it_installs_resumes_and_follows_the_requirements_from_any_folder(tmp_path):
    checkout, wheels, elsewhere = (tmp_path / name for name in ("my checkout", "wheels", "elsewhere"))
    for folder in (checkout, wheels, elsewhere):
        folder.mkdir()
    shutil.copy(ROOT / "run.sh", checkout)
    (checkout / "app.py").write_text("import os, sys, torch, late; print(os.getcwd(), sys.argv[1:])")
    (checkout / "requirements.txt").write_text("torch>=2.11\nlate\n")
    (checkout / "requirements-upscale.txt").write_text("upscaler\n")
    (checkout / "requirements-window.txt").write_text("toolkit\n")
    (checkout / ".venv" / "bin").mkdir(parents=True)  # as a kill in the first second leaves it
    make_wheel(wheels, "torch", "2.11")
    make_wheel(wheels, "upscaler", "1.0", needs="torchvision")
    make_wheel(wheels, "toolkit", "1.0")
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    variables = os.environ | offline | {"PYTHON": sys.executable, "WGPUI_TORCH_INDEX": "", "PYTHONPATH": ""}

    def run(*flags):
        command = [checkout / "run.sh", "--prompt", "a red $circle *", *flags]
        return subprocess.run(command, cwd=elsewhere, env=variables, capture_output=True, text=True, timeout=180)

    stopped = run()
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "Run this again to resume" in stopped.stderr

    make_wheel(wheels, "late", "1.0")
    assert run().stdout == f"{elsewhere} ['--prompt', 'a red $circle *']\n"
    assert run().stderr == ""

    make_wheel(wheels, "added", "1.0")
    (checkout / "requirements.txt").write_text("torch>=2.11\nlate\nadded\n")
    assert re.findall(r"Successfully installed (\w+)", run("--window").stderr) == ["added", "toolkit"]
