"""The scoreboard's rows. A ratio is the peer's time over ours."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
_FEW_STEPS = 8
BOTH_WAYS, BATCH_FIRST = "bidirectional=true", "batch_first=true"
BY_CHANNEL = "gate=channel"
PHASES = "train", "inference"


class Runners(NamedTuple):
    """Those that meet in one call of bench."""

    family: str
    ours: str
    peers: tuple[str, ...]  # The faster counts.
    peer_title: str
    clock: str = "device"  # that of the times and the bar

    is_cell: bool = False  # The family is a cell of examples/cells.py.
    is_model: bool = False  # The sizes are a public model's.
    phase: str = "train"

    @property
    def group(self) -> str:
        return "cells" if self.is_cell else "models" if self.is_model else self.family

    def flags(self) -> list[str]:
        if self.is_cell:
            cell = f"{os.path.relpath(ROOT / 'examples/cells.py')}:{self.family}"
            return ["--cell", cell, *(["--rnns", self.ours] if len(self.peers) == 1 else [])]
        inference = ["--inference"] * (self.phase == "inference")
        return [*inference, "--control", self.peers[0], "--rnns", self.ours, *self.peers[1:]]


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
        unusual = {self.runners.clock, self.runners.phase} - {"device", "train"}
        return f"{self.title}, {self.dtype}" + "".join(f", {word}" for word in unusual)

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
        wanted = {**self.case, "family": self.runners.family, "phase": self.runners.phase}
        names = {result.get("name") for result in results if wanted.items() <= result.items()}
        return self.runners.ours in names and not names.isdisjoint(self.runners.peers)


LSTM = Runners("lstm", "fused", ("cudnn",), "cuDNN")
GRU = Runners("gru", "gru_fused", ("gru_cudnn",), "cuDNN")
# Unpacking waits for the GPU, so no graph can hold the step.
VL_LSTM = Runners("vl_lstm", "vl_fused", ("vl_cudnn",), "cuDNN", clock="wall")
GLA = Runners("gla", "gla", ("gla_fla",), "fla")
GLA_RECURRENT = Runners("gla", "gla_recurrent", ("gla_fla_recurrent",), "fla")
DELTA = Runners("delta", "delta", ("delta_fla", "delta_cudnn"), "fla or cuDNN")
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


def model(name: str, runners: Runners, sizes: tuple[int, ...], dtype: str, *words: str) -> Row:
    """`sizes` are T, B, the inputs, H and the layers. `words` are options, and perhaps "inference"."""
    T, B, inputs, H, layers = sizes
    runners = runners._replace(is_model=True, phase="inference" if "inference" in words else "train")
    options = " ".join(sorted(set(words) - {"inference"}))
    kind = f"{layers}×" * (layers > 1) + "Bi" * (BOTH_WAYS in words) + runners.family.upper()
    key = name.lower().replace(" ", "-")
    return Row(
        key,
        f"{name}: {kind} T{T} B{B} H{H}",
        runners,
        shape(T, B, H, inputSize=inputs, numLayers=layers),
        dtype,
        options,
    )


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
    Row("gru-tf32", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "tf32"),
    Row("gru-fp16", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "fp16"),
    Row("vl_lstm", "Packed LSTM T≤100 B64 H512", VL_LSTM, rnn(100, 64, 512), "tf32"),
    Row("gla-large", "GLA T4096 B8 16×128", GLA, heads(4096, 8, 16), "bf16"),
    Row("gla-gates", "GLA T4096 B8 16×128, gateScale 8", GLA, heads(4096, 8, 16), "bf16", "gateScale=8.0"),
    Row("gla-long", "GLA T32768 B1 4×128, V256", GLA, heads(32768, 1, 4), "bf16", "valueSize=256"),
    Row("gla-short", "GLA T512 B4 16×128", GLA, heads(512, 4, 16), "bf16"),
    Row("gla-recurrent", "Recurrent GLA T512 B4 4×128", GLA_RECURRENT, heads(512, 4, 4), "fp32"),
    Row("delta-large", "Delta rule T4096 B8 16×128", DELTA, heads(4096, 8, 16), "bf16"),
    Row("delta-long", "Delta rule T32768 B1 16×128", DELTA, heads(32768, 1, 16), "bf16"),
    Row("delta-short", "Delta rule T512 B4 16×128", DELTA, heads(512, 4, 16), "bf16"),
    Row("delta-channel", "Delta rule T4096 B8 16×128, by channel", DELTA, heads(4096, 8, 16), "bf16", BY_CHANNEL),
    Row("delta-chan-long", "Delta rule T32768 B1 16×128, by channel", DELTA, heads(32768, 1, 16), "bf16", BY_CHANNEL),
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
    model("EnCodec", LSTM, (75, 64, 512, 512, 2), "tf32"),
    model("EnCodec 32k", LSTM, (1500, 1, 1024, 1024, 2), "tf32", "inference"),
    model("pyannote", LSTM, (589, 32, 60, 128, 4), "tf32", "inference", BOTH_WAYS, BATCH_FIRST),
    model("Kokoro", LSTM, (128, 1, 640, 256, 1), "tf32", "inference", BOTH_WAYS, BATCH_FIRST),
    model("RNN-T predictor", LSTM, (64, 16, 640, 640, 1), "bf16"),
    model("RNN-T decoding", LSTM, (1, 16, 640, 640, 1), "tf32", "inference"),
    model("NeMo LSTM-CTC", LSTM, (418, 16, 640, 2048, 1), "tf32", BOTH_WAYS, "proj_size=640"),
    model("BSRNN time", LSTM, (401, 136, 196, 392, 1), "tf32", BOTH_WAYS, BATCH_FIRST),
    model("BSRNN band", LSTM, (34, 1604, 196, 392, 1), "tf32", BOTH_WAYS, BATCH_FIRST),
    model("DPRNN", LSTM, (130, 1000, 128, 128, 1), "tf32", BOTH_WAYS, BATCH_FIRST),
    model("TF-GridNet", LSTM, (260, 1030, 192, 200, 1), "tf32", BOTH_WAYS, BATCH_FIRST),
    model("RMVPE", GRU, (1024, 1, 384, 256, 1), "fp16", "inference", BOTH_WAYS, BATCH_FIRST),
    model("DeepFilterNet", GRU, (300, 64, 256, 256, 2), "tf32", BATCH_FIRST),
    model("Bonito", LSTM, (1667, 64, 1024, 1024, 1), "fp16"),
    model("Bonito calling", LSTM, (1667, 512, 384, 384, 1), "fp16", "inference"),
    model("NeuralHydrology", LSTM, (365, 256, 32, 128, 1), "tf32"),
    model("DeepAR", LSTM, (47, 32, 50, 40, 2), "tf32", BATCH_FIRST),
    model("rsl_rl", LSTM, (24, 1024, 47, 256, 1), "tf32"),
    model("rsl_rl rollout", LSTM, (1, 4096, 47, 256, 1), "tf32", "inference"),
    model("AWD-LSTM", LSTM, (70, 80, 1150, 1150, 1), "tf32"),
    model("CRDNN", LSTM, (400, 8, 2048, 1024, 1), "tf32", BOTH_WAYS, BATCH_FIRST),
]
