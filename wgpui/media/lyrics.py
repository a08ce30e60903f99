"""Reads lyrics from a text file."""

import json
import re
from pathlib import Path

from wgpui_models.errors import Refusal

MAX_FILE_BYTES = 200_000
LRC_MARK = re.compile(r"\[\d+:\d\d(?:[.:]\d+)?\]|^\[(?:ar|al|ti|au|by|re|ve|length|offset):.*\]\s*", re.MULTILINE)
CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def read_lyrics(path: Path) -> str:
    """Without a karaoke file's time marks, which the model would take for section tags."""
    if not path.is_file():
        raise Refusal(f"The lyrics file {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refusal(f"{path.name} is larger than the limit of {MAX_FILE_BYTES // 1000} kB for lyrics.")
    content = path.read_bytes()
    # An older encoding cannot be told from a few lines of verse, and a wrong guess would be sung.
    not_text = f"{path.name} is not plain Unicode text. Save it again as plain text, with the encoding UTF-8."
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Refusal(not_text) from error
    if CONTROL.search(text) or text.startswith(("{\\rtf", "%PDF")):
        raise Refusal(not_text)
    lines = text.replace("\x1a", "").replace("\ufeff", "").splitlines()
    lyrics = LRC_MARK.sub("", "\n".join(line.rstrip() for line in lines)).strip()
    if not lyrics:
        raise Refusal(f"The lyrics file {path.name} is empty.")
    return lyrics
