"""Decides which family, and which of its launches, serves a shape class."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from wgpui_kernels.accuracy import Judge, scratch_copy
from wgpui_kernels.declaration import Args, Config, Op
from wgpui_kernels.targets import INTERPRETER, Unavailable, triton_target
from wgpui_kernels.tuned import Entry, tuning_file

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

logger = logging.getLogger(__name__)
failures: dict[tuple[str, str], str] = {}  # (op, family): the error that set it aside


class Choice(NamedTuple):
    family: str
    config: Config | None = None
    reason: str | None = None  # why the preferred family was passed over


def first_line(error: BaseException) -> str:
    """A compile error quotes the kernel's source first, and gives its cause last."""
    while error.__cause__:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def refusal(op: Op, family: str, args: Args) -> str | None:
    """Why a family cannot run this call."""
    target, dtype = triton_target(args[0].device), args[0].dtype
    if isinstance(target, Unavailable):
        return target.reason
    if (op.name, family) in failures:
        return f"set aside after it failed with {failures[op.name, family]}"
    if family not in op.families:
        return f"{family} has no kernel for this op"
    if dtype not in DTYPES:
        return f"the kernels take fp16, bf16 and fp32, not {dtype}"
    if dtype == torch.bfloat16 and target == INTERPRETER:
        return "Triton's interpreter computes bf16 wrongly"
    if dtype == torch.bfloat16 and target.capability < 80:
        return "this GPU has no bf16"
    return op.kernels(family).refusal(target, *args)


def candidates(op: Op, family: str, args: Args) -> list[Config]:
    target = triton_target(args[0].device)
    assert not isinstance(target, Unavailable), "ask for the refusal first"
    return list(op.kernels(family).candidates(target, *args))


def untuned_choice(op: Op, wanted: str, args: Args, large: bool) -> Choice:
    if wanted == "native":
        return Choice("native")
    target = triton_target(args[0].device)
    reason = refusal(op, "triton", args)
    if reason is None and wanted == "auto" and not isinstance(target, Unavailable):
        emulated = "Triton is only emulated here" if target == INTERPRETER else None
        reason = emulated or op.kernels("triton").reservation(target, large, *args)
    return Choice("native", None, reason) if reason else Choice("triton", candidates(op, "triton", args)[0])


def choose(op: Op, wanted: str, args: Args, large: bool) -> Choice:
    """An imported result is only a proposal until `verify_import` has passed it."""
    entry = tuned_entry(op, wanted, args, large)
    if entry is None:
        return untuned_choice(op, wanted, args, large)
    best, native = entry.best("triton"), entry.best("native")
    if best is None:
        return Choice("native", None, "tuning rejected every Triton candidate")
    if wanted == "auto" and entry.family == "native":
        times = f" ({native.ms:.3g} ms against {best.ms:.3g})" if native else ""
        return Choice("native", None, f"tuning found native as fast or faster{times}")
    return Choice("triton", best.config)


def tuned_entry(op: Op, wanted: str, args: Args, large: bool) -> Entry | None:
    if wanted == "native" or refusal(op, "triton", args):
        return None
    entry = tuning_file().find(op.shape_class(args, large), op.source_hash, args[0].device)
    best = entry.best("triton") if entry else None
    # A file can only pick among our own candidates, so it can never ask for a launch that was not meant.
    return None if best and best.config not in candidates(op, "triton", args) else entry


def verify_import(op: Op, entry: Entry, args: Args) -> None:
    """Check an imported winner on a copy of this call; keep it as verified, or drop it."""
    best, rejected = entry.best("triton"), None
    if best:
        try:
            rejected = Judge(op, scratch_copy(op, args, args[0].device)).check("triton", best.config).rejected
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            rejected = first_line(error)
    if rejected:
        logger.warning("Dropped the imported tuning of %s (%s): %s", op.name, entry.shape, rejected)
        tuning_file().discard(entry)
    else:
        tuning_file().store([replace(entry, verified=True)])
