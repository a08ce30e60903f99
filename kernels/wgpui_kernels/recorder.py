"""Records each op call and each compile. GPU times come from CUDA events, read once they have passed."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.cuda import Event

FORMAT_VERSION = 1
MAX_CALLS = 100_000  # about 25 MB; totals go on counting past it
READ_EVERY = 256  # calls


@dataclass(slots=True)
class Call:
    op: str
    family: str
    reason: str | None  # why the preferred family was passed over
    stage: str
    flops: int
    bytes: int
    start_ms: float = 0  # since the recording began
    ms: float = 0


@dataclass(slots=True)
class Total:
    stage: str
    op: str
    family: str
    reason: str | None
    calls: int = 0
    ms: float = 0
    flops: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Compile:
    kernel: str
    started: float  # Unix time
    seconds: float
    from_disk: bool  # built by an earlier process, and only loaded now


class Recording:
    def __init__(self, on_compile: Callable[[str | None], None] | None = None) -> None:
        self.stage = ""  # labels the calls that follow
        self.compiles: list[Compile] = []
        self.compile_wait_s = 0.0  # by the clock: compiles overlap, so this is less than their sum
        self.interpreted = False  # some kernel was emulated, so the times are not speeds
        self.on_compile = on_compile
        self._calls: list[Call] = []
        self._totals: dict[tuple[str, str, str, str | None], Total] = {}
        self._began = time.perf_counter()
        self._origins: dict[torch.device, tuple[Event, float]] = {}
        self._unread: deque[tuple[Call, torch.device, Event, Event]] = deque()
        self._spare: dict[torch.device, list[Event]] = {}

    @property
    def calls(self) -> list[Call]:
        """The first `MAX_CALLS` calls, in order."""
        self._read(block=True)
        return self._calls

    @property
    def totals(self) -> list[Total]:
        self._read(block=True)
        return list(self._totals.values())

    def to_dict(self) -> dict[str, Any]:
        columns = list(Call.__slots__)
        return {
            "version": FORMAT_VERSION,
            "call_columns": columns,
            "calls": [[getattr(call, column) for column in columns] for call in self.calls],
            "totals": [asdict(total) for total in self.totals],
            "compiles": [asdict(compiled) for compiled in self.compiles],
            "compile_wait_s": self.compile_wait_s,
            "interpreted": self.interpreted,
        }

    def timed(self, call: Call, device: torch.device, run: Callable[[], Any]) -> Any:
        if device.type != "cuda":
            call.start_ms = self._clock_ms()
            result = run()
            call.ms = self._clock_ms() - call.start_ms
            self._count(call)
        elif torch.cuda.is_current_stream_capturing():
            return run()  # nothing runs during a capture, so there is nothing to time
        else:
            stream = torch.cuda.current_stream(device)
            if device not in self._origins:
                self._origins[device] = self._mark(device, stream), self._clock_ms()
            start = self._mark(device, stream)
            result = run()
            self._unread.append((call, device, start, self._mark(device, stream)))
            if len(self._unread) % READ_EVERY == 0:
                self._read(block=False)
        if len(self._calls) < MAX_CALLS:
            self._calls.append(call)
        return result

    def _clock_ms(self) -> float:
        return (time.perf_counter() - self._began) * 1e3

    def _mark(self, device: torch.device, stream: torch.cuda.Stream) -> Event:
        spare = self._spare.setdefault(device, [])
        event = spare.pop() if spare else Event(enable_timing=True)
        event.record(stream)
        return event

    def _read(self, block: bool) -> None:
        while self._unread:
            call, device, start, end = self._unread[0]
            if block:
                end.synchronize()
            elif not end.query():
                return
            self._unread.popleft()
            origin, origin_ms = self._origins[device]
            call.start_ms, call.ms = origin_ms + origin.elapsed_time(start), start.elapsed_time(end)
            self._spare[device] += start, end
            self._count(call)

    def _count(self, call: Call) -> None:
        key = call.stage, call.op, call.family, call.reason
        total = self._totals.get(key) or self._totals.setdefault(key, Total(*key))
        total.calls += 1
        total.ms += call.ms
        total.flops += call.flops
        total.bytes += call.bytes


active: list[Recording] = []


@contextmanager
def record(on_compile: Callable[[str | None], None] | None = None) -> Iterator[Recording]:
    """`on_compile` gets a kernel's name when a wait for its compile starts, and None when it ends."""
    recording = Recording(on_compile)
    active.append(recording)
    try:
        yield recording
    finally:
        active.remove(recording)


def note_compile(compiled: Compile) -> None:
    for recording in active:
        recording.compiles.append(compiled)


def note_wait(seconds: float) -> None:
    for recording in active:
        recording.compile_wait_s += seconds


@contextmanager
def waiting_for_compile(kernel: str) -> Iterator[None]:
    listeners = [recording.on_compile for recording in active if recording.on_compile]
    for listener in listeners:
        listener(kernel)
    started = time.perf_counter()
    try:
        yield
    finally:
        note_wait(time.perf_counter() - started)
        for listener in listeners:
            listener(None)
