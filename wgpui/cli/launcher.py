"""Add wgpui to the desktop's list of programs, to open in a window of its own."""

import argparse

from wgpui.cli.terminal import printable
from wgpui.desktop import launcher
from wgpui.desktop.opening import require_pywebview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="take the entry away again")


def run(arguments: argparse.Namespace) -> None:
    if arguments.remove:
        print(printable(f"Removed {launcher.remove()}."))
        return
    require_pywebview()  # an entry that fails has no terminal to say why
    print(printable(f"wgpui is now among your programs: {launcher.add()}"))
