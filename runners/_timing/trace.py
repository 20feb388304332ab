"""Reads the trace that torch.profiler exports, whose format changes less between releases than its classes do."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Event = dict[str, Any]  # "ts" and "dur" are in microseconds

MARK = "fastrnn "  # followed by a phase, it names the span around that phase of a step
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_CUDA_CALLS = ("cuda_runtime", "cuda_driver")


class Activity(NamedTuple):
    """A kernel, or on a CPU an operator. The figures are for one step."""

    name: str
    calls: float
    ms: float


@dataclass(frozen=True)
class PhaseProfile:
    """The means over the traced steps."""

    traced_ms: float
    busy_ms: float  # with at least one activity running
    activities: list[Activity]  # longest first

    @property
    def calls(self) -> float:
        return sum(activity.calls for activity in self.activities)

    @property
    def idle_share(self) -> float:
        return max(0.0, 1 - self.busy_ms / self.traced_ms)


class _Piece(NamedTuple):
    event: Event
    host_time: float  # when the host started it
    own_us: float


def summarize(events: list[Event], on_gpu: bool) -> dict[str, PhaseProfile]:
    """By phase. What ran outside the marked spans, as `backward_setup` does, is left out."""
    marks = [span for span in _spans(events, "user_annotation") if span["name"].startswith(MARK)]
    if on_gpu:
        pieces = [_Piece(kernel, call["ts"], kernel["dur"]) for kernel, call in launches(events)]
    else:
        pieces = _operators(events)
    starts = [mark["ts"] for mark in marks]
    inside: dict[str, list[_Piece]] = {mark["name"]: [] for mark in marks}
    for piece in pieces:
        index = bisect.bisect_right(starts, piece.host_time) - 1
        if index >= 0 and piece.host_time <= _end(marks[index]):
            inside[marks[index]["name"]].append(piece)
    return {
        name.removeprefix(MARK): _per_step(own, [mark for mark in marks if mark["name"] == name])
        for name, own in inside.items()
    }


def launches(events: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Each kernel, copy and fill with the call that launched it, since the GPU's timestamps drift from the host's.

    Calls are numbered in order, so the next one stands in for a kind of launch that the profiler does not record.
    """
    calls = sorted(_spans(events, *_CUDA_CALLS), key=_number)
    for kernel in _spans(events, *_ON_GPU):
        index = bisect.bisect_left(calls, _number(kernel), key=_number)
        yield kernel, calls[index] if index < len(calls) else kernel


def _operators(events: list[Event]) -> list[_Piece]:
    """An operator's own time leaves out the operators that it calls."""
    operators = _spans(events, "cpu_op")
    own = [operator["dur"] for operator in operators]
    callers: dict[object, list[int]] = defaultdict(list)  # by thread
    for index, operator in enumerate(operators):
        stack = callers[operator["tid"]]
        # The middle, because rounding can move an edge past a neighbour's.
        while stack and _end(operators[stack[-1]]) <= operator["ts"] + operator["dur"] / 2:
            stack.pop()
        if stack:
            own[stack[-1]] -= operator["dur"]
        stack.append(index)
    return [_Piece(operator, operator["ts"], max(0, us)) for operator, us in zip(operators, own, strict=True)]


def _per_step(pieces: list[_Piece], marks: list[Event]) -> PhaseProfile:
    steps = len(marks)
    calls = Counter(piece.event["name"] for piece in pieces)
    total_us: dict[str, float] = defaultdict(float)
    for piece in pieces:
        total_us[piece.event["name"]] += piece.own_us
    activities = [Activity(name, calls[name] / steps, us / 1e3 / steps) for name, us in total_us.items()]
    return PhaseProfile(
        traced_ms=sum(mark["dur"] for mark in marks) / 1e3 / steps,
        busy_ms=_covered_us(piece.event for piece in pieces) / 1e3 / steps,
        activities=sorted(activities, key=lambda activity: -activity.ms),
    )


def _covered_us(in_order: Iterable[Event]) -> float:
    """Time that spans share, as kernels on two streams do, counts once."""
    covered, reached = 0.0, float("-inf")
    for span in in_order:
        covered += max(0, _end(span) - max(span["ts"], reached))
        reached = max(reached, _end(span))
    return covered


def _spans(events: list[Event], *categories: str) -> list[Event]:
    """In order of their start, and a caller before what it calls."""
    spans = (event for event in events if event.get("ph") == "X" and event.get("cat") in categories)
    return sorted(spans, key=lambda span: (span["ts"], -span["dur"]))


def _end(span: Event) -> float:
    return float(span["ts"] + span["dur"])


def _number(span: Event) -> int:
    return int(span.get("args", {}).get("correlation", 0))
