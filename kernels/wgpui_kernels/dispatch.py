"""Runs each op call on the family that the policy picks, deciding once per shape class."""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from wgpui_kernels import choice, recorder, tuned
from wgpui_kernels.choice import Choice
from wgpui_kernels.declaration import Args, Cost, Op
from wgpui_kernels.launch import Compiling, start_compiling, wait_for
from wgpui_kernels.policies import policy
from wgpui_kernels.targets import INTERPRETER, triton_target

logger = logging.getLogger(__name__)


class Plan(NamedTuple):
    choice: Choice
    run: Callable[..., Any]
    interpreted: bool = False


class _State:
    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.revision = 0  # of the tuning file, when the plans were made
        self.rehearsed: set[Hashable] = set()
        self.rehearsing = False
        self.observer: Callable[[Op, Args], None] | None = None

    def forget(self) -> None:
        self.plans.clear()
        self.rehearsed.clear()
        self.revision = tuned.revision

    def refresh(self) -> None:
        if self.revision != tuned.revision:
            self.forget()


_state = _State()


def entry_point(op: Op) -> Callable[..., Any]:
    """The function that calls `op`, by position."""
    opaque = torch.library.custom_op(f"wgpui::{op.name}", mutates_args=["x"] if op.in_place else [])(
        functools.wraps(op.native)(lambda *args: _call(op, args))
    )
    opaque.register_fake(op.blank)

    def call(*args: Any) -> Any:
        # The torch.library wrapper costs far more than the dispatch, so only a trace goes through it.
        return opaque(*args) if is_compiling() else _call(op, args)

    return call


def _call(op: Op, args: Args) -> Any:
    state, first = _state, args[0]
    if first.numel() == 0:
        return op.blank(*args)
    if state.rehearsing:
        _start_both_sizes(op, args)
        return op.blank(*args)
    state.refresh()
    key = op, policy(), first.dtype, first.device, op.constants(*args), op.large(*args)
    plan = state.plans.get(key) or state.plans.setdefault(key, _plan(op, args))
    if state.observer:
        state.observer(op, args)
    try:
        if recorder.active:
            return _recorded(op.name, plan, op.cost(*args), first.device, lambda: plan.run(*args))
        return plan.run(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if plan.choice.family == "native":
            raise
        # If native fails too, the fault lies with the call or the CUDA context, and not with the family.
        reason = f"set aside after it failed with {choice.first_line(error)}"
        result = run_outside(op.name, reason, op.cost(*args), first.device, lambda: op.native(*args))
        _set_aside(op, plan.choice.family, error)
        return result


def run_outside(op: str, reason: str, cost: Cost, device: torch.device, run: Callable[[], Any]) -> Any:
    """Run PyTorch code that stands in for an op, and record it as that op on native."""
    if _state.rehearsing:
        return run()
    passed_over = None if policy().family_for(op) == "native" else reason
    return _recorded(op, Plan(Choice("native", None, passed_over), run), cost, device, run)


def _recorded(op: str, plan: Plan, cost: Cost, device: torch.device, run: Callable[[], Any]) -> Any:
    for recording in recorder.active:
        recording.interpreted |= plan.interpreted
        call = recorder.Call(op, plan.choice.family, plan.choice.reason, recording.stage, *cost)
        run = functools.partial(recording.timed, call, device, run)
    return run()


def _plan(op: Op, args: Args) -> Plan:
    wanted, large = policy().family_for(op.name), op.large(*args)
    entry = choice.tuned_entry(op, wanted, args, large)
    if entry and not entry.verified:
        choice.verify_import(op, entry, args)
    wait_for(_start_both_sizes(op, args))
    chosen = choice.choose(op, wanted, args, large)
    if chosen.config is None:
        return Plan(chosen, op.native)
    return Plan(chosen, runner(op, chosen, args[0].device), triton_target(args[0].device) == INTERPRETER)


def runner(op: Op, chosen: Choice, device: torch.device) -> Callable[..., Any]:
    if chosen.config is None:
        return op.native
    prepare, config = op.kernels(chosen.family).prepare, chosen.config

    def run(*args: Any) -> Any:
        outputs, launches = prepare(config, *args)
        for launch in launches:
            launch()
        if op.in_place:
            increment_version(args[0])
        return outputs

    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return run

    def run_on_its_gpu(*args: Any) -> Any:
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
            return run(*args)

    return run_on_its_gpu


def start_compiling_choice(op: Op, chosen: Choice, args: Args, device: torch.device) -> list[Compiling]:
    """Only the shapes and dtypes of `args` count, so they may be anywhere."""
    if chosen.config is None or triton_target(device) == INTERPRETER:
        return []
    _, launches = op.kernels(chosen.family).prepare(chosen.config, *args)
    return [start_compiling(launch, device) for launch in launches]


def _start_both_sizes(op: Op, args: Args) -> list[Compiling]:
    """Small and large compile together, so that no later size has to wait."""
    wanted = policy().family_for(op.name)
    try:
        choices = [choice.choose(op, wanted, args, large) for large in (False, True)]
        return [job for chosen in choices for job in start_compiling_choice(op, chosen, args, args[0].device)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _set_aside(op, "triton", error)
        return []


def _set_aside(op: Op, family: str, error: Exception) -> None:
    choice.failures[op.name, family] = choice.first_line(error)
    logger.warning("%s runs on native from now on: %s failed with %s", op.name, family, choice.first_line(error))
    _state.forget()


def set_aside() -> dict[tuple[str, str], str]:
    """The families that failed to compile or launch in this process, as {(op, family): error}."""
    return dict(choice.failures)


def compile_ahead(model: Hashable, like: torch.Tensor, rehearse: Callable[[], object]) -> None:
    """Start compiling, in parallel, all that `rehearse` calls: once per model, policy, dtype and device.

    `model` stands for the constants. The ops return uninitialised outputs meanwhile, so `rehearse` must leave no state.
    """
    state = _state
    if is_compiling() or state.rehearsing or not like.is_cuda:
        return
    state.refresh()
    key = model, policy(), like.dtype, like.device
    if key in state.rehearsed:
        return
    state.rehearsing = True
    try:
        rehearse()
    finally:
        state.rehearsing = False
    state.refresh()  # the rehearsal may have been the first to read the tuning file
    state.rehearsed.add(key)


@contextmanager
def observing(observer: Callable[[Op, Args], None]) -> Iterator[None]:
    """Show each call to `observer` before it runs."""
    previous, _state.observer = _state.observer, observer
    try:
        yield
    finally:
        _state.observer = previous


def reset() -> None:
    """Forget every plan and failure."""
    choice.failures.clear()
    _state.forget()
