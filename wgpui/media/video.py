"""MP4 files that play in any browser and on any phone, and carry the settings that made them."""

import io
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from wgpui.files import Format, replacing
from wgpui.media.tracks import open_media
from wgpui_models.errors import GenerationFailed, Refusal
from wgpui_models.sound import CEILING, SILENCE, Sound

CLIP_SETTINGS = Format("wgpui-clip", 1)
SETTINGS_TAG = "comment"  # a standard tag, so it survives a remux and other tools show it
QUALITY = "16"  # x264's constant rate factor
REPEATABLE = "cpu-independent=1"  # or the same frames can give different files from run to run
SOUND_RATES = (48_000, 44_100)  # what every player takes; any other becomes the first
BITS_PER_CHANNEL = 96_000


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    settings: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    sound: Sound | None = None,
) -> None:
    """Writes uint8 sRGB frames [H, W, 3] as they come. The file appears only after all has been read back from it."""
    total, coming = operator.length_hint(frames), iter(frames)
    first = next(coming, None)
    height, width = (0, 0) if first is None else first.shape[:2]
    if first is None or width % 2 or height % 2:
        raise GenerationFailed(f"H.264 needs at least one frame and even sides, not {total} of {width}×{height}.")
    rate = Fraction(fps).limit_denominator(1001)
    sound = sound and _with_headroom(sound)
    with replacing(path) as partial:
        with av.open(str(partial), "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
            if settings is not None:
                container.metadata[SETTINGS_TAG] = CLIP_SETTINGS.dumps(settings)
            stream = container.add_stream("libx264", rate=rate, options={"crf": QUALITY, "x264-params": REPEATABLE})
            stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
            codec = stream.codec_context
            codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            packets = deque(_encode_sound(container, sound) if sound else ())
            for index, pixels in enumerate(itertools.chain([first], coming)):
                # Left to itself FFmpeg converts with the BT.601 matrix, whatever the stream's tags say.
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24").reformat(
                    format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts, frame.time_base = index, 1 / rate
                container.mux(stream.encode(frame))
                while packets and packets[0].pts * packets[0].time_base <= index / rate:
                    container.mux(packets.popleft())
                count = index + 1
                if progress:
                    progress(count, total)
            container.mux([*stream.encode(), *packets])
        with av.open(str(partial)) as written:
            written.streams.video[0].thread_type = "AUTO"
            found = sum((frame.width, frame.height) == (width, height) for frame in written.decode(video=0))
        if found != count:
            raise GenerationFailed(f"The video file came out with {found} of its {count} frames, so it was not kept.")
        if sound is not None:
            _check_sound(read_sound(partial), count / fps, 1 / fps)


def _encode_sound(container: Any, sound: Sound) -> list[Any]:
    """Adds an AAC stream, and gives its packets. The encoder's delay comes before time zero, so players skip it."""
    channels = len(sound.samples)
    if channels > 2:
        raise GenerationFailed(f"The sound has {channels} channels, and wgpui writes one or two.")
    layout, rate = ("mono", "stereo")[channels - 1], sound.rate if sound.rate in SOUND_RATES else SOUND_RATES[0]
    stream = container.add_stream("aac", rate=rate, layout=layout, bit_rate=channels * BITS_PER_CHANNEL)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), format="fltp", layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = sound.rate, 0, Fraction(1, sound.rate)
    return [*stream.encode(frame), *stream.encode()]


def _with_headroom(sound: Sound) -> Sound:
    """AAC moves the peaks, in harsh sound by several decibels. Turns it down until it decodes without clipping."""
    while True:
        with av.open(trial := io.BytesIO(), "w", format="mp4") as container:
            container.mux(_encode_sound(container, sound))
        coded = read_sound(io.BytesIO(trial.getvalue()))
        if coded is None or not coded.peak >= 1:
            return sound
        sound = Sound(sound.samples * np.float32(CEILING / coded.peak), sound.rate)


def _check_sound(found: Sound | None, seconds: float, tolerance: float) -> None:
    if found is None or not SILENCE / 2 < found.peak < 1:
        raise GenerationFailed("The video file's sound came out silent or damaged, so it was not kept.")
    if abs(found.seconds - seconds) > tolerance:
        raise GenerationFailed(
            f"The video file came out with {found.seconds:.2f} s of sound for {seconds:.2f} s of picture, "
            "so it was not kept."
        )


def read_sound(file: Path | BinaryIO) -> Sound | None:
    """From time zero, as a player would have it."""
    with av.open(str(file) if isinstance(file, Path) else file, "r") as container:
        frames = list(container.decode(audio=0)) if container.streams.audio else []
        if not frames:
            return None
        as_floats, rate = av.AudioResampler("fltp"), frames[0].sample_rate
        samples = np.concatenate(
            [piece.to_ndarray() for frame in frames for piece in as_floats.resample(frame)], axis=1
        )
        # An MP3's first sample is stamped with the encoder's delay, which is not silence to be played.
        late = round((frames[0].time or 0) * rate) if container.format.name != "mp3" else 0
        return Sound(np.pad(samples, ((0, 0), (max(late, 0), 0)))[:, max(-late, 0) :], rate)


def read_frames(path: Path) -> np.ndarray:
    """uint8 frames [T, H, W, 3], converted as the file's colour tags say."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with path.open("rb") as file, open_media(file) as container:
            tag = container.metadata.get(SETTINGS_TAG, "")
    except (av.FFmpegError, OSError) as error:
        raise Refusal(f"{path} cannot be read as an MP4, WAV, FLAC or MP3 file: {error.strerror}.") from error
    if CLIP_SETTINGS.name not in tag:
        raise Refusal(f"{path} holds no wgpui settings. Another program made it, or removed them when saving it.")
    return CLIP_SETTINGS.loads(tag, f"The settings tag of {path}")
