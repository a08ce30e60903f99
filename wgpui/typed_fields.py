"""Checks that values read from a file are of the kinds that a request takes. `settle` checks their ranges."""

from typing import Any, get_args, get_type_hints

from wgpui_models.errors import Refusal
from wgpui_models.request import Request


def _kind(hint: Any) -> type:
    return next((kind for kind in (str, int, float) if hint is kind or get_args(hint) == (kind, type(None))), object)


# str, int or float; object for the options and the LoRAs.
FIELD_KINDS = {name: _kind(hint) for name, hint in get_type_hints(Request).items()}


def checked_fields(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Those that are not None, as arguments of `Request`."""
    for name, value in values.items():
        if name not in FIELD_KINDS:
            raise Refusal(f"{source}: there is no setting {name[:50]!r}. The settings are {', '.join(FIELD_KINDS)}.")
        if value is not None and not _fits(name, value):
            raise Refusal(f"{source}: {name} cannot be {repr(value)[:50]}.")
    return {name: value for name, value in values.items() if value is not None}


def _fits(name: str, value: Any) -> bool:
    if name == "options":
        return isinstance(value, dict) and all(type(choice) in (str, int) for choice in value.values())
    if name == "loras":
        return isinstance(value, list) and all(map(_is_lora, value))
    return type(value) is str if FIELD_KINDS[name] is str else type(value) in (int, float)


def _is_lora(lora: Any) -> bool:
    return (
        isinstance(lora, dict)
        and isinstance(lora.get("path"), str)
        and type(lora.get("strength", 1)) in (int, float)
        and isinstance(lora.get("expert"), str | None)
    )
