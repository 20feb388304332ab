#!/usr/bin/env python3
"""Trains a character model with torch.nn.LSTM and with fastrnn.nn.LSTM from one seed, and compares loss and speed.

Further torch.nn runs from other seeds show how large a difference chance alone makes.
"""

import argparse
import codecs
import math
import sys
import sysconfig
import time
import tokenize
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a checkout needs no installation

import fastrnn.nn
from fastrnn.ops._runtime.tf32 import has_tf32, why_no_tf32

# The default on a GPU, and on a CPU.
SIZES = {
    "steps": (400, 200),
    "seqLength": (100, 32),
    "miniBatch": (64, 16),
    "hiddenSize": (512, 128),
    "numLayers": (1, 1),
}
AUTOCAST = {"tf32": None, "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
# UTF-32's marks come first, because one of them starts with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
HELD_OUT_SHARE = 10  # one character in this many
HELD_OUT_BATCHES = 8
CURVE_POINTS = 10

Layer = type[nn.LSTM] | type[fastrnn.nn.LSTM]


class CharModel(nn.Module):
    def __init__(self, lstm: Layer, alphabet: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, width)
        self.lstm = lstm(width, width, layers)
        self.predict = nn.Linear(width, alphabet)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each character of [T + 1, B] from those before it."""
        y, _ = self.lstm(self.embed(windows[:-1]))
        return F.cross_entropy(self.predict(y).flatten(0, 1), windows[1:].flatten())


@dataclass(frozen=True)
class Corpus:
    training: Tensor
    held_out: Tensor
    alphabet: int


@dataclass(frozen=True)
class Run:
    name: str
    losses: Tensor  # one a step
    held_out_loss: float
    tokens_per_s: float
    backend: str | None


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    encoding = encoding or next((name for name, marks in BYTE_ORDER_MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = with_newlines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        fault = f"{path} is not {encoding} text (byte {data[error.start]:#04x} on line {line})"
        raise ValueError(f"{fault}; name its encoding, as in --encoding cp1252") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a text encoding that Python knows") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters; remove them, or name its encoding, as in --encoding utf-16-le")
    # Joined files keep their marks in the middle, and some programs save an accent apart from its letter.
    return unicodedata.normalize("NFC", with_newlines(text.replace("\ufeff", "")))


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def standard_library() -> str:
    sources = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with tokenize.open(path) as file:
            sources.append(file.read())
    if not sources:
        raise ValueError("this Python has no source of its standard library; name a text file")
    return "".join(sources)


def split(text: str, seqLength: int, device: torch.device) -> Corpus:
    least = HELD_OUT_SHARE * (seqLength + 1)
    if len(text) < least:
        raise ValueError(f"the text has {len(text)} characters; --seqLength {seqLength} needs at least {least}")
    points = torch.frombuffer(bytearray(text.encode("utf-32", "surrogatepass")), dtype=torch.int32)[1:]  # less the mark
    alphabet, characters = points.to(device).unique(return_inverse=True)
    cut = len(text) - len(text) // HELD_OUT_SHARE
    return Corpus(characters[:cut], characters[cut:], len(alphabet))


def batches(characters: Tensor, count: int, seed: int, flags: argparse.Namespace) -> Iterator[Tensor]:
    """Random windows, [T + 1, B]. Their starts are drawn at once, so that no step waits for a copy to the GPU."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(characters) - flags.seqLength, (count, flags.miniBatch), generator=generator)
    offsets = torch.arange(flags.seqLength + 1, device=flags.device)[:, None]
    return (characters[offsets + row] for row in starts.to(flags.device))


def autocast(flags: argparse.Namespace) -> AbstractContextManager[Any]:
    dtype = AUTOCAST[flags.dtype]
    return torch.autocast(flags.device.type, dtype, enabled=dtype is not None)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def train(name: str, lstm: Layer, seed: int, corpus: Corpus, flags: argparse.Namespace) -> Run:
    print(f"training with {name}...", file=sys.stderr, flush=True)
    torch.manual_seed(seed)
    model = CharModel(lstm, corpus.alphabet, flags.hiddenSize, flags.numLayers).to(flags.device)
    optimizer = torch.optim.Adam(model.parameters(), flags.lr, fused=True)
    scaler = torch.amp.GradScaler(flags.device.type, enabled=flags.dtype == "fp16")
    untimed = math.ceil(flags.steps / 10)  # These compile kernels and fill the allocator's cache.

    losses = []
    for step, windows in enumerate(batches(corpus.training, flags.steps, seed, flags)):
        if step == untimed:
            start = now(flags.device)
        with autocast(flags):
            loss = model(windows)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    tokens_per_s = (flags.steps - untimed) * flags.seqLength * flags.miniBatch / (now(flags.device) - start)

    with autocast(flags):
        backend = model.lstm.backend(model.embed(windows[:-1])) if isinstance(model.lstm, fastrnn.nn.LSTM) else None
    with autocast(flags), torch.no_grad():
        held_out = torch.stack([model(windows) for windows in batches(corpus.held_out, HELD_OUT_BATCHES, 0, flags)])
    return Run(name, torch.stack(losses).cpu(), held_out.mean().item(), tokens_per_s, backend)


def report(theirs: Run, ours: Run, others: list[Run]) -> str:
    runs = [theirs, ours, *others]
    spans = torch.arange(len(ours.losses)).tensor_split(min(CURVE_POINTS, len(ours.losses)))
    rows = [[f"steps {s[0] + 1}-{s[-1] + 1}", *(f"{run.losses[s].mean():.4f}" for run in runs)] for s in spans]
    rows.append(["held out", *(f"{run.held_out_loss:.4f}" for run in runs)])
    rows.append(["tokens/s", *(f"{run.tokens_per_s:,.0f}" for run in runs)])
    headers = ["loss, nats a character", *(run.name for run in runs)]
    table = tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * len(runs)])
    ours_gap, *seed_gaps = (f"{abs(run.held_out_loss - theirs.held_out_loss):.1e}" for run in runs[1:])
    noise = f"; other seeds move it by {', '.join(seed_gaps)}" if others else ""
    return (
        f"{table}\n\nfastrnn's backend: {ours.backend}\n"
        f"fastrnn moves the held-out loss by {ours_gap}{noise}\n"
        f"fastrnn trains at {ours.tokens_per_s / theirs.tokens_per_s:.2f}x torch.nn's speed, over whole steps"
    )


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def parser() -> Parser:
    parser = Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: the source of Python's standard library)")
    add("--encoding", help="default: what its byte order mark says, else UTF-8")
    for size, (on_gpu, on_cpu) in SIZES.items():
        add(f"--{size}", type=int, metavar="N", help=f"default: {on_gpu}, and {on_cpu} on CPU")
    add("--lr", type=float, default=2e-3, help="Adam's learning rate (default: %(default)s)")
    add("--seed", type=int, default=17, metavar="N", help="of the weights and the batches (default: %(default)s)")
    add("--other-seeds", "--other_seeds", type=int, default=2, metavar="N", help="further torch.nn runs (default: 2)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda where there is one)")
    add("--dtype", choices=AUTOCAST, help="fp16 and bf16 use autocast (default: tf32 on CUDA, else fp32)")
    return parser


def settle(flags: argparse.Namespace) -> None:
    """Fills in the defaults that depend on the device. Raises ValueError if the flags cannot work."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if flags.device not in (None, *devices):
        raise ValueError(f"--device is {flags.device}; this machine has {', '.join(devices)}")
    flags.device = torch.device(flags.device or devices[0])
    on_cpu = flags.device.type == "cpu"
    flags.dtype = flags.dtype or ("tf32" if has_tf32(flags.device) else "fp32")
    if flags.dtype == "tf32" and not has_tf32(flags.device):
        raise ValueError(f"--dtype tf32 {why_no_tf32()}; on {flags.device} use --dtype fp32")
    for size, defaults in SIZES.items():
        if getattr(flags, size) is None:
            setattr(flags, size, defaults[on_cpu])
    # Two steps, since the first is not timed.
    for name, least in (dict.fromkeys(SIZES, 1) | {"steps": 2, "seed": 0, "other_seeds": 0}).items():
        if not least <= getattr(flags, name) < 2**63:
            raise ValueError(f"--{name} is {getattr(flags, name)}; expected at least {least}, and below 2^63")
    if not 0 < flags.lr < math.inf:
        raise ValueError(f"--lr is {flags.lr}; expected a number above 0")


def main(argv: Sequence[str] | None = None) -> int:
    command = parser()
    flags = command.parse_args(argv)
    try:
        settle(flags)
        text = read_text(flags.text, flags.encoding) if flags.text else standard_library()
        corpus = split(text, flags.seqLength, flags.device)
    except OSError as error:
        command.error(f"cannot read {error.filename}: {error.strerror}")
    except ValueError as error:
        command.error(str(error))
    # tf32 leaves PyTorch's switches as a user finds them: on for recurrent layers, off for other products.
    if flags.dtype == "fp32":
        torch.backends.cudnn.allow_tf32 = False
    # Under autocast PyTorch gives an LSTM to oneDNN even on a CPU that lacks the dtype, and oneDNN then raises.
    if flags.device.type == "cpu" and AUTOCAST[flags.dtype]:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]

    hardware = torch.cuda.get_device_name(flags.device) if flags.device.type == "cuda" else "CPU"
    print(f"{flags.text or 'the standard library'}: {len(text):,} characters, {corpus.alphabet} distinct")
    print(f"{hardware}, {flags.dtype},", *(f"{name}={getattr(flags, name)}" for name in (*SIZES, "seed")), end="\n\n")
    theirs = train("torch.nn", nn.LSTM, flags.seed, corpus, flags)
    ours = train("fastrnn", fastrnn.nn.LSTM, flags.seed, corpus, flags)
    seeds = range(flags.seed + 1, flags.seed + 1 + flags.other_seeds)
    others = [train(f"torch.nn, seed {seed}", nn.LSTM, seed, corpus, flags) for seed in seeds]
    print(report(theirs, ours, others))

    diverged = [run.name for run in (theirs, ours, *others) if not math.isfinite(run.held_out_loss)]
    if diverged:
        print(f"{command.prog}: the loss is not finite with {' and '.join(diverged)}", file=sys.stderr)
    return int(bool(diverged))


if __name__ == "__main__":
    sys.exit(main())
