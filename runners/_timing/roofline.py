"""How fast this machine copies and multiplies. Each rate is the best seen, since load can only slow a trial."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import torch

from ...factory._case import Case
from ...factory._family import Work
from .._core.comparison import Comparison
from .._core.contexts import tf32_switches
from .._core.outcome import Outcome

_TRIALS = 8
_TRIAL_SECONDS = 3e-4  # short enough to fit in one time slice of a shared core or GPU
_LONG_PRODUCT_SECONDS = 4e-4  # the next size takes eight times as long, and is little more efficient


@dataclass(frozen=True)
class Rates:
    cache_size: float  # bytes
    cache_copy: float  # bytes read plus bytes written, a second
    memory_copy: float
    matmul_fp32: float  # operations a second
    matmul_16_bit: float


_known: dict[torch.device, Rates] = {}


def machine_rates(device: torch.device, again: bool = False) -> Rates:
    """Measured once a process. `again` measures once more and keeps the better of each rate."""
    if again or device not in _known:
        with tf32_switches(False):
            rates = _measure_gpu(device) if device.type == "cuda" else _measure_cpu(device)
        _known[device] = Rates(*map(max, astuple(rates), astuple(_known.get(device, rates))))
    return _known[device]


def _measure_gpu(device: torch.device) -> Rates:
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    memory_copy = _copy_rate(device, max(4 * cache, 2**26))
    cache_copy = max(memory_copy, _copy_rate(device, cache // 4))
    fp32, fp16 = (_matmul_rate(device, dtype, (1024, 2048, 4096)) for dtype in (torch.float32, torch.float16))
    return Rates(cache, cache_copy, memory_copy, fp32, fp16)


def _measure_cpu(device: torch.device) -> Rates:
    """A CPU's caches may hold any case, so every byte is priced as cached.

    On a busy machine, threads that wait for each other run thousands of times slower than one alone. So this also
    takes work that stays on one thread, times the threads: PyTorch's copies up to 256 KiB, NumPy's products up to 64³.
    """
    threads = torch.get_num_threads()
    copy = threads * max(_copy_rate(device, size) for size in (2**17, 2**18))
    a, b, out = np.full((3, 8, 64, 64), 0, np.float32)
    serial = 8 * 2 * 64**3 / _least_seconds(partial(np.matmul, a, b, out=out), device)
    fp32, bf16 = (_matmul_rate(device, dtype, (128, 256, 512, 1024)) for dtype in (torch.float32, torch.bfloat16))
    return Rates(0, copy, copy, max(fp32, threads * serial), bf16)


def _copy_rate(device: torch.device, size: int) -> float:
    source = torch.ones(size // 8, dtype=torch.int64, device=device)
    return 2 * size / _least_seconds(partial(torch.empty_like(source).copy_, source), device)


def _matmul_rate(device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> float:
    """Zeros are the fastest operands, and leave the random generators alone."""
    best = 0.0
    for n in widths:
        a, b, out = torch.zeros(3, n, n, dtype=dtype, device=device)
        seconds = _least_seconds(partial(torch.mm, a, b.T, out=out), device)
        best = max(best, 2 * n**3 / seconds)
        if seconds > _LONG_PRODUCT_SECONDS:
            break
    return best


def _least_seconds(operation: Callable[[], object], device: torch.device) -> float:
    operation()
    once = min(_seconds_each(operation, 1, device) for _ in range(2))
    repeats = max(1, int(_TRIAL_SECONDS / once))
    trials = _TRIALS if once < 10 * _TRIAL_SECONDS else 1
    return min(_seconds_each(operation, repeats, device) for _ in range(trials))


def _seconds_each(operation: Callable[[], object], repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            operation()
        return (time.perf_counter() - began) / repeats
    # Unlike the host's clock, events leave out the wait for a turn on a shared GPU.
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    operation()  # keeps the GPU busy while the first timed launch is on its way
    start.record(stream)
    for _ in range(repeats):
        operation()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


# The rates are a library's, not the hardware's limits, and a good kernel can pass them by a little.
_SUSPECT_ABOVE = 2
_PRODUCTS_FOR_FP32 = 3  # of 16-bit halves: high·high, high·low and low·high


def least_ms(work: Work, case: Case, rates: Rates) -> dict[str, float]:
    """By phase, at the fastest unit that can serve the case's precision."""
    # fp16 has as many significant bits as tf32.
    products = 1 if case.tf32 or case.dtype.itemsize <= 2 else _PRODUCTS_FOR_FP32
    matmul = max(rates.matmul_fp32, rates.matmul_16_bit / products)

    def least(operations: int, elements: int) -> float:
        size = elements * case.dtype.itemsize
        # Even from a cold start, what a kernel writes may stay in the cache until the clock has stopped.
        cached = min(size, rates.cache_size)
        return 1e3 * max(operations / matmul, cached / rates.cache_copy + (size - cached) / rates.memory_copy)

    forward = least(work.operations, work.forward_elements)
    backward = least(2 * work.operations, work.backward_elements)
    return {"forward": forward, "inference": forward, "backward": backward, "train": forward + backward}


def beats_roofline(least: float, measured: float) -> bool:
    return least > _SUSPECT_ABOVE * measured


def record_work(comparison: Comparison, outcomes: Iterable[Outcome]) -> None:
    """Gives the timed outcomes their tokens and least times, so that making their rows takes no GPU."""
    timed = [outcome for outcome in outcomes if outcome.samples]
    if comparison.family.work is None or not timed:
        return
    case = comparison.case
    work = comparison.family.work(case)
    least: dict[str, float] = {}
    # With no memory left, or a GPU that a runner broke, the times already taken are still good.
    with contextlib.suppress(RuntimeError):
        least = least_ms(work, case, machine_rates(case.device))
        if any(_is_suspect(outcome, least) for outcome in timed):
            # The machine may have been busier when its rates were measured than it is now.
            least = least_ms(work, case, machine_rates(case.device, again=True))
    for outcome in timed:
        outcome.tokens, outcome.least_ms = work.tokens, least


def _is_suspect(outcome: Outcome, least: dict[str, float]) -> bool:
    return any(
        beats_roofline(least[phase], statistics.median(times))
        for by_phase in outcome.samples.values()
        for phase, times in by_phase.items()
    )
