"""Keeps the last model loaded between jobs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wgpui_models.loading import LoadedModel


class ModelCache:
    def __init__(self) -> None:
        self._name: str | None = None
        self._loaded: LoadedModel | None = None

    def holds(self, name: str) -> bool:
        return name == self._name

    def get(self, name: str, progress: Callable[[str, int, int], None]) -> "LoadedModel":
        if self._loaded is None or not self.holds(name):
            progress("load", 0, 0)  # importing diffusers alone takes seconds
            from wgpui_models.catalog import resolve
            from wgpui_models.loading import load

            spec = resolve(name)
            self.release()  # first, so that two models never need memory together
            self._loaded, self._name = load(spec, progress), name
        return self._loaded

    def release(self) -> None:
        loaded, self._loaded, self._name = self._loaded, None, None
        if loaded is not None:
            loaded.release()
