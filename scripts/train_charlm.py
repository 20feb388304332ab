#!/usr/bin/env python3
"""Trains a character model with torch.nn.LSTM and with fastrnn.nn.LSTM from one seed, and compares loss and speed.

Further torch.nn runs from other seeds show how large a difference chance alone makes.
"""

import argparse
import math
import sys
import sysconfig
import time
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a checkout needs no installation

import fastrnn.nn
from fastrnn._cli.flags import parse_device
from fastrnn._cli.parser import PlainParser
from fastrnn._cli.planning import local_device
from fastrnn._values import parse_count, parse_positive
from fastrnn.ops._runtime.tf32 import has_tf32, why_no_tf32

SIZES = {"steps": 400, "seqLength": 100, "miniBatch": 64, "hiddenSize": 512, "numLayers": 1}
CPU_SIZES = {"steps": 200, "seqLength": 32, "miniBatch": 16, "hiddenSize": 128, "numLayers": 1}
AUTOCAST = {"tf32": None, "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
WIDE_ENCODINGS = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"  # A mark of UTF-32 starts with one of UTF-16.
HELD_OUT_SHARE = 10  # one character in this many
HELD_OUT_BATCHES = 8
CURVE_POINTS = 10


class CharModel(nn.Module):
    def __init__(self, lstm: type[nn.Module], alphabet: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, width)
        self.lstm = lstm(width, width, layers)
        self.predict = nn.Linear(width, alphabet)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each character of [T + 1, B] from those before it."""
        y, _ = self.lstm(self.embed(windows[:-1]))
        return F.cross_entropy(self.predict(y).flatten(0, 1), windows[1:].flatten())


class Corpus(NamedTuple):
    training: Tensor
    held_out: Tensor
    alphabet: int


class Run(NamedTuple):
    name: str
    losses: Tensor  # one a step
    held_out_loss: float
    tokens_per_s: float
    backend: str | None


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    marked = (name for name in WIDE_ENCODINGS if data.startswith("\ufeff".encode(name)))
    try:
        text = data.decode(encoding or next(marked, "utf-8"))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot read {path}: {error}; name its encoding, as in --encoding cp1252") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters; remove them, or name its encoding, as in --encoding utf-16-le")
    # Joined files keep their marks in the middle, and some programs save an accent apart from its letter.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n"))


def standard_library() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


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


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def train(name: str, lstm: type[nn.Module], seed: int, corpus: Corpus, flags: argparse.Namespace) -> Run:
    print(f"training with {name}...", file=sys.stderr, flush=True)
    torch.manual_seed(seed)
    model = CharModel(lstm, corpus.alphabet, flags.hiddenSize, flags.numLayers).to(flags.device)
    optimizer = torch.optim.Adam(model.parameters(), flags.lr, fused=True)
    scaler = torch.amp.GradScaler(flags.device.type, enabled=flags.dtype == "fp16")
    autocast = torch.autocast(flags.device.type, AUTOCAST[flags.dtype], enabled=bool(AUTOCAST[flags.dtype]))
    untimed = math.ceil(flags.steps / 10)  # These compile kernels and fill the allocator's cache.

    losses = []
    for step, windows in enumerate(batches(corpus.training, flags.steps, seed, flags)):
        if step == untimed:
            start = now(flags.device)
        with autocast:
            loss = model(windows)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    tokens_per_s = (flags.steps - untimed) * flags.seqLength * flags.miniBatch / (now(flags.device) - start)

    with autocast:
        backend = model.lstm.backend(model.embed(windows[:-1])) if isinstance(model.lstm, fastrnn.nn.LSTM) else None
    with autocast, torch.no_grad():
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


def make_parser() -> PlainParser:
    parser = PlainParser("train_charlm", __doc__)
    parser.prog = parser.command = "train_charlm.py"
    parser.add_argument("text", nargs="?", type=Path, help="a file (default: the source of Python's standard library)")
    parser.flag("--encoding", help="default: what its byte order mark says, else UTF-8")
    for size, default in SIZES.items():
        count = partial(parse_count, least=2 if size == "steps" else 1)  # The first step is not timed.
        parser.flag(f"--{size}", count, metavar="N", help=f"default: {default}, and {CPU_SIZES[size]} on CPU")
    parser.flag("--lr", parse_positive, default=2e-3, help="Adam's learning rate (default: %(default)s)")
    whole = partial(parser.flag, parse=partial(parse_count, least=0), metavar="N")
    whole("--seed", default=17, help="of the weights and the batches (default: %(default)s)")
    whole("--other-seeds", default=2, help="further torch.nn runs (default: %(default)s)")
    parser.flag("--device", parse_device, help="cpu, cuda or cuda:N (default: cuda where there is one)")
    parser.choice("--dtype", list(AUTOCAST), help="fp16 and bf16 use autocast (default: tf32 on CUDA, else fp32)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = parser.parse(argv, "it takes one text file")
    try:
        flags.device = local_device(flags.device)
        flags.dtype = flags.dtype or ("tf32" if has_tf32(flags.device) else "fp32")
        if flags.dtype == "tf32" and not has_tf32(flags.device):
            raise ValueError(f"--dtype tf32 {why_no_tf32()}; on {flags.device} use --dtype fp32")
        for size, default in (CPU_SIZES if flags.device.type == "cpu" else SIZES).items():
            setattr(flags, size, getattr(flags, size) or default)
        text = read_text(flags.text, flags.encoding) if flags.text else standard_library()
        corpus = split(text, flags.seqLength, flags.device)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))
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

    if diverged := [run.name for run in (theirs, ours, *others) if not math.isfinite(run.held_out_loss)]:
        parser.notice(f"the loss is not finite with {' and '.join(diverged)}")
    return int(bool(diverged))


if __name__ == "__main__":
    sys.exit(main())
