"""`generate --prompts`, shared out by accelerate."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny_pipelines
from support.running_app import ROOT, environment, free_port
from wgpui.cli import main
from wgpui.media.video import read_settings


def test_two_processes_share_a_prompt_file_and_a_rerun_skips_what_is_finished(home, store, tmp_path, capsys):
    prompts, folder = tmp_path / "prompts.txt", tmp_path / "clips"
    prompts.write_text("red\nblue\nred\n")
    small = [f"--{name}={value}" for name, value in tiny_pipelines.SMALL.items()]
    generate = [
        "generate",
        f"--model={tiny_pipelines.folder()}",
        *small,
        f"--prompts={prompts}",
        f"--output={folder}",
        "--json",
    ]
    # --multi_gpu is accelerate's way to start several processes. These are given no GPU.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", str(ROOT / "app.py")]
    loopback = environment(home, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    run = subprocess.run([*launch, *generate], env=loopback, capture_output=True, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stderr
    clips = json.loads(run.stdout)["clips"]
    assert [(clip["state"], read_settings(Path(clip["file"]))["prompt"]) for clip in clips] == [
        ("done", prompt) for prompt in ("red", "blue", "red")
    ]
    first, second, third = (store.get(clip["job"]) for clip in clips)
    assert (first.gpu == third.gpu != second.gpu, third.result["model_was_loaded"]) == (True, True)

    prompts.write_text("blue\nred\nred\n")
    assert main(generate) == 0
    again = json.loads(capsys.readouterr().out)["clips"]
    assert [(clip["state"], clip["file"]) for clip in again] == [("skipped", clips[at]["file"]) for at in (1, 0, 2)]
    assert len(store.recent()) == len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompts", "absent.txt"], "does not exist"),
        (["--prompts", "rows.csv"], "rows.csv, line 3: Steps must be"),
        (["--prompts", "rows.csv", "--prompt", "red"], "not both"),
        (["--prompt", "red", "--count", "0"], "number of seeds"),
        (["--prompt", "red", "--seeds", "1-3", "--output", "clip.mp4"], "must name a folder"),
    ],
)
def test_a_bad_batch_is_refused_before_any_job(store, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,steps\nred,2\nblue,0\n")
    assert main(["generate", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert store.recent() == []
