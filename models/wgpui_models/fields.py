"""Checks on single values of a request."""

import unicodedata
from pathlib import Path
from typing import Any

from wgpui_models.errors import Refusal

MAX_PROMPT_LENGTH = 20_000
MAX_PATH_LENGTH = 4096


def text(label: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Refusal(f"The {label} must be text.")
    if len(value) > MAX_PROMPT_LENGTH:
        raise Refusal(f"The {label} has {len(value):,} characters. The limit is {MAX_PROMPT_LENGTH:,}.")
    # A terminal in another encoding hands over lone surrogates, on which tokenizers and SQLite fail.
    value = value.encode(errors="replace").decode()
    return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip()  # tokenizers tell these apart


def unquoted(typed: str) -> str:
    """File managers copy a path with quotes around it."""
    typed = typed.strip()
    return typed[1:-1].strip() if len(typed) > 1 and typed[0] + typed[-1] in ('""', "''", "“”", "‘’") else typed


def path(label: str, value: Any) -> Path:
    """Absolute, with its links kept: in the Hugging Face cache only the link has the file's name."""
    typed = unquoted(str(value)) if isinstance(value, str | Path) else ""
    if not 0 < len(typed) <= MAX_PATH_LENGTH or "\0" in typed:
        raise Refusal(f"The {label} needs a path of 1 to {MAX_PATH_LENGTH:,} characters, none of them NUL.")
    try:
        return Path(typed).expanduser().absolute()
    except RuntimeError as error:
        raise Refusal(f"{typed} cannot be read: {error}") from None


def number(label: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise Refusal(f"{label} must be a number from {lowest:,} to {highest:,}, not {value!r}.")
    return value


def whole(label: str, value: Any, lowest: int, highest: int) -> int:
    if number(label, value, lowest, highest) != int(value):
        raise Refusal(f"{label} must be a whole number, not {value!r}.")
    return int(value)
