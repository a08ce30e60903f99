"""What a family of another library's kernels declares."""

import hashlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wgpui_kernels.targets import Unavailable


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    title: str
    summary: str
    modules: Mapping[str, str]  # op: a module of the `Kernels` protocol. Only its `prepare` may import the library.
    version: Callable[[], str | Unavailable]  # the library's, or why it cannot be used. It must not import it either.

    def absence(self) -> Unavailable | None:
        version = self.version()
        return version if isinstance(version, Unavailable) else None

    def stamp(self) -> str:
        """Tuning results hold while this stays the same."""
        return f"{self.version()} {self._source_hash}"

    @cached_property
    def _source_hash(self) -> str:
        specs = map(importlib.util.find_spec, self.modules.values())
        return hash_sources({Path(spec.origin).parent for spec in specs if spec and spec.origin})


def hash_sources(folders: set[Path]) -> str:
    sources = sorted(path.read_text(encoding="utf-8") for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]
