"""What can stand on either side of a comparison."""

from dataclasses import dataclass

from wgpui_models.errors import Refusal


@dataclass(frozen=True)
class Side:
    title: str
    family: str  # of the kernel policy
    summary: str


SIDES = {
    "native": Side("Native", "native", "PyTorch's own kernels, with less copying than stock diffusers."),
    "auto": Side("Tuned Triton", "auto", "wgpui's kernels as tuned on this card, and native wherever that is as fast."),
    "triton": Side("Triton only", "triton", "wgpui's kernels wherever they can run, even where they lose."),
    "stock": Side("Stock diffusers", "stock", "The model exactly as diffusers ships it."),
    "compile": Side("torch.compile", "stock", "Stock diffusers, with the denoiser's blocks and the decoder compiled."),
}
ALIASES = {"tuned": "auto", "torch.compile": "compile"}
DEFAULT_LEFT, DEFAULT_RIGHT = "native", "auto"
POSITIONS = ("left", "right")


def side_name(typed: str) -> str:
    name = typed.strip().lower()
    if (name := ALIASES.get(name, name)) not in SIDES:
        raise Refusal(f"There is no side named {typed!r}. Choose from {', '.join(SIDES)}.")
    return name


def uses_triton(name: str) -> bool:
    return SIDES[name].family in ("auto", "triton")
