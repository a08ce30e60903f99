"""Turns a video as a phone or an editor saved it into upright 8-bit frames, each with its own time, and its sound."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation

from wgpui.media import hdr
from wgpui.media.tracks import MAX_SECONDS, decode_sound, open_media
from wgpui_models.errors import Refusal
from wgpui_models.sound import SILENCE, Sound

MAX_FILE_BYTES = 2_000_000_000
MAX_SIDE, MAX_PIXELS = 8192, 36_000_000  # above 8K
MAX_FRAMES = 36_000
END_SLACK_S = 0.25  # by which a whole file may end before its stated length
PHOTO_BRANDS = ("heic", "heix", "mif1", "avif")
UNTAGGED, HD_SIDE = 2, 720  # players take an untagged picture of this size for BT.709, and a smaller one for BT.601
# FFmpeg's quicker conversion loses a level each way, which would add up over a clip that is continued many times.
EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP


@dataclass(frozen=True)
class Footage:
    path: Path
    width: int  # as a player shows it
    height: int
    times: tuple[Fraction, ...]  # in seconds from 0: when each frame starts, and then when the last one ends
    start: Fraction  # the file's own time of the first frame
    turn: tuple[int, ...]  # a, b, c and d of the display matrix
    has_sound: bool
    is_hdr: bool

    @property
    def frames(self) -> int:
        return len(self.times) - 1

    @property
    def seconds(self) -> float:
        return float(self.times[-1])

    @property
    def fps(self) -> float:
        """The mean, where it varies."""
        return float(self.frames / self.times[-1])

    def covering(self, width: int, height: int) -> "Footage":
        """No larger than it takes to fill that size. Scaling as it is decoded saves most of the time."""
        share = min(1, max(width / self.width, height / self.height))
        return replace(self, width=max(1, round(self.width * share)), height=max(1, round(self.height * share)))

    def pictures(self) -> Iterator[np.ndarray]:
        """Every frame as uint8 [H, W, 3], one at a time. Raises a Refusal where the file is damaged."""
        return map(self._picture, self._decoded(0))

    def last_picture(self) -> np.ndarray:
        (frame,) = self._decoded(self.frames - 1)
        return self._picture(frame)

    def frames_at(self, fps: int) -> int:
        return max(1, round(self.times[-1] * fps))

    def pictures_at(self, fps: int, count: int) -> Iterator[np.ndarray]:
        """What is on the screen at each of the first `count` ticks of that rate."""
        early = Fraction(1, 500)  # Matroska rounds its times to milliseconds
        shown = [bisect.bisect(self.times, Fraction(tick, fps) + early, hi=self.frames) - 1 for tick in range(count)]
        for index, frame in zip(range(shown[-1] + 1), self._decoded(0), strict=False):
            if repeats := bisect.bisect(shown, index) - bisect.bisect_left(shown, index):
                yield from itertools.repeat(self._picture(frame), repeats)

    def sound(self, rate: int = 48_000, seconds: float | None = None) -> Sound | None:
        """In step with the frames and exactly as long, or `seconds` long, as mono or stereo. None if it is silent."""
        if not self.has_sound:
            return None
        with _opened(self.path) as (container, _):
            stream = container.streams.audio[0]
            late = round(((stream.start_time or 0) * stream.time_base - self.start) * rate)
            samples = np.nan_to_num(decode_sound(container, self.path.name, rate), copy=False)
        count = round((seconds or self.seconds) * rate)
        late = min(late, count)
        samples = samples[:, max(-late, 0) : count - late]
        samples = np.pad(samples, ((0, 0), (max(late, 0), count - max(late, 0) - samples.shape[1])))
        return Sound(samples, rate) if count and np.ptp(samples, axis=1).max() >= SILENCE else None

    def _decoded(self, first: int) -> Iterator[av.VideoFrame]:
        index = first
        with _opened(self.path) as (container, stream):
            stream.thread_type = "AUTO"
            if first:  # from a second before: an open group of pictures leans on the one before it
                before = self.start + max(self.times[first] - 1, Fraction(0))
                container.seek(math.floor(before / stream.time_base), stream=stream)
            try:
                for frame in container.decode(stream):
                    time = (frame.pts or 0) * stream.time_base - self.start
                    if index == self.frames or time < self.times[index]:
                        continue
                    if time > self.times[index] or frame.is_corrupt:
                        break
                    yield frame
                    index += 1
            except av.InvalidDataError:
                pass
        if index < self.frames:
            raise Refusal(
                f"The video {self.path.name} is damaged near {float(self.times[index]):.1f} s. Copy or export it again."
            )

    def _picture(self, frame: av.VideoFrame) -> np.ndarray:
        a, b, c, d = self.turn
        sideways = abs(b) > abs(a)
        width, height = (self.height, self.width) if sideways else (self.width, self.height)
        guessed = Colorspace.ITU709 if frame.colorspace == UNTAGGED and min(width, height) >= HD_SIDE else None
        pixels = frame.to_ndarray(
            width=width, height=height, format="rgb24", src_colorspace=guessed, interpolation=EXACT
        )
        if self.is_hdr:
            pixels = hdr.tone_mapped(pixels, frame.color_trc)
        pixels, down, across = (pixels.swapaxes(0, 1), b, c) if sideways else (pixels, d, a)
        return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


def probe(path: Path) -> Footage:
    """Decodes only the first frame. Raises a Refusal that names the cause."""
    if not path.is_file():
        raise Refusal(f"The video {path} {'is not a file' if path.exists() else 'does not exist'}.")
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES:
        raise Refusal(f"The video {path.name} is larger than the limit of {MAX_FILE_BYTES // 10**9} GB. Trim it first.")
    return _probe(path, status.st_size, status.st_mtime_ns)


def check_size(what: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise Refusal(
            f"{what} {width}×{height}. The limit is {MAX_SIDE:,} pixels a side, and {MAX_PIXELS // 10**6} megapixels."
        )


def check_length(what: str, frames: int, seconds: float) -> None:
    if frames > MAX_FRAMES or seconds > MAX_SECONDS:
        raise Refusal(
            f"{what} longer than the limit of {MAX_SECONDS // 60} minutes or {MAX_FRAMES:,} frames. Trim it first."
        )


@lru_cache(maxsize=8)  # the page plans again at every keystroke
def _probe(path: Path, _size: int, _modified: int) -> Footage:
    what = f"The video {path.name} is"
    with _opened(path) as (container, stream):
        check_size(what, stream.width, stream.height)
        check_length(what, stream.frames, (container.duration or 0) / av.time_base)
        spans = _frame_spans(container, stream, what)
        has_sound, stretch = bool(container.streams.audio), stream.sample_aspect_ratio or 1
    with _opened(path) as (container, stream):
        first = next(container.decode(stream), None)
        start = None if first is None or first.pts is None else first.pts * stream.time_base
    if first is None or start not in spans:
        raise Refusal(f"{what} damaged: its first frame cannot be read. Copy or export it again.")
    times = sorted(time - start for time in spans if time >= start)
    usual = statistics.median_low([b - a for a, b in itertools.pairwise(times)] or [Fraction(1, 25)])
    times.append(times[-1] + (spans[times[-1] + start] or usual))
    check_length(what, len(times) - 1, float(times[-1]))
    matrix = first.side_data.get("DISPLAYMATRIX")
    turn = (1, 0, 0, 1) if matrix is None else tuple(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].tolist())
    size = max(1, round(first.width * stretch)), first.height
    width, height = size[::-1] if abs(turn[1]) > abs(turn[0]) else size
    check_size(what, width, height)
    return Footage(path, width, height, tuple(times), start, turn, has_sound, first.color_trc in hdr.CURVES)


def _frame_spans(container: Any, stream: Any, what: str) -> dict[Fraction, Fraction]:
    """The length of each frame that is shown, by its time. Reads the whole file, to see that it is all there."""
    spans, end, broken = {}, Fraction(0), False
    for packet in container.demux():
        if packet.pts is None:
            continue
        time, length = packet.pts * packet.time_base, (packet.duration or 0) * packet.time_base
        end, broken = max(end, time + length), broken or packet.is_corrupt
        if packet.stream_index == stream.index and not packet.is_discard:  # a phone trims a clip by hiding frames
            spans[time] = length
            check_length(what, len(spans), 0)
    stated = (container.duration or 0) / av.time_base
    if broken or end < stated - END_SLACK_S:
        raise Refusal(f"{what} cut short: it ends at {float(end):.2f} s of {stated:.2f} s. Copy it again.")
    return spans


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its first moving picture."""
    try:
        with path.open("rb") as file, open_media(file) as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((one for one in container.streams.video if not one.disposition & cover), None)
            if stream is None or container.metadata.get("major_brand") in PHOTO_BRANDS:
                raise Refusal(f"{path.name} has no video in it.")
            if stream.codec_context is None:
                raise Refusal(f"The video in {path.name} is protected, or in a codec that wgpui cannot read.")
            yield container, stream
    except PermissionError as error:
        raise Refusal(f"The video {path} cannot be read: {error.strerror}.") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Refusal(
            f"{path.name} is not a video that wgpui can read, or it is cut short or damaged. Use MP4, MOV, MKV or WebM."
        ) from error
