"""Serves the pages on 127.0.0.1, with a supervised worker behind them."""

import os
import signal
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from wgpui.home import Home
from wgpui.jobs import JobStore
from wgpui.jobs.recovery import adopt_orphans
from wgpui.media.images import MAX_FILE_BYTES
from wgpui.ui.pages import STYLESHEETS, build_app
from wgpui.ui.services import Services
from wgpui.worker.supervisor import Supervisor
from wgpui_models.errors import Refusal

HOST = "127.0.0.1"
# Both fonts ship inside Gradio, so the page asks no other host for anything. Their weight 600 lacks most letters.
THEME = gr.themes.Default(
    primary_hue="indigo",
    neutral_hue="slate",
    radius_size="lg",
    font=[gr.themes.LocalFont("IBM Plex Sans", (400, 700)), "system-ui", "sans-serif"],
    font_mono=[gr.themes.LocalFont("IBM Plex Mono", (400, 700)), "ui-monospace", "monospace"],
).set(button_primary_background_fill="*primary_600", button_primary_background_fill_hover="*primary_500")


class NoRelay:
    """Gradio's file routes also take a web address, which they fetch and pass on. wgpui serves only its own files."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relayed = "://" in scope.get("path", "")
        await (PlainTextResponse("Not allowed.", 403) if relayed else self.app)(scope, receive, send)


def serve(home: Home, port: int | None, open_browser: bool) -> None:
    """Runs until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        JobStore(home) as store,
        tempfile.TemporaryDirectory(prefix="wgpui-", ignore_cleanup_errors=True) as uploads,
    ):
        # Gradio serves all of its upload folder, which by default it shares with every other Gradio app.
        os.environ["GRADIO_TEMP_DIR"] = uploads
        os.environ["GRADIO_EXAMPLES_CACHE"] = uploads
        supervisor = Supervisor(store)
        url = launch(build_app(Services(store, supervisor)), home, port)
        adopt_orphans(store)
        with supervisor:
            print(f"wgpui is at {url} (Ctrl-C stops it). Results are saved in {home.outputs}", flush=True)
            if open_browser:
                webbrowser.open(url)
            while True:
                time.sleep(1)


def launch(app: gr.Blocks, home: Home, port: int | None) -> str:
    home.outputs.mkdir(exist_ok=True)
    # The host check keeps out a web site whose own name has been pointed at 127.0.0.1.
    guards = [Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]), Middleware(NoRelay)]
    try:
        _, url, _ = app.launch(
            server_name=HOST,
            server_port=port,
            share=False,
            allowed_paths=[str(home.outputs)],
            max_file_size=MAX_FILE_BYTES,
            app_kwargs={"middleware": guards},
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            run_history=False,
            footer_links=[],
            theme=THEME,
            css_paths=STYLESHEETS,
            favicon_path=Path(__file__).with_name("icon.svg"),
            prevent_thread_lock=True,
            quiet=True,
        )
    except OSError as error:
        taken = f"Port {port} is" if port else "The ports from 7860 on are"
        raise Refusal(f"{taken} in use or not open to you. Choose another with --port.") from error
    return url
