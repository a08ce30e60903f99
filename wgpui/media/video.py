"""MP4 files that play in any browser and on any phone, and WebM files. Both carry the settings that made them."""

import bisect
import io
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from wgpui.files import Format, replacing
from wgpui.media.footage import EXACT
from wgpui.media.tags import SETTINGS_TAG, read_tag
from wgpui_models.errors import GenerationFailed, Refusal
from wgpui_models.sound import CEILING, SILENCE, Sound

CLIP_SETTINGS = Format("wgpui-clip", 1)
BITS_PER_CHANNEL = 96_000
AAC_FRAME_S = 1024 / 44_100  # the sound is padded to a whole one
TICK = Fraction(1, 120_000)  # the frames of every usual rate are a whole number of these


class Coding(NamedTuple):
    container: str
    muxing: dict[str, str]
    video: str
    options: dict[str, str]
    audio: str
    rates: tuple[int, ...]  # of sound, that every player takes; any other becomes the first


REPEATABLE = {"x264-params": "cpu-independent=1"}  # or the same frames can give different files from run to run
MP4 = Coding("mp4", {"movflags": "+faststart"}, "libx264", {"crf": "16", **REPEATABLE}, "aac", (48_000, 44_100))
WEBM = Coding("webm", {}, "libvpx-vp9", {"crf": "20", "b": "0", "cpu-used": "4", "row-mt": "1"}, "libopus", (48_000,))


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    settings: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    sound: Sound | None = None,
    times: Sequence[Fraction] | None = None,
) -> None:
    """Writes uint8 sRGB frames [H, W, 3] as they come. The file appears only after all has been read back from it.

    It is an MP4 unless its name ends in .webm. An odd side gets its last line twice. `times`, for frames that are not
    evenly spaced, has the start of each in seconds and then the end of the last.
    """
    total, coming = len(times) - 1 if times else operator.length_hint(frames), map(_with_even_sides, frames)
    if (first := next(coming, None)) is None:
        raise GenerationFailed("There are no frames, so no video was saved.")
    (height, width, _), coding = first.shape, WEBM if path.suffix.lower() == ".webm" else MP4
    if times and len({end - start for start, end in itertools.pairwise(times)}) == 1:
        fps, times = float(1 / times[1]), None
    rate = Fraction(fps).limit_denominator(1001)
    tick, ticks = (TICK, [round(time / TICK) for time in times]) if times else (1 / rate, range(sys.maxsize))
    # An MP4 keeps uneven lengths only for frames that are stored in the order that they are shown.
    options = coding.options | ({"bf": "0"} if times else {})
    sound = sound and _with_headroom(sound, coding)
    with replacing(path) as partial:
        with av.open(str(partial), "w", format=coding.container, container_options=coding.muxing) as container:
            if settings is not None:
                container.metadata[SETTINGS_TAG] = CLIP_SETTINGS.dumps(settings)
            stream: Any = container.add_stream(coding.video, rate=rate, options=options, time_base=tick)
            stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
            codec = stream.codec_context
            codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            packets = deque(_encode_sound(container, sound, coding) if sound else ())

            def encode(frame: av.VideoFrame | None) -> None:
                for packet in stream.encode(frame):
                    packet.duration = ticks[bisect.bisect(ticks, packet.pts)] - packet.pts
                    container.mux(packet)

            for index, pixels in enumerate(itertools.chain([first], coming)):
                # Left to itself FFmpeg converts with the BT.601 matrix, whatever the stream's tags say.
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24").reformat(
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=EXACT,
                )
                frame.pts, frame.time_base = ticks[index], tick
                encode(frame)
                while packets and packets[0].pts * packets[0].time_base <= ticks[index] * tick:
                    container.mux(packets.popleft())
                count = index + 1
                if progress:
                    progress(count, total)
            encode(None)
            container.mux(list(packets))
        with av.open(str(partial)) as written:
            written.streams.video[0].thread_type = "AUTO"
            found = sum((frame.width, frame.height) == (width, height) for frame in written.decode(video=0))
        if found != (wanted := max(count, total)):
            raise GenerationFailed(f"The video file came out with {found} of its {wanted} frames, so it was not kept.")
        if sound is not None:
            _check_sound(read_sound(partial), float(ticks[count] * tick), max(1 / fps, AAC_FRAME_S))


def _with_even_sides(pixels: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    return np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge") if height % 2 or width % 2 else pixels


def _encode_sound(container: Any, sound: Sound, coding: Coding) -> list[Any]:
    """Adds a stream, and gives its packets. The encoder's delay comes before time zero, so players skip it."""
    channels = len(sound.samples)
    if channels > 2:
        raise GenerationFailed(f"The sound has {channels} channels, and wgpui writes one or two.")
    layout, rate = ("mono", "stereo")[channels - 1], sound.rate if sound.rate in coding.rates else coding.rates[0]
    stream = container.add_stream(coding.audio, rate=rate, layout=layout, bit_rate=channels * BITS_PER_CHANNEL)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), format="fltp", layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = sound.rate, 0, Fraction(1, sound.rate)
    return [*stream.encode(frame), *stream.encode()]


def _with_headroom(sound: Sound, coding: Coding) -> Sound:
    """Coding moves the peaks, in harsh sound by several decibels. Turns it down until it decodes without clipping."""
    while True:
        with av.open(trial := io.BytesIO(), "w", format=coding.container) as container:
            container.mux(_encode_sound(container, sound, coding))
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
        return np.stack([frame.to_ndarray(format="rgb24", interpolation=EXACT) for frame in container.decode(video=0)])


def read_settings(path: Path) -> dict[str, Any]:
    if (settings := settings_if_any(path)) is None:
        raise Refusal(f"{path} holds no wgpui settings. Another program made it, or removed them when saving it.")
    return settings


def settings_if_any(path: Path) -> dict[str, Any] | None:
    tag = read_tag(path)
    return CLIP_SETTINGS.loads(tag, f"The settings tag of {path}") if CLIP_SETTINGS.name in tag else None
