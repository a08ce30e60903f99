"""The tabs of the app, in order. A page is a `build(services, app, tab)` that lays it out and wires its events."""

from pathlib import Path

import gradio as gr

from wgpui.panel import html
from wgpui.ui import compare, generate, header, kernels, kernels_tune, models
from wgpui.ui.services import Services

PAGES = [
    ("Generate", generate.build),
    ("Models", models.build),
    ("Kernels", kernels.build),
    ("Tune", kernels_tune.build),
    ("Compare", compare.build),
]
STYLESHEETS = [*sorted(Path(__file__).parent.glob("*.css")), html.STYLESHEET]


def build_app(services: Services) -> gr.Blocks:
    with gr.Blocks(title="wgpui", analytics_enabled=False, fill_width=True) as app:
        header.build(services, app)
        with gr.Tabs(elem_id="pages"):
            for title, build in PAGES:
                with gr.Tab(title, id=title.lower()) as tab:
                    build(services, app, tab)
    return app
