"""The remembered kernel policy. Each job takes a copy when it is queued, so a later change does not reach it."""

from dataclasses import asdict, dataclass, field

from wgpui.files import Format
from wgpui.home import Home
from wgpui_models.errors import Refusal

SETTINGS = Format("wgpui-settings", 1)


@dataclass(frozen=True)
class Policy:
    """The arguments of `wgpui_kernels.use`."""

    family: str = "auto"
    precision: str = "exact"
    overrides: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        overrides = "".join(f", {op} on {family}" for op, family in sorted(self.overrides.items()))
        return f"{self.family}, {self.precision}{overrides}"

    def checked(self) -> "Policy":
        """This policy as the kernel package spells it, or a Refusal that names the unknown family, precision or op."""
        import wgpui_kernels as kernels

        try:
            with kernels.use(self.family, self.precision, self.overrides) as used:
                return Policy(used.family, used.precision, dict(used.overrides))
        except ValueError as error:
            raise Refusal(f"The kernel policy has an {error}.") from error


def load_policy(home: Home) -> Policy:
    if not home.settings.exists():
        return Policy()
    stored = SETTINGS.read(home.settings).get("policy", {})
    try:
        return Policy(**stored).checked()
    except (TypeError, AttributeError, Refusal) as error:
        raise Refusal(f"{home.settings} cannot be used; mend or delete it. {error}") from error


def save_policy(home: Home, policy: Policy) -> None:
    others = SETTINGS.read(home.settings) if home.settings.exists() else {}
    SETTINGS.write(home.settings, {**others, "policy": asdict(policy.checked())}, indent=2)
