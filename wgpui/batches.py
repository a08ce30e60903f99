"""Many clips from one request: over seeds, over the rows of a prompt file, or both."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wgpui import any_model, generation
from wgpui.generation import Plan
from wgpui.jobs import Job, JobStore
from wgpui.jobs.store import MAX_QUEUE
from wgpui.prompt_files import MAX_ROWS, Row
from wgpui.settings import Policy, load_policy
from wgpui_models import fields
from wgpui_models.errors import Refusal
from wgpui_models.request import RANDOM_SEED, Request


@dataclass(frozen=True)
class Take:
    """One clip of a batch. A seed that is left to chance has not been drawn yet."""

    request: Request
    row: Row | None

    def plan(self, vram: float | None) -> Plan:
        try:
            planned = generation.plan(self.request, vram)
        except Refusal as refusal:
            raise Refusal(f"{self.row.where}: {refusal}") if self.row else refusal from None
        return replace(planned, notes=[*planned.notes, *(self.row.notes if self.row else ())])


def parse_seeds(text: str) -> list[int]:
    """Such as "1, 2, 5-8"."""
    seeds: list[int] = []
    tidy = re.sub(r" ?(?:-|–|\.\.) ?", "-", " ".join(text.split()))
    for piece in re.findall(r"[^,; ]+", tidy) or [""]:
        found = re.fullmatch(r"(\d{1,19})(?:-(\d{1,19}))?", piece)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise Refusal(f'Seeds are whole numbers or rising ranges, such as "1, 2, 5-8", not {piece[:50]!r}.')
        first, last = int(found[1]), int(found[2] or found[1])
        if len(seeds) + last - first >= MAX_ROWS:
            raise Refusal(f"That is more than {MAX_ROWS:,} seeds, which is the limit.")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def takes(
    request: Request, rows: Sequence[Row] | None, seeds: Sequence[int] | None, count: int, limit: int
) -> list[Take]:
    """Each row with each of `seeds`, or `count` times from its seed on. A row's own values come first."""
    count = fields.whole("The number of seeds", count, 1, limit)
    if seeds and count > 1:
        raise Refusal("Give either a list of seeds or a number of them, not both.")
    each: Sequence[Row | None] = rows or [None]
    if (total := len(each) * (len(seeds or ()) or count)) > limit:
        raise Refusal(f"That makes {total:,} clips, and a batch may have {limit:,}.")
    found = []
    for row in each:
        own = dict(row.values) if row else {}
        if own.keys() & {"frames", "seconds"}:
            own = {"frames": None, "seconds": None} | own
        own["options"] = {**request.options, **own.get("options", {})}
        asked = replace(request, **own)
        first = None if asked.seed == RANDOM_SEED else asked.seed
        listed = seeds if seeds and "seed" not in own else [None if first is None else first + n for n in range(count)]
        found += [Take(replace(asked, seed=seed), row) for seed in listed]
    return found


def plan(
    request: Request,
    vram: float | None = None,
    rows: Sequence[Row] | None = None,
    seeds: Sequence[int] | None = None,
    count: int = 1,
) -> list[Plan]:
    """One bad row refuses them all, so that nothing fails overnight that could be seen now."""
    return [take.plan(vram) for take in takes(request, rows, seeds, count, MAX_QUEUE)]


def submit(store: JobStore, plans: Sequence[Plan], policy: Policy | None = None, name: str = "batch") -> list[Job]:
    """All of them or none. The library finds them by `name`."""
    store.require_room(len(plans))
    for spec in {planned.spec.name: planned.spec for planned in plans}.values():
        any_model.require_downloaded(spec)
    batch = f"{name} {time.strftime('%Y-%m-%d %H:%M:%S')}" if len(plans) > 1 else None
    policy, requests = policy or load_policy(store.home), [generation.stored_form(store.home, one) for one in plans]
    with store.database.transaction():
        return [store.submit("generate", request, policy, batch=batch) for request in requests]
