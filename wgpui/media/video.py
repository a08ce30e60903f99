"""MP4 files that play in any browser and on any phone, and carry the settings that made them."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from wgpui.files import Format, replacing
from wgpui_models.errors import GenerationFailed, Refusal

CLIP_SETTINGS = Format("wgpui-clip", 1)
SETTINGS_TAG = "comment"  # a standard tag, so it survives a remux and other tools show it
QUALITY = "16"  # x264's constant rate factor


def write_video(
    path: Path,
    frames: np.ndarray,
    fps: float,
    settings: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes uint8 sRGB frames [T, H, W, 3]. The file appears only after every frame has been read back from it."""
    count, height, width, _ = frames.shape
    if count == 0 or width % 2 or height % 2:
        raise GenerationFailed(f"H.264 needs at least one frame and even sides, not {count} of {width}×{height}.")
    rate = Fraction(fps).limit_denominator(1001)
    with replacing(path) as partial:
        with av.open(str(partial), "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
            if settings is not None:
                container.metadata[SETTINGS_TAG] = CLIP_SETTINGS.dumps(settings)
            stream = container.add_stream("libx264", rate=rate, options={"crf": QUALITY})
            stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
            codec = stream.codec_context
            codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            for index, pixels in enumerate(frames):
                # Left to itself FFmpeg converts with the BT.601 matrix, whatever the stream's tags say.
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24").reformat(
                    format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts, frame.time_base = index, 1 / rate
                container.mux(stream.encode(frame))
                if progress:
                    progress(index + 1, count)
            container.mux(stream.encode())
        with av.open(str(partial)) as written:
            written.streams.video[0].thread_type = "AUTO"
            found = sum((frame.width, frame.height) == (width, height) for frame in written.decode(video=0))
        if found != count:
            raise GenerationFailed(f"The video file came out with {found} of its {count} frames, so it was not kept.")


def read_frames(path: Path) -> np.ndarray:
    """uint8 frames [T, H, W, 3], converted as the file's colour tags say."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        # As an open file of a fixed format: FFmpeg would take some names for addresses, and follows playlists.
        with path.open("rb") as file, av.open(file, "r", format="mp4", metadata_errors="replace") as container:
            tag = container.metadata.get(SETTINGS_TAG, "")
    except (av.FFmpegError, OSError) as error:
        raise Refusal(f"{path} cannot be read as an MP4 file: {error.strerror}.") from error
    if CLIP_SETTINGS.name not in tag:
        raise Refusal(f"{path} holds no wgpui settings. Another program made it, or removed them when saving it.")
    return CLIP_SETTINGS.loads(tag, f"The settings tag of {path}")
