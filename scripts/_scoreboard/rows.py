"""The scoreboard's rows. A ratio is the peer's time over ours; the floor is the least we accept, the goal our aim."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Match(NamedTuple):
    """The runners that meet in one call of bench."""

    family: str
    ours: str
    peers: tuple[str, ...]  # The faster counts.
    peer_title: str
    clock: str = "device"  # on which the floor and the goal hold

    def flags(self) -> list[str]:
        return ["--control", self.peers[0], "--rnns", self.ours, *self.peers[1:]]


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    match: Match
    sizes: dict[str, int]
    dtype: str
    floor: float
    goal: float
    options: str = ""  # as in the result column

    @property
    def case(self) -> dict[str, Any]:
        """A line of a cases file."""
        return {**self.sizes, "dtype": self.dtype, "options": self.options}

    def flags(self) -> list[str]:
        """With these, bench, test and profile run this row alone."""
        case = [word for name, size in self.sizes.items() for word in (f"--{name}", str(size))]
        options = ["--option", *self.options.split()] if self.options else []
        return [*self.match.flags(), *case, "--dtype", self.dtype, *options]


LSTM = Match("lstm", "fused", ("cudnn",), "cuDNN")
GRU = Match("gru", "gru_fused", ("gru_cudnn",), "cuDNN")
# Unpacking waits for the GPU, so no graph can hold the step.
VL_LSTM = Match("vl_lstm", "vl_fused", ("vl_cudnn",), "cuDNN", clock="wall")
GLA = Match("gla", "gla", ("gla_fla",), "fla")
GLA_RECURRENT = Match("gla", "gla_recurrent", ("gla_fla_recurrent",), "fla")
SCAN = Match("scan", "scan", ("scan_accelerated",), "accelerated-scan")
HGRU = Match("hgru", "hgru", ("hgru_accelerated",), "the eager layer around accelerated-scan")
POLYNORM = Match(
    "polynorm", "polynorm", ("polynorm_liger", "polynorm_compile"), "the faster of Liger and torch.compile"
)
RELSHIFT = Match("relshift", "relshift", ("relshift_torch",), "pad and slice")


def shape(T: int, B: int, H: int, **others: int) -> dict[str, int]:
    return {"seqLength": T, "miniBatch": B, "hiddenSize": H, **others}


def rnn(T: int, B: int, H: int, layers: int = 1) -> dict[str, int]:
    return shape(T, B, H, inputSize=H, numLayers=layers)


def heads(T: int, B: int, count: int) -> dict[str, int]:
    return shape(T, B, 128 * count, numHeads=count)


ROWS = [
    Row("lstm-tf32", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "tf32", 3.5, 7),
    Row("lstm-fp16", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "fp16", 2.7, 5),
    Row("lstm-bf16", "LSTM T100 B64 H512", LSTM, rnn(100, 64, 512), "bf16", 2.5, 5),
    Row("lstm-long-fp16", "LSTM T1024 B16 H256", LSTM, rnn(1024, 16, 256), "fp16", 3, 5),
    Row("lstm-long-tf32", "LSTM T1024 B16 H256", LSTM, rnn(1024, 16, 256), "tf32", 8, 15),
    Row("lstm-single", "LSTM T1024 B1 H128", LSTM, rnn(1024, 1, 128), "tf32", 2.5, 5),
    Row("lstm-wide-bf16", "LSTM T512 B32 H1024", LSTM, rnn(512, 32, 1024), "bf16", 1.8, 3.3),
    Row("lstm-wide-fp16", "LSTM T512 B32 H1024", LSTM, rnn(512, 32, 1024), "fp16", 1, 2),
    Row("lstm-batch", "LSTM T256 B256 H512", LSTM, rnn(256, 256, 512), "bf16", 1.6, 3),
    Row("lstm-layers", "LSTM T35 B20 H650, 2 layers", LSTM, rnn(35, 20, 650, layers=2), "tf32", 2.5, 5),
    Row("gru-tf32", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "tf32", 3.5, 7),
    Row("gru-fp16", "GRU T100 B64 H512", GRU, rnn(100, 64, 512), "fp16", 2.3, 5),
    Row("vl_lstm", "Packed LSTM T≤100 B64 H512", VL_LSTM, rnn(100, 64, 512), "tf32", 3, 6),
    Row("gla-large", "GLA T4096 B8 16×128", GLA, heads(4096, 8, 16), "bf16", 2.8, 4.5),
    Row("gla-gates", "GLA T4096 B8 16×128, gateScale 8", GLA, heads(4096, 8, 16), "bf16", 1.3, 2.5, "gateScale=8.0"),
    Row("gla-long", "GLA T32768 B1 4×128, V256", GLA, heads(32768, 1, 4), "bf16", 2, 4, "valueSize=256"),
    Row("gla-short", "GLA T512 B4 16×128", GLA, heads(512, 4, 16), "bf16", 2, 3.5),
    Row("gla-recurrent", "Recurrent GLA T512 B4 4×128", GLA_RECURRENT, heads(512, 4, 4), "fp32", 2, 5),
    Row("scan-batch", "Complex scan T4096 B8 H1024", SCAN, shape(4096, 8, 1024), "fp32", 1.7, 1.95),
    Row("scan-long", "Complex scan T65536 B1 H1024", SCAN, shape(65536, 1, 1024), "fp32", 1.3, 2),
    Row("hgru-batch", "HGRU layer T4096 B8 H1024", HGRU, shape(4096, 8, 1024), "bf16", 3, 4),
    Row("hgru-long", "HGRU layer T65536 B1 H512", HGRU, shape(65536, 1, 512), "bf16", 3, 5),
    Row("polynorm-2k-8k", "PolyNorm 2048×8192", POLYNORM, shape(2048, 1, 8192), "bf16", 1.6, 2.2),
    Row("polynorm-2k-16k", "PolyNorm 2048×16384", POLYNORM, shape(2048, 1, 16384), "bf16", 1.6, 2.2),
    Row("polynorm-16k-8k", "PolyNorm 16384×8192", POLYNORM, shape(16384, 1, 8192), "bf16", 1.7, 2.05),
    Row("polynorm-16k-16k", "PolyNorm 16384×16384", POLYNORM, shape(16384, 1, 16384), "bf16", 1.7, 2.05),
    Row("relshift", "Relative shift B64 Q1024 R2047", RELSHIFT, shape(1024, 64, 2047), "bf16", 2.5, 3.3),
]
