"""Read and check a diffusers pipeline folder without loading any weights or running any of its code."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from wgpui_models.errors import Refusal

INDEX = "model_index.json"
WEIGHT_FILES = {"diffusers": "diffusion_pytorch_model.safetensors", "transformers": "model.safetensors"}
PICKLES = {".bin", ".ckpt", ".pt", ".pth"}
MAX_CONFIG_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Weights:
    parameters: int
    file_bytes: int
    dtypes: frozenset[str]  # as safetensors names them: F32, BF16...


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise Refusal(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, too large for a configuration file.")
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Refusal(f"{path} is missing. Copy or download the model again.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object.")
    return content


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).exists():
        nearby = [*folder.glob(f"*/{INDEX}"), *folder.glob(f"snapshots/*/{INDEX}"), *folder.glob(f"../{INDEX}")]
        hint = (
            f"Did you mean {nearby[0].parent.resolve()}?"
            if nearby
            else "Wan's diffusers repositories are those whose names end in -Diffusers."
        )
        raise Refusal(f"{folder} has no {INDEX}, so it is not a diffusers pipeline folder. {hint}")
    return read_json(folder / INDEX)


def components(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that the pipeline has."""
    found = {}
    for name, entry in index.items():
        if name.startswith("_") or not isinstance(entry, list) or not any(entry):
            continue
        if not (name.isidentifier() and len(entry) == 2 and all(isinstance(part, str) for part in entry)):
            raise Refusal(f"The entry {name!r} of {INDEX} is not a [library, class] pair.")
        if entry[0] not in WEIGHT_FILES:
            raise Refusal(f"This model's {name} needs custom code ({entry[0]}.{entry[1]}), which wgpui never runs.")
        found[name] = (entry[0], entry[1])
    return found


def has_weights(component: str) -> bool:
    return not any(kind in component for kind in ("tokenizer", "scheduler", "processor"))


def read_configs(folder: Path, index: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The configuration of each component that has weights."""
    configs = {name: read_json(folder / name / "config.json") for name in components(index) if has_weights(name)}
    for name, config in configs.items():
        if config.get("auto_map"):
            raise Refusal(f"This model's {name} needs custom code (auto_map), which wgpui never runs.")
        if config.get("quantization_config"):
            raise Refusal(f"This model's {name} is quantised, which wgpui cannot load. Use the unquantised model.")
    return configs


def check(folder: Path) -> dict[str, Weights]:
    """Refuse a folder with a file missing or cut short. Gives the size of each component that has weights."""
    index = read_index(folder)
    read_configs(folder, index)
    weights = {}
    for name, (library, _) in components(index).items():
        part = folder / name
        if has_weights(name):
            weights[name] = _measure(_weight_files(part, WEIGHT_FILES[library]))
        elif "tokenizer" in name:
            read_json(part / "tokenizer_config.json")
            if not any((part / file).exists() for file in ("tokenizer.json", "spiece.model", "vocab.json")):
                raise Refusal(f"{part / 'tokenizer.json'} is missing. Copy or download the model again.")
        else:
            read_json(part / ("scheduler_config.json" if "scheduler" in name else "preprocessor_config.json"))
    return weights


def _weight_files(part: Path, file_name: str) -> list[Path]:
    shard_index = part / f"{file_name}.index.json"
    if shard_index.exists():
        weight_map = read_json(shard_index).get("weight_map")
        shards = sorted({str(shard) for shard in weight_map.values()}) if isinstance(weight_map, dict) else []
        if not shards or any(Path(shard).name != shard or not shard.endswith(".safetensors") for shard in shards):
            raise Refusal(f"{shard_index} must list safetensors files of its own folder.")
        return [part / shard for shard in shards]
    if not (part / file_name).exists():
        if any(file.suffix in PICKLES for file in part.iterdir()):
            raise Refusal(f"{part} has only pickled weights, which can run code when loaded. wgpui needs safetensors.")
        if any(part.glob("*-of-*.safetensors")):
            raise Refusal(f"{shard_index} is missing. Copy or download the model again.")
        if other := next(part.glob("*.safetensors"), None):
            raise Refusal(f"{part / file_name} is missing. If {other.name} holds those weights, give it that name.")
    return [part / file_name]


def _measure(files: list[Path]) -> Weights:
    parameters, dtypes = 0, set()
    for file in files:
        if not file.exists():
            raise Refusal(f"{file} is missing. Copy or download the model again.")
        try:
            with safe_open(file, framework="numpy") as tensors:
                for tensor in map(tensors.get_slice, tensors.keys()):
                    parameters += math.prod(tensor.get_shape())
                    dtypes.add(tensor.get_dtype())
        except OSError as error:
            raise Refusal(f"{file} cannot be read: {error}") from None
        except SafetensorError as error:
            with file.open("rb") as stream:
                if stream.read(23) == b"version https://git-lfs":
                    raise Refusal(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` there.") from None
            raise Refusal(f"{file} is cut short or damaged ({error}). Delete it and download it again.") from None
    return Weights(parameters, sum(file.stat().st_size for file in files), frozenset(dtypes))
