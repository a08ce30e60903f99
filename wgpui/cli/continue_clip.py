"""Go on from a clip's last frame, and join the two. What is left out takes the clip's own settings."""

import argparse
from dataclasses import asdict

from wgpui import finishing
from wgpui.cli import generate, options
from wgpui.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("clip", type=options.typed_path, metavar="FILE")
    generate.add_arguments(parser)
    parser.set_defaults(model=None)


def run(arguments: argparse.Namespace) -> None:
    notes: list[str] = []
    own = asdict(finishing.continuation(arguments.clip, notes))
    own |= own.pop("options")
    if arguments.model not in (None, own["model"]):  # sizes, steps and LoRAs suit only their own model
        own, notes = {name: own[name] for name in ("prompt", "continues")}, []
    if arguments.seconds is not None:
        own.pop("frames", None)
    for name, value in own.items():
        if getattr(arguments, name, None) in (None, "", []):
            setattr(arguments, name, value)
    for note in notes:
        say(note)
    generate.run(arguments)
