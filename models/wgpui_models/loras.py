"""The LoRAs that a request names, checked from their headers. Imports no torch: `adapters` applies them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from wgpui_models import fields
from wgpui_models.errors import Refusal
from wgpui_models.single_files import recognition
from wgpui_models.single_files.headers import Header, read_header
from wgpui_models.single_files.recognition import FAMILY_TITLES
from wgpui_models.spec import ModelSpec

MAX_LORAS, MAX_STRENGTH = 16, 10
EXPERTS = {"high": ("transformer",), "low": ("transformer_2",), "both": ("transformer", "transformer_2")}
DOWN = r"[._]lora(?:_linear_layer)?[._](?:A|down)(?:\.default)?(?:\.weight)?"
UP = r"[._]lora(?:_linear_layer)?[._](?:B|up)(?:\.default)?(?:\.weight)?"
OTHER_METHODS = {"LoKr": r"\.lokr_w", "LoHa": r"\.hada_w", "DoRA": r"\.dora_scale|lora_magnitude_vector"}
# A dot also stands for the underscore of kohya's names.
_BLOCK = r"(transformer.)?blocks.(\d+).(?:self_attn|cross_attn|attn[12]|ffn?|audio|video_to)"
_AS_WIDE_AS_THE_MODEL = (
    rf"^(?!.*connector).*blocks.\d+.(?:self_attn.[qkv]|attn1.to_[qkv]|cross_attn.q|ffn?.(?:0|net.0.proj)){DOWN}$"
)


class Lora(TypedDict):
    path: str
    strength: NotRequired[float]
    expert: NotRequired[str | None]  # of a model with two denoisers, one of EXPERTS


@dataclass(frozen=True)
class Target:
    """What a LoRA was made for. One for LTX-2 that leaves the sound alone looks like one for LTX-Video."""

    families: tuple[str, ...]
    width: int | None
    depth: int

    @property
    def title(self) -> str:
        width = f" of width {self.width:,}" if self.width else ""
        return " or ".join(FAMILY_TITLES[family] for family in self.families) + width

    def fits(self, spec: ModelSpec) -> bool:
        if spec.family not in self.families:
            return False
        model = recognition.denoiser_facts(spec.family, spec.architecture)
        return self.width in (None, model["width"]) and self.depth <= model["depth"]


def parse(text: str) -> Lora:
    """PATH[:STRENGTH][:EXPERT], where the path may have colons of its own."""
    found = re.fullmatch(rf"(?s)(.*?)(?::([-+]?(?:\d+[.,]?\d*|\.\d+)))?(?::((?i:{'|'.join(EXPERTS)})))?", text.strip())
    assert found
    strength = float((found[2] or "1").replace(",", "."))
    return {"path": found[1], "strength": strength, "expert": found[3] and found[3].lower()}


@lru_cache(maxsize=MAX_LORAS)
def target_of(header: Header) -> Target:
    keys = "\n".join(header.entries)
    if not recognition.LORA_KEY.search(keys):
        raise Refusal(f"{header.path} is not a LoRA.")
    recognition.refuse_other_models(header)
    if method := next((name for name, marker in OTHER_METHODS.items() if re.search(marker, keys)), None):
        raise Refusal(f"{header.path} is a {method}, not a plain LoRA. wgpui cannot apply it.")
    if not (blocks := re.findall(_BLOCK, keys)):
        raise Refusal(f"{header.path} is a LoRA, but not for the denoiser of {', '.join(FAMILY_TITLES.values())}.")
    is_ltx = any(kind == "transformer_" for kind, _ in blocks) and not re.search(r"\d.(?:ffn|self_attn)", keys)
    families = ("wan",) if not is_ltx else ("ltx2",) if "audio" in keys else ("ltx", "ltx2")
    downs = (entry.shape for key, entry in header.entries.items() if re.search(_AS_WIDE_AS_THE_MODEL, key))
    width = next((shape[-1] for shape in downs if shape), None)
    return Target(families, width, max(int(number) for _, number in blocks) + 1)


def expert_in_name(path: Path) -> str | None:
    """A14B's two experts have the same keys and shapes, and so have their LoRAs."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.stem).lower()
    found = set(re.findall(r"(?<![a-z])(high|low)(?:noise)?(?![a-z])", words))
    return found.pop() if len(found) == 1 else None


def settled(spec: ModelSpec, asked: Any, notes: list[str]) -> list[Lora]:
    if not asked:
        return []
    if not isinstance(asked, list | tuple) or not all(isinstance(lora, Mapping) for lora in asked):
        raise Refusal("LoRAs must be a list, each with a path and a strength.")
    if len(asked) > MAX_LORAS:
        raise Refusal(f"There are {len(asked)} LoRAs. The limit is {MAX_LORAS}.")
    if spec.family not in FAMILY_TITLES:
        raise Refusal(f"{spec.title} takes no LoRAs. These families do: {', '.join(FAMILY_TITLES.values())}.")
    return [_settled(spec, lora, notes) for lora in asked]


def _settled(spec: ModelSpec, lora: Mapping[str, Any], notes: list[str]) -> Lora:
    path, expert = fields.path("LoRA", lora.get("path")), lora.get("expert")
    strength = fields.number(f"The strength of {path.name}", lora.get("strength", 1.0), -MAX_STRENGTH, MAX_STRENGTH)
    if not (target := target_of(read_header(path))).fits(spec):
        raise Refusal(f"{path.name} does not fit {spec.title}. It is for {target.title}, {target.depth} layers deep.")
    if expert not in (None, *EXPERTS):
        raise Refusal(f"A LoRA's expert must be {' or '.join(EXPERTS)}, not {expert!r}.")
    if "transformer_2" not in spec.parts:
        if expert in ("high", "low"):
            raise Refusal(f"{spec.title} has one denoiser, so {path.name} cannot go to a {expert}-noise expert.")
        expert = None
    elif expert is None:
        expert = expert_in_name(path) or "both"
        whom = "both experts" if expert == "both" else f"the {expert}-noise expert, by its name"
        notes.append(f"{path.name} goes to {whom}.")
    return {"path": str(path), "strength": float(strength), "expert": expert}
