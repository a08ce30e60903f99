"""The launcher entry, and the window's parts that need no display."""

import json
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from support.running_app import ROOT, wait_for
from wgpui.cli import main
from wgpui.desktop import launcher, opening, window

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they start Linux's launcher entries")
AWKWARD = ["my $HOME `id` 100%f", 'a "b" \\ it\'s', "ü\tx"]


@pytest.fixture
def has_pywebview(monkeypatch, tmp_path):
    monkeypatch.setattr(opening, "find_spec", lambda _: object())
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


def recorder(out):
    return [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[2:]), file=open(sys.argv[1], 'w'))", out]


def test_the_entry_is_added_with_its_icon_and_the_home_and_removed(has_pywebview, home, tmp_path, capsys):
    assert main(["launcher"]) == 0
    path = tmp_path / "applications" / "wgpui.desktop"
    entry = dict(line.split("=", 1) for line in path.read_text().splitlines()[1:])
    assert f'"WGPUI_HOME={home.root}"' in entry["Exec"]
    assert entry["Exec"].endswith((f'"{ROOT}/run.sh" "--window"', f'"{sys.executable}" "{ROOT}/app.py" "--window"'))
    assert Path(entry["Icon"]).read_text().startswith("<svg")
    assert main(["launcher", "--remove"]) == 0
    assert not path.exists()
    assert main(["launcher", "--remove"]) == 1
    assert "no launcher entry" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("gio"), reason="GLib's gio is not installed")
def test_the_desktop_passes_every_word_as_it_is(tmp_path):
    launcher.write_desktop_entry(entry := tmp_path / "a.desktop", [*recorder(str(out := tmp_path / "out")), *AWKWARD])
    subprocess.run(["gio", "launch", entry], check=True)
    assert json.loads(wait_for(lambda: out.exists() and out.read_text())) == AWKWARD


def test_a_macos_bundle_names_a_script_that_runs_and_an_icon_that_opens(tmp_path):
    launcher.write_bundle(tmp_path, [*recorder(str(out := tmp_path / "out")), *AWKWARD])
    about = plistlib.loads((tmp_path / "Contents" / "Info.plist").read_bytes())
    subprocess.run([tmp_path / "Contents" / "MacOS" / about["CFBundleExecutable"]], check=True)
    assert json.loads(out.read_text()) == AWKWARD
    with Image.open(tmp_path / "Contents" / "Resources" / about["CFBundleIconFile"]) as icon:
        assert icon.format == "ICNS"


def test_closing_asks_only_while_jobs_are_unfinished(home, store):
    assert window.closing_question(home) is None
    job = store.submit("generate", {})
    assert "1 unfinished job." in window.closing_question(home)
    store.cancel(job.id)
    assert window.closing_question(home) is None


@pytest.mark.parametrize("arguments", [["--window"], ["launcher"]])
def test_without_pywebview_the_extra_is_named(arguments, monkeypatch, capsys):
    monkeypatch.setattr(opening, "find_spec", lambda _: None)
    assert main(arguments) == 1
    assert "[window]" in capsys.readouterr().err


def test_a_window_with_no_display_is_refused(has_pywebview, monkeypatch, capsys):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    assert main(["--window"]) == 1
    assert "no display" in capsys.readouterr().err
