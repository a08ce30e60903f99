"""List the models on offer, or download one."""

import argparse
from dataclasses import asdict
from typing import Any

from wgpui import units
from wgpui.any_model import AnyModel, download_size, is_downloaded, submit_download
from wgpui.cli.follow import follow
from wgpui.cli.terminal import confirm, print_json, say, table
from wgpui.home import Home
from wgpui.jobs import JobStore
from wgpui_models.catalog import CATALOG, SYNTHETIC, ModelSpec, resolve
from wgpui_models.errors import Refusal
from wgpui_models.hub import how_to_gain_access

INPUTS = {"refused": "text", "optional": "text or image", "required": "image"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--download", metavar="MODEL", help="download a catalog model or a hub id")
    parser.add_argument("--yes", action="store_true", help="download without asking")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    specs = list(CATALOG.values()) if arguments.download is None else [resolve(arguments.download)]
    if arguments.download is not None:
        with JobStore(Home.default()) as store:
            ensure_downloaded(store, specs[0], arguments.yes)
    if arguments.json:
        print_json({"format": "wgpui-models", "version": 1, "models": [_describe(spec) for spec in specs]})
        return
    rows = [
        (
            spec.name,
            "text or track" if spec.takes("track") else INPUTS[spec.start_image],
            "only" if spec.audio else "yes" if spec.sound else "no",
            units.file_size(spec.size_bytes),
            spec.licence,
            _availability(spec),
            spec.title,
        )
        for spec in specs
    ]
    print(table([("MODEL", "FROM", "SOUND", "SIZE", "LICENCE", "STATE", "TITLE"), *rows], right=[3], indent=""))
    if arguments.download is None:
        print(
            "\n--model also takes a diffusers folder, a hub id, or, to time this GPU with no download,"
            f"\n{SYNTHETIC}MODEL (random weights). Download one with: models --download MODEL"
        )


def ensure_downloaded(store: JobStore, spec: AnyModel, agreed: bool) -> None:
    """Shows the size and the licence, asks unless the user has `agreed`, then downloads."""
    if is_downloaded(spec):
        return
    size = units.file_size(download_size(spec))
    offer = f"{spec.title} needs a download of {size} from the Hugging Face hub. Licence: {spec.licence}."
    if spec.gated and spec.repo:
        offer += f" {how_to_gain_access(spec.repo)}"
    if agreed:
        say(offer)
    elif not confirm(f"{offer}\nDownload it?"):
        raise Refusal(f"{offer} Nothing was downloaded; add --yes to agree.")
    follow(store, submit_download(store, spec))


def _availability(spec: ModelSpec) -> str:
    return "ready" if is_downloaded(spec) else "not downloaded, gated" if spec.gated else "not downloaded"


def _describe(spec: ModelSpec) -> dict[str, Any]:
    names = ("name", "title", "description", "licence", "repo", "size_bytes", "start_image", "fps", "sound", "gated")
    rules = ("side_multiple", "frame_multiple")
    return {
        **{name: getattr(spec, name) for name in (*names, *rules)},
        "medium": spec.medium,
        "audio": spec.audio and asdict(spec.audio) | {"inputs": sorted(spec.audio.inputs)},
        "downloaded": is_downloaded(spec),
        "defaults": asdict(spec.defaults),
        "limits": asdict(spec.limits),
        "fixed": sorted(spec.fixed),
        "options": {option.name: list(option.choices) for option in spec.options},
        "words": dict(spec.words),
    }
