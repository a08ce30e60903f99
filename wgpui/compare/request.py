"""From what the user chose to a queued comparison: the steps that the page and the command share."""

from dataclasses import asdict, dataclass

from wgpui import generation
from wgpui.compare.sides import DEFAULT_LEFT, DEFAULT_RIGHT, SIDES, side_name
from wgpui.jobs import Job, JobStore
from wgpui.panel.requests import plan_probes, tuned_policy
from wgpui_models.errors import Refusal
from wgpui_models.request import Request

DEFAULT_ROUNDS, MAX_ROUNDS = 2, 9


@dataclass(frozen=True)
class Comparison:
    clip: generation.Plan
    left: str
    right: str
    quick: bool
    rounds: int  # whole generations on each side; none in quick mode


def plan(
    request: Request,
    left: str = DEFAULT_LEFT,
    right: str = DEFAULT_RIGHT,
    quick: bool = False,
    rounds: int = DEFAULT_ROUNDS,
) -> Comparison:
    left, right = side_name(left), side_name(right)
    if left == right:
        raise Refusal(f"Both sides are {SIDES[left].title}. Choose two different ones.")
    if not 1 <= rounds <= MAX_ROUNDS:
        raise Refusal(f"Each side can run from 1 to {MAX_ROUNDS} times, not {rounds}.")
    if quick:
        return Comparison(plan_probes(request), left, right, True, 0)
    return Comparison(generation.plan(request), left, right, False, rounds)


def submit(store: JobStore, planned: Comparison) -> Job:
    request = generation.with_inputs_kept(store.home, planned.clip.request)
    choices = {name: getattr(planned, name) for name in ("left", "right", "quick", "rounds")}
    return store.submit(
        "compare", {"request": asdict(request), "notes": planned.clip.notes, **choices}, tuned_policy(store)
    )
