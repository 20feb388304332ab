"""How a scan is cut into programs.

With enough channels, each program takes a few of them through all of time. With few, time is cut into segments. The
scan chains those, as chain_kernels.py describes. HGRU reads memory twice: it summarises each segment as a decay and an
end state, scans those for each segment's entry state, and then fills the segments in parallel.
"""

from dataclasses import dataclass

_SPAN_GRAIN = 16  # a multiple of every Tiling.steps


@dataclass(frozen=True)
class Tiling:
    steps: int  # taken by a thread between exchanges
    runs: int
    width: int  # channels of a program
    warps: int
    stages: int  # tiles in flight or, in a chain, those that a run looks back at
    span: int | None = None  # steps of a segment, a multiple of `steps`; None leaves time whole

    def segments(self, T: int) -> int:
        return 1 if self.span is None else -(-T // self.span)

    def blocks(self, channels: int) -> int:
        return -(-channels // self.width)

    def launch_options(self) -> dict[str, int]:
        return {
            "STEPS": self.steps,
            "RUNS": self.runs,
            "WIDTH": self.width,
            "STAGES": self.stages,
            "num_warps": self.warps,
        }


def segment_span(T: int, warps_per_segment: int, wanted_warps: int) -> int:
    """Steps of a segment such that all segments together make about `wanted_warps`."""
    segments = max(1, wanted_warps // warps_per_segment)
    return _SPAN_GRAIN * max(2, -(-T // (segments * _SPAN_GRAIN)))
