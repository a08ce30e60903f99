"""Talk to the Hugging Face hub through its standard cache, and put its errors in the user's terms."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors

from wgpui_models import folders
from wgpui_models.errors import Cancelled, Refusal

TIMEOUT_S = 15
SMALL_FILE_SUFFIXES = {".json", ".model", ".txt"}


@dataclass(frozen=True)
class Listing:
    files: dict[str, int]  # bytes of each file that loading needs, weights last
    licence: str | None
    commit: str | None


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, Cancelled):
        raise
    except errors.GatedRepoError:
        raise Refusal(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then sign in with `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise Refusal(
            f"There is no folder and no hub repository named {repo}. If it is private, sign in with `hf auth login`."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise Refusal(f"{repo} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download.") from None
    except Exception as error:  # the hub client passes on its HTTP library's errors, which share no base with its own
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise Refusal(
                f"Cannot write to {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HOME to use another disk."
            ) from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Refusal(
            f"Could not get {repo} from {constants.ENDPOINT} ({cause}). "
            "Check the connection and try again: finished files are kept."
        ) from error


def listing(repo: str) -> Listing:
    with explained(repo):
        info = huggingface_hub.HfApi().model_info(repo, files_metadata=True, timeout=TIMEOUT_S)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    if folders.INDEX not in sizes:
        raise Refusal(
            f"{repo} has no {folders.INDEX}, so it is not a diffusers pipeline. "
            "Wan's diffusers repositories are those whose names end in -Diffusers."
        )
    needed = sorted(filter(_is_needed, sizes), key=lambda name: (name.endswith(".safetensors"), name))
    card = info.card_data.to_dict() if info.card_data else {}
    return Listing({name: sizes[name] for name in needed}, card.get("license_name") or card.get("license"), info.sha)


def cached_folder(repo: str) -> Path | None:
    """The repository's folder in the cache, which may not be complete."""
    index = huggingface_hub.try_to_load_from_cache(repo, folders.INDEX)
    return Path(index).parent if isinstance(index, str) else None


def fetch_configs(repo: str, files: Listing) -> Path:
    """Download the few kilobytes that describe the pipeline."""
    with explained(repo):
        for name in files.files:
            if name.endswith("/config.json"):
                huggingface_hub.hf_hub_download(repo, name)
        return Path(huggingface_hub.hf_hub_download(repo, folders.INDEX)).parent


def _is_needed(name: str) -> bool:
    path = PurePosixPath(name)
    if len(path.parts) != 2:
        return name == folders.INDEX
    if path.suffix == ".safetensors":
        # A further suffix marks a variant, such as model.fp16.safetensors: a second copy of the same weights.
        return len(path.suffixes) == 1 and path.name.startswith(("diffusion_pytorch_model", "model"))
    return path.suffix in SMALL_FILE_SUFFIXES
