"""A comparison as one HTML file that needs nothing else: no network, no plotting library, and the clips inside."""

import base64
from collections.abc import Callable
from pathlib import Path

from markupsafe import Markup

import wgpui
from wgpui.compare.summary import CompareSummary
from wgpui.files import replacing
from wgpui.home import Home
from wgpui.jobs import Job
from wgpui.panel import html

CLIPS = ("left", "right", "difference")
APP_STYLESHEET = Path(wgpui.__file__).with_name("ui") / "app.css"


def clip_addresses(home: Home, summary: CompareSummary, address: Callable[[str], str]) -> dict[str, str] | None:
    """None in quick mode, and if a clip has been deleted."""
    videos = summary.result["videos"]
    if not videos or not all(home.absolute(videos[name]).is_file() for name in CLIPS):
        return None
    return {name: address(videos[name]) for name in CLIPS}


def save_report(home: Home, job: Job, path: Path | None = None) -> Path:
    def embedded(stored_path: str) -> str:
        return f"data:video/mp4;base64,{base64.b64encode(home.absolute(stored_path).read_bytes()).decode()}"

    summary = CompareSummary(job)
    page = html.render(
        "report",
        s=summary,
        clips=clip_addresses(home, summary, embedded),
        version=wgpui.__version__,
        styles=Markup("\n".join(sheet.read_text(encoding="utf-8") for sheet in (APP_STYLESHEET, html.STYLESHEET))),
        script=Markup(html.PLAYER_SCRIPT.read_text(encoding="utf-8")),
    )
    path = path or home.outputs / f"{job.stem}-report.html"
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path
