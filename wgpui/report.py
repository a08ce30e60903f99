"""A finished generate job's figures as rows of text, for the page and the terminal alike."""

from collections import Counter, defaultdict
from typing import Any

from wgpui import units
from wgpui.jobs.job import stage_title

NO_FIGURE = "–"


def stage_rows(result: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Stage, time and peak VRAM, with a total at the end."""
    seconds, peaks = result["stage_seconds"], result["peak_vram"]

    def memory(peak: int | None) -> str:
        return NO_FIGURE if peak is None else units.memory_size(peak)

    rows = [(stage_title(stage), units.duration(spent), memory(peaks.get(stage))) for stage, spent in seconds.items()]
    return [*rows, ("Total", units.duration(sum(seconds.values())), memory(max(peaks.values(), default=None)))]


def kernel_rows(result: dict[str, Any]) -> list[tuple[str, str, str, str, str]]:
    """Op, family, calls, time, and why a preferred family was passed over. The slowest first."""
    calls: Counter[tuple[str, str, str]] = Counter()
    milliseconds: dict[tuple[str, str, str], float] = defaultdict(float)
    for total in result["kernels"]:
        key = (total["op"], total["family"], total["reason"] or "")
        calls[key] += total["calls"]
        milliseconds[key] += total["ms"]
    return [
        (
            op,
            family,
            f"{calls[op, family, reason]:,}",
            NO_FIGURE if result["interpreted"] else units.duration(ms / 1000),
            reason,
        )
        for (op, family, reason), ms in sorted(milliseconds.items(), key=lambda item: -item[1])
    ]


def remarks(result: dict[str, Any]) -> list[str]:
    """What a reader needs to know in order to read the figures rightly."""
    found = []
    if result["interpreted"]:
        found.append("Triton kernels ran in the interpreter, so these times are not speeds.")
    if result["compile_wait_s"] >= 0.05:
        waited = units.duration(result["compile_wait_s"])
        found.append(f"The times include {waited} of waiting for kernels to compile. Compiled kernels are kept.")
    if not result["peak_vram"]:
        found.append("It ran on the CPU, so it used no VRAM.")
    return found
