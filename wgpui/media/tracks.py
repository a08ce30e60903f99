"""Turns a track as a phone, a shop or an editor saved it into mono or stereo samples at a model's rate."""

from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from wgpui_models.errors import Refusal
from wgpui_models.sound import SILENCE, Sound

MAX_FILE_BYTES = 300_000_000
MAX_SECONDS = 600
# Named, because some of FFmpeg's other readers are playlists, which open further files and addresses.
READERS = "wav,w64,aiff,flac,mp3,mov,aac,ogg,matroska"
CODEC_SLACK_S = 0.2  # a lossy codec's padding makes a file's stated length a little wrong
# Before version 19, which has no such option, PyAV refuses a file whose tags are not UTF-8.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
MOST_BAD_PACKETS = 2  # tags at the end of an MP3 can pass for packets


def open_media(file: BinaryIO) -> Any:
    """By its content. Given a name, FFmpeg would take some for addresses."""
    return av.open(file, "r", container_options={"format_whitelist": READERS}, **ANY_TAGS)


def read_track(path: Path, rate: int) -> Sound:
    """Its first audio stream, with surround sound mixed down to stereo, or a Refusal that names the cause."""
    if not path.is_file():
        raise Refusal(f"The track {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refusal(f"The track {path.name} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
    try:
        with path.open("rb") as file:
            _check_wav_length(file, path)
            with open_media(file) as container:
                samples = decode_sound(container, path.name, rate)
    except PermissionError as error:
        raise Refusal(f"The track {path} cannot be read: {error.strerror}.") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Refusal(
            f"{path.name} is not a track that wgpui can read, or it is cut short. Use WAV, FLAC, MP3, M4A or OGG."
        ) from error
    if not np.isfinite(samples).all():
        raise Refusal(f"The track {path.name} is damaged: it holds samples that are not numbers.")
    if np.ptp(samples, axis=1).max() < SILENCE:
        raise Refusal(f"The track {path.name} is silent.")
    return Sound(samples / max(1, np.abs(samples).max()), rate)  # a mix or a float file can pass full scale


def decode_sound(container: Any, name: str, rate: int) -> np.ndarray:
    if not container.streams.audio:
        raise Refusal(f"{name} has no sound in it.")
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise Refusal(f"The sound in {name} is protected, or in a codec that wgpui cannot read.")
    resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", rate)
    pieces, count, bad_packets = [], 0, 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, bad_packets = [], bad_packets + 1
        for frame in (piece for whole in frames for piece in resampler.resample(whole)):
            pieces.append(frame.to_ndarray())
            count += frame.samples
        if count > (MAX_SECONDS + CODEC_SLACK_S) * rate:
            raise Refusal(f"The track {name} is longer than the limit of {MAX_SECONDS // 60} minutes. Trim it first.")
    pieces += [frame.to_ndarray() for frame in resampler.resample(None)]
    stated = _stated_seconds(container, stream)
    if count / rate < stated - CODEC_SLACK_S:
        raise Refusal(f"The track {name} is cut short or damaged: {count / rate:.1f} s of {stated:.1f} s can be read.")
    if not pieces or bad_packets > MOST_BAD_PACKETS:
        raise Refusal(f"The track {name} is {'damaged' if bad_packets else 'empty'}. Export it again.")
    return np.concatenate(pieces, axis=1)[:, : MAX_SECONDS * rate]


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 where FFmpeg only guesses: raw AAC, and an MP3 without the header that also gives it a start time."""
    guessed = container.format.name == "aac" or (container.format.name == "mp3" and not stream.start_time)
    return 0 if guessed or stream.duration is None else float(stream.duration * stream.time_base)


def _check_wav_length(file: BinaryIO, path: Path) -> None:
    """FFmpeg takes a cut WAV for a shorter one. A recorder that streams leaves a huge length, which is no fault."""
    head = file.read(12)
    file.seek(0)
    stated, size = int.from_bytes(head[4:8], "little"), path.stat().st_size
    if head[:4] + head[8:] == b"RIFFWAVE" and size + 64 < stated < 2**31 - 2**16:
        raise Refusal(f"The track {path.name} is cut short: it has {size:,} of its {stated + 8:,} bytes.")
