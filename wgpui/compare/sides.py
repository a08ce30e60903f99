"""What can stand on either side of a comparison."""

from dataclasses import dataclass

from wgpui_models.errors import Refusal


@dataclass(frozen=True)
class Side:
    title: str
    family: str  # of the kernel policy
    summary: str
    optional: bool = False  # its library may be absent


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


def all_sides() -> dict[str, Side]:
    """With a side for each further family of the kernel package, which brings in torch."""
    import wgpui_kernels as kernels

    optional = kernels.OPTIONAL_FAMILIES.items()
    return SIDES | {name: Side(family.title, name, family.summary, optional=True) for name, family in optional}


def side_named(name: str) -> Side:
    """A stored comparison may name a family that this version lacks."""
    return all_sides().get(name) or Side(name, name, "", True)


def side_name(typed: str) -> str:
    name = typed.strip().lower()
    if (name := ALIASES.get(name, name)) not in all_sides():
        raise Refusal(f"There is no side named {typed!r}. Choose from {', '.join(all_sides())}.")
    return name


def roomiest_family(*names: str) -> str:
    """The one to plan the memory for. Both sides share a plan, and stock code cannot split its work."""
    families = [side_named(name).family for name in names]
    return next((family for family in ("stock", "native") if family in families), "auto")


def uses_triton(name: str) -> bool:
    return side_named(name).family not in ("native", "stock")
