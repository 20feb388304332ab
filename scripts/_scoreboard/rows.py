"""The scoreboard's rows. A ratio is the peer's time over ours."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
_FEW_STEPS = 8


class Runners(NamedTuple):
    """Those that meet in one call of bench."""

    family: str
    ours: str
    peers: tuple[str, ...]  # The faster counts.
    peer_title: str
    clock: str = "device"  # that of the times and the bar

    is_cell: bool = False  # The family is a cell of examples/cells.py.

    @property
    def group(self) -> str:
        return "cells" if self.is_cell else self.family

    def flags(self) -> list[str]:
        if self.is_cell:
            cell = f"{os.path.relpath(ROOT / 'examples/cells.py')}:{self.family}"
            return ["--cell", cell, *(["--rnns", self.ours] if len(self.peers) == 1 else [])]
        return ["--control", self.peers[0], "--rnns", self.ours, *self.peers[1:]]


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    runners: Runners
    sizes: dict[str, int]
    dtype: str
    options: str = ""  # as in the result column

    @property
    def label(self) -> str:
        return f"{self.title}, {self.dtype}" + ", wall" * (self.runners.clock == "wall")

    @property
    def case(self) -> dict[str, Any]:
        """A line of a cases file."""
        return {**self.sizes, "dtype": self.dtype, "options": self.options}

    def flags(self) -> list[str]:
        """With these, bench, test and profile run this row alone."""
        case = [word for name, size in self.sizes.items() for word in (f"--{name}", str(size))]
        options = ["--option", *self.options.split()] if self.options else []
        return [*self.runners.flags(), *case, "--dtype", self.dtype, *options]

    def milder(self) -> list["Row"]:
        """Where to verify a cell that is inconclusive here. Few steps tame chaos, and fp32 tames thresholds."""
        if not self.runners.is_cell:
            return []
        runners, sizes = self.runners._replace(peers=self.runners.peers[:1]), {**self.sizes, "seqLength": _FEW_STEPS}
        return [
            replace(self, key=f"{runners.family} {sizes} {dtype}", runners=runners, sizes=sizes, dtype=dtype)
            for dtype in dict.fromkeys([self.dtype, "fp32"])
        ]

    def status_in(self, results: list[dict]) -> str:
        """Ours, among the results of its case."""
        return next(result["status"] for result in results if result["name"] == self.runners.ours)

    def is_measured_by(self, results: list[dict]) -> bool:
        """`results` are those of one saved case."""
        wanted = {**self.case, "family": self.runners.family, "phase": "train"}
        names = {result.get("name") for result in results if wanted.items() <= result.items()}
        return self.runners.ours in names and not names.isdisjoint(self.runners.peers)


LSTM = Runners("lstm", "fused", ("cudnn",), "cuDNN")
GRU = Runners("gru", "gru_fused", ("gru_cudnn",), "cuDNN")
# Unpacking waits for the GPU, so no graph can hold the step.
VL_LSTM = Runners("vl_lstm", "vl_fused", ("vl_cudnn",), "cuDNN", clock="wall")
GLA = Runners("gla", "gla", ("gla_fla",), "fla")
GLA_RECURRENT = Runners("gla", "gla_recurrent", ("gla_fla_recurrent",), "fla")
SCAN = Runners("scan", "scan", ("scan_accelerated",), "accelerated-scan")
HGRU = Runners("hgru", "hgru", ("hgru_accelerated",), "the eager layer around accelerated-scan")
POLYNORM = Runners("polynorm", "polynorm", ("polynorm_liger", "polynorm_compile"), "Liger or torch.compile")
RELSHIFT = Runners("relshift", "relshift", ("relshift_torch",), "pad and slice")


def shape(T: int, B: int, H: int, **others: int) -> dict[str, int]:
    return {"seqLength": T, "miniBatch": B, "hiddenSize": H, **others}


def rnn(T: int, B: int, H: int, layers: int = 1) -> dict[str, int]:
    return shape(T, B, H, inputSize=H, numLayers=layers)


def heads(T: int, B: int, count: int) -> dict[str, int]:
    return shape(T, B, 128 * count, numHeads=count)


def cell(key: str, name: str, T: int, B: int, H: int, dtype: str = "tf32") -> Row:
    runners = Runners(name, name, (f"{name}_py", f"{name}_compile"), "a loop, plain or compiled", is_cell=True)
    return Row(f"cell-{key}", f"Cell {name} T{T} B{B} H{H}", runners, shape(T, B, H), dtype)


def with_milder(rows: Sequence[Row]) -> list[Row]:
    return list({row.key: row for row in [*rows, *(one for row in rows for one in row.milder())]}.values())


ROWS = [
    Row("lstm-tf32", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "tf32"),
    Row("lstm-fp16", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "fp16"),
    Row("lstm-bf16", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "bf16"),
    Row("lstm-long-fp16", "LSTM T1024 B16 H256", LSTM, rnn(1024, 16, 256), "fp16"),
    Row("lstm-long-tf32", "LSTM T1024 B16 H256", LSTM, rnn(1024, 16, 256), "tf32"),
    Row("lstm-single", "LSTM T1024 B1 H128", LSTM, rnn(1024, 1, 128), "tf32"),
    Row("lstm-wide-bf16", "LSTM T512 B32 H1024", LSTM, rnn(512, 32, 1024), "bf16"),
    Row("lstm-wide-fp16", "LSTM T512 B32 H1024", LSTM, rnn(512, 32, 1024), "fp16"),
    Row("lstm-batch", "LSTM T256 B256 H512", LSTM, rnn(256, 256, 512), "bf16"),
    Row("lstm-layers", "LSTM T35 B20 H650, 2 layers", LSTM, rnn(35, 20, 650, layers=2), "tf32"),
    Row(
        "lstm-projected",
        "BiLSTM T418 B16 H2048, proj 640",
        LSTM,
        shape(418, 16, 2048, inputSize=640, numLayers=1),
        "tf32",
        "bidirectional=true proj_size=640",
    ),
    Row("gru-tf32", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "tf32"),
    Row("gru-fp16", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "fp16"),
    Row("vl_lstm", "Packed LSTM T≤100 B64 H512", VL_LSTM, rnn(100, 64, 512), "tf32"),
    Row("gla-large", "GLA T4096 B8 16×128", GLA, heads(4096, 8, 16), "bf16"),
    Row("gla-gates", "GLA T4096 B8 16×128, gateScale 8", GLA, heads(4096, 8, 16), "bf16", "gateScale=8.0"),
    Row("gla-long", "GLA T32768 B1 4×128, V256", GLA, heads(32768, 1, 4), "bf16", "valueSize=256"),
    Row("gla-short", "GLA T512 B4 16×128", GLA, heads(512, 4, 16), "bf16"),
    Row("gla-recurrent", "Recurrent GLA T512 B4 4×128", GLA_RECURRENT, heads(512, 4, 4), "fp32"),
    Row("scan-batch", "Complex scan T4096 B8 H1024", SCAN, shape(4096, 8, 1024), "fp32"),
    Row("scan-long", "Complex scan T65536 B1 H1024", SCAN, shape(65536, 1, 1024), "fp32"),
    Row("hgru-batch", "HGRU layer T4096 B8 H1024", HGRU, shape(4096, 8, 1024), "bf16"),
    Row("hgru-long", "HGRU layer T65536 B1 H512", HGRU, shape(65536, 1, 512), "bf16"),
    Row("polynorm-2k-8k", "PolyNorm 2048×8192", POLYNORM, shape(2048, 1, 8192), "bf16"),
    Row("polynorm-2k-16k", "PolyNorm 2048×16384", POLYNORM, shape(2048, 1, 16384), "bf16"),
    Row("polynorm-16k-8k", "PolyNorm 16384×8192", POLYNORM, shape(16384, 1, 8192), "bf16"),
    Row("polynorm-16k-16k", "PolyNorm 16384×16384", POLYNORM, shape(16384, 1, 16384), "bf16"),
    Row("relshift", "Relative shift B64 Q1024 R2047", RELSHIFT, shape(1024, 64, 2047), "bf16"),
    cell("lstm", "Lstm", 100, 64, 512),
    cell("lstm-fp32", "Lstm", 100, 64, 512, "fp32"),
    cell("reset", "ResetLstm", 128, 64, 256),
    cell("layernorm", "LayerNormLstm", 100, 64, 512),
    cell("wide", "LayerNormLstm", 100, 64, 2048),
    cell("normgru", "NormGru", 64, 16, 512),
    cell("slstm", "SLstm", 512, 16, 512),
    cell("ligru", "LiGru", 400, 8, 512),
    cell("reset-first", "ResetFirstGru", 100, 64, 512),
    cell("spiking", "Spiking", 250, 128, 512),
    cell("attention", "AttentionDecoder", 100, 32, 512),
]
