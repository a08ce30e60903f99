"""Checks on single values of a request."""

from typing import Any

from wgpui_models.errors import Refusal

MAX_PROMPT_LENGTH = 20_000


def text(label: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Refusal(f"The {label} must be text.")
    if len(value) > MAX_PROMPT_LENGTH:
        raise Refusal(f"The {label} has {len(value):,} characters. The limit is {MAX_PROMPT_LENGTH:,}.")
    # A terminal in another encoding hands over lone surrogates, on which tokenizers and SQLite fail.
    return value.encode(errors="replace").decode().strip()


def number(label: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise Refusal(f"{label} must be a number from {lowest:,} to {highest:,}, not {value!r}.")
    return value


def whole(label: str, value: Any, lowest: int, highest: int) -> int:
    if number(label, value, lowest, highest) != int(value):
        raise Refusal(f"{label} must be a whole number, not {value!r}.")
    return int(value)
