"""Files that are either whole or absent, and JSON documents that carry their format's version."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wgpui_models.errors import Refusal

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, which becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is cut so that the additions cannot push a long one over the file system's limit.
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_whole(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        shutil.copyfile(source, partial)


@dataclass(frozen=True)
class Format:
    """A JSON document of the form {"format": name, "version": version, ...}."""

    name: str
    version: int

    def dumps(self, content: dict[str, Any], indent: int | None = None) -> str:
        return json.dumps({"format": self.name, "version": self.version, **content}, indent=indent)

    def loads(self, text: str | bytes, source: object) -> dict[str, Any]:
        """The content without the two header fields. `source` is what a refusal calls the document."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{source} is not valid JSON: {error}.") from error
        if not isinstance(document, dict) or document.pop("format", None) != self.name:
            raise Refusal(f'{source} does not have "format": "{self.name}".')
        version = document.pop("version", None)
        if not isinstance(version, int):
            raise Refusal(f'{source} has no "version" number.')
        if version > self.version:
            raise Refusal(
                f"{source} was written by a newer wgpui (version {version} of {self.name}; "
                f"this one reads up to {self.version}). Update wgpui."
            )
        return document

    def write(self, path: Path, content: dict[str, Any], indent: int | None = None) -> None:
        with replacing(path) as partial:
            partial.write_text(self.dumps(content, indent) + "\n", encoding="utf-8")

    def read(self, path: Path) -> dict[str, Any]:
        return self.loads(path.read_bytes(), path)
