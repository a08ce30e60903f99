"""Qt's browser, as PyPI builds it, has no H.264 or AAC. Its players get a WebM copy; saving still gives the MP4."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import anyio
from starlette.datastructures import Headers
from starlette.responses import FileResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from wgpui.media.exporting import export
from wgpui_models.errors import Refusal

FILE_ROUTE = "/gradio_api/file="
MAX_COPIES = 64


class WebmForQt:
    def __init__(self, app: ASGIApp, outputs: Path, uploads: Path) -> None:
        self.app, self._served, self._copies = app, (outputs.resolve(), uploads), uploads / "playback"
        self._making = defaultdict[Path, anyio.Lock](anyio.Lock)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http" and (video := self._played_by_qt(scope)):
            async with self._making[video]:
                with suppress(Refusal):  # the player then says that it cannot play the file
                    answer = FileResponse(await anyio.to_thread.run_sync(self._copy_of, video))
        await answer(scope, receive, send)

    def _played_by_qt(self, scope: Scope) -> Path | None:
        headers, route = Headers(scope=scope), scope["path"]
        in_player = headers.get("sec-fetch-dest") == "video" and "QtWebEngine" in headers.get("user-agent", "")
        if not (in_player and route.startswith(FILE_ROUTE) and route.lower().endswith((".mp4", ".mov"))):
            return None
        path = Path(route.removeprefix(FILE_ROUTE)).resolve()
        return path if any(map(path.is_relative_to, self._served)) and path.is_file() else None

    def _copy_of(self, video: Path) -> Path:
        name = hashlib.sha256(f"{video}{video.stat().st_mtime_ns}".encode()).hexdigest()
        if not (copy := self._copies / f"{name}.webm").exists():
            for old in sorted(self._copies.glob("*.webm"), key=lambda path: path.stat().st_mtime)[:-MAX_COPIES]:
                old.unlink(missing_ok=True)
            export(video, copy)
        return copy
