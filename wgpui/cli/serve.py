"""Local video generation on tuned kernels. With no command, starts the web UI on 127.0.0.1."""

import argparse
import os

from wgpui.home import Home
from wgpui_models.errors import Refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="the web UI's port (default: the first free one from 7860)")
    parser.add_argument("--no-browser", action="store_true", help="don't open the web UI in a browser")


def run(arguments: argparse.Namespace) -> None:
    if arguments.port is not None and not 1 <= arguments.port <= 65535:
        raise Refusal(f"--port must be between 1 and 65535, not {arguments.port}.")
    # Gradio's own variables, set for some other app, could publish this one or widen what it serves.
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

    from wgpui.ui.server import serve

    serve(Home.default(), arguments.port, open_browser=not arguments.no_browser)
