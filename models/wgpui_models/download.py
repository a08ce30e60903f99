"""Fetch a model's configurations and safetensors weights into the Hugging Face cache."""

import io
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from wgpui_models import folders, hub
from wgpui_models.errors import Cancelled, Refusal
from wgpui_models.spec import ModelSpec

ABANDONED_AFTER_S = 120


def locate(spec: ModelSpec) -> dict[str, Path]:
    """The folder of each part, which may not be complete. Never uses the network."""
    if spec.folder is not None:
        return {part: spec.folder / part for part in spec.parts}
    paths = {}
    index = hub.cached_folder(spec.repo) if spec.repo and spec.optional_parts else None
    for part, source in spec.sources.items():
        if index and _is_absent(spec, part, folders.Pipeline(index)):
            continue
        path = hub.cached_folder(source.repo, source.path_of(folders.config_file(part)))
        if path is None:
            raise Refusal(f"{spec.title} is not downloaded yet: its {part} is missing.")
        paths[part] = path
    return paths


def _is_absent(spec: ModelSpec, part: str, found: folders.Pipeline) -> bool:
    return part in spec.optional_parts and not found.has(part)


def is_downloaded(spec: ModelSpec) -> bool:
    """Whether the model needs no download. Never uses the network."""
    if spec.repo is None:
        return True
    try:
        return hub.cached_folder(spec.repo) is not None and bool(folders.check_parts(locate(spec)))
    except Refusal:
        return False


def download_size(spec: ModelSpec) -> int:
    """The bytes still to fetch. Asks the hub, unless there are none."""
    if is_downloaded(spec):
        return 0
    return sum(size for listing in _listings(spec) for size in _missing(spec, listing).values())


def download(
    spec: ModelSpec,
    progress: Callable[[str, int, int], None] | None = None,
    cancelled: Callable[[], bool] | None = None,
) -> None:
    """Fetch the files that are missing, calling `progress("download", bytes done, bytes in all)`."""
    if spec.repo is None or is_downloaded(spec):
        return
    listings = _listings(spec)
    missing = {listing.repo: _missing(spec, listing) for listing in listings}
    total = sum(size for listing in listings for size in hub.needed_files(listing, spec).values())
    done = total - sum(size for files in missing.values() for size in files.values())

    def report(of_this_file: int) -> None:
        if cancelled and cancelled():
            raise Cancelled
        if progress:
            progress("download", min(done + of_this_file, total), total)

    class Reporter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    with hub.explained(spec.repo), _without_xet():
        for repo in missing:
            _clear_partial_files(repo)
        _check_space(spec, total - done)
        report(0)
        found = folders.Pipeline(hub.fetch_configs(listings[0]))
        found.configs(part for part in spec.parts if part not in spec.borrowed and not _is_absent(spec, part, found))
        for repo, files in missing.items():
            with hub.explained(repo):
                revision = found.folder.name if repo == spec.repo else None
                for name, size in files.items():
                    huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=Reporter)
                    done += size
                    report(0)
    folders.check_parts(locate(spec))


@contextmanager
def _without_xet() -> Iterator[None]:
    """The Xet client reports progress from its own threads, where a cancel cannot stop it. Plain HTTP stops at once."""
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before


def _listings(spec: ModelSpec) -> list[hub.Listing]:
    """The model's own repository comes first."""
    repos = dict.fromkeys([spec.repo, *(source.repo for source in spec.borrowed.values())])
    return [hub.listing(repo) for repo in repos if repo]


def _missing(spec: ModelSpec, listing: hub.Listing) -> dict[str, int]:
    return {
        name: size
        for name, size in hub.needed_files(listing, spec).items()
        if not isinstance(huggingface_hub.try_to_load_from_cache(listing.repo, name, revision=listing.commit), str)
    }


def _clear_partial_files(repo: str) -> None:
    """A killed download leaves gigabytes under a random name that nothing reads again. A live one keeps writing."""
    blobs = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model") / "blobs"
    for partial in blobs.glob("*.*.incomplete"):
        if time.time() - partial.stat().st_mtime > ABANDONED_AFTER_S:
            partial.unlink(missing_ok=True)


def _check_space(spec: ModelSpec, needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise Refusal(
            f"{spec.title} needs {needed / 1e9:.1f} GB more in {cache}, where {free / 1e9:.1f} GB is free. "
            "Free some space, or set HF_HOME to a folder on a larger disk."
        )
