"""Save a video as MP4, WebM, GIF or PNG frames, with its settings inside."""

import argparse

from wgpui.cli import options
from wgpui.cli.terminal import StatusLine
from wgpui.media import EXPORTS
from wgpui_models.errors import Refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=options.typed_path, metavar="FILE")
    endings = ", ".join(f"{suffix} for {title}" for suffix, title in EXPORTS.items())
    parser.add_argument("output", metavar="OUTPUT", help=f"ends in {endings}; or a new folder, for PNG frames")


def run(arguments: argparse.Namespace) -> None:
    from wgpui.media.exporting import export

    output, line = options.typed_path(arguments.output).absolute(), StatusLine()
    if output.suffix:
        output = options.writable_output(arguments.output, *EXPORTS)
    try:
        export(arguments.file, output, lambda done, total: line.show(f"Frame {done} of {total}", 10 * done // total))
    except OSError as error:
        raise Refusal(f"{output} cannot be written: {error.strerror}.") from error
    finally:
        line.clear()
    print(f"Saved {output}")
