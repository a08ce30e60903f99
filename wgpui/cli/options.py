"""Flags that several commands share."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from wgpui.home import Home
from wgpui.settings import Policy, load_policy
from wgpui_models.catalog import CATALOG, OPTIONS, STARTER
from wgpui_models.errors import Refusal
from wgpui_models.request import Request


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the clip", "A value that is left out takes the model's default.")
    group.add_argument("--model", default=STARTER.name, help="a name from `models`, a diffusers folder or a hub id")
    group.add_argument("--prompt", default="", help="what the video shows")
    group.add_argument("--negative-prompt", metavar="TEXT", help="what it should not show")
    group.add_argument("--image", metavar="FILE", help="a start image, for a model that takes one")
    group.add_argument("--width", type=int)
    group.add_argument("--height", type=int)
    group.add_argument("--frames", type=int)
    group.add_argument("--seconds", type=float, help="the length, in place of --frames")
    group.add_argument("--steps", type=int, help="denoising steps")
    group.add_argument("--guidance", type=float, help="how closely to follow the prompt; 1 turns guidance off")
    group.add_argument("--seed", type=int, help="default: a random one")
    add_option_arguments(parser)


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choices that only some models have")
    for name, option in OPTIONS.items():
        able = ", ".join(row.name for row in CATALOG.values() if row.offers(name))
        help_text = f"{option.help} Default: {option.default}. For {able}."
        group.add_argument(f"--{name}", choices=list(option.choices), help=help_text)


def options_from(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}


def request_from(arguments: argparse.Namespace) -> Request:
    names = ("model", "prompt", "negative_prompt", "width", "height", "frames", "seconds", "steps", "guidance", "seed")
    image = arguments.image and str(typed_path(arguments.image))
    return Request(image=image, options=options_from(arguments), **{name: getattr(arguments, name) for name in names})


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("kernels", "The default is what the app's settings hold: at first auto, exact.")
    group.add_argument("--kernels", metavar="FAMILY", help="auto, triton, native or stock, for every op")
    group.add_argument("--precision", metavar="P", help="exact")


def policy_from(arguments: argparse.Namespace, home: Home) -> Policy:
    policy = load_policy(home)
    if arguments.kernels is not None:
        # Without the remembered overrides, so that a timing carries the label that was asked for.
        policy = replace(policy, family=arguments.kernels, overrides={})
    if arguments.precision is not None:
        policy = replace(policy, precision=arguments.precision)
    return policy.checked()


def typed_path(text: str) -> Path:
    """A shell leaves the ~ alone in quotes and in --output=~/clip.mp4."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on a name such as ~clip.mp4)


def writable_output(text: str, suffix: str) -> Path:
    """Checked before the job, so that a mistyped path does not cost a generation."""
    path = typed_path(text).resolve()
    try:
        if path.is_dir():
            raise Refusal(f"The output {path} is a folder. Name a file in it, such as {path / ('clip' + suffix)}.")
        if path.suffix.lower() != suffix:
            raise Refusal(f"The output's name must end in {suffix}, and {path.name} does not.")
        if not path.parent.is_dir():
            raise Refusal(f"The output's folder {path.parent} does not exist.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise Refusal(f"The output {path} cannot be written: {error.strerror}.") from error
    return path
