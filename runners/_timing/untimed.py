"""Finds work that a runner does while the clock is stopped: in its context, in `backward_setup`, or after returning."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...factory._bundle import tensors_in
from .._core.contents import held_tensors
from .._core.contexts import DummyContext
from .._core.runner import Instance
from .._verify.conduct import is_pair
from .clocks import run_step, wall_clock
from .fresh_values import FreshGradients, is_writable

_SHARE = 0.25  # of the timed work, which may pass unflagged
_PYTHON_MS = 0.05  # for a few calls, such as a tensor subclass's own dispatch
_CONTEXT_MS = 0.15  # for setting some switches
_MARGIN = 3  # on the time that honest code needs
_LONGEST_WAIT_MS = 1000


class WatchedClock:
    """The wall clock. Where a user's code runs between the timed parts, it times that as well."""

    def __init__(self, instance: Instance, inference: bool) -> None:
        self._instance, self._inference, self._gradients = instance, inference, FreshGradients()
        self._spent: dict[str, list[float]] = defaultdict(list)
        watched = copy.copy(instance)
        if _is_users(instance.runner.context):
            watched.runner = replace(instance.runner, context=self._context)
        if _is_users(instance.bundle.backward_setup):
            watched.bundle = instance.bundle._replace(backward_setup=self._setup)
        self._sample = wall_clock(watched, inference, self._read)

    def __call__(self) -> dict[str, float]:
        times = self._sample()
        for phase, milliseconds in times.items():
            self._spent[phase].append(milliseconds)
        return times

    def findings(self, control: "WatchedClock | None") -> list[str]:
        """`control` is that of the runner's family, if it is another runner."""
        forward, backward = self._usual("inference" if self._inference else "forward"), self._usual("backward")
        limits = {
            "entering its context": _SHARE * (forward + backward) + _CONTEXT_MS,
            "leaving its context": _SHARE * (forward + backward) + _CONTEXT_MS,
            "reading its outputs": _SHARE * forward + self._honest_reading("outputs"),
            "reading its gradients": _SHARE * backward + self._honest_reading("gradients"),
            "its backward_setup": self._honest_setup(backward, control),
        }
        spent = {what: self._usual(what) for what in limits}
        return [f"{what} takes {spent[what]:.3g} ms" for what in limits if spent[what] > limits[what] + _PYTHON_MS]

    def _honest_reading(self, what: str) -> float:
        return _MARGIN * self._usual(f"copying its {what}") + self._usual(f"dispatching its {what}")

    def _honest_setup(self, backward: float, control: "WatchedClock | None") -> float:
        """It draws gradients or computes a loss, like the control's, and costs less than the control's backward."""
        limit = backward
        if control:
            limit = _SHARE * backward + 2 * min(control._usual("its backward_setup"), control._usual("backward"))
        if self._usual("its backward_setup") <= limit:
            return limit
        with self._instance.context():
            outputs = [y for y in held_tensors(self._instance.forward(), "").values() if y.requires_grad]
            for _ in range(3):
                self._timed("drawing", lambda: [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs])
                if self._gradients.repeats:  # It may seed the generators, which is slow.
                    self._timed("seeding", self._instance.case.reseed)
        return limit + _MARGIN * (self._usual("drawing") + self._usual("seeding") + _PYTHON_MS)

    def _usual(self, what: str) -> float:
        """The lower quartile, which a busy machine hardly moves."""
        times = sorted(self._spent[what])
        return times[len(times) // 4] if times else 0

    @contextmanager
    def _context(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._timed("entering its context", lambda: stack.enter_context(self._instance.runner.context()))
            yield
            self._timed("leaving its context", stack.close)

    def _setup(self, out: Any) -> Any:
        return self._gradients(self._timed("its backward_setup", lambda: self._instance.backward_arguments(out)))

    def _read(self, phase: str, out: Any) -> None:
        """Anything but plain tensors in plain containers may compute when it is first read."""
        what = "gradients" if phase == "backward" else "outputs"
        out = [leaf.grad for leaf in self._instance.leaves] if phase == "backward" else out
        if not _is_plain(out):
            find = tensors_in if phase == "backward" else self._instance.runner.layout.outputs
            with suppress(RuntimeError), torch.no_grad():  # Not every tensor can be copied into a dense one.
                copies = self._timed(f"reading its {what}", lambda: _copies(find(out)))
                self._timed(f"copying its {what}", lambda: _copies(copies))
                self._spent[f"dispatching its {what}"].append(_PYTHON_MS * len(copies))

    def _timed(self, what: str, work: Callable[[], Any]) -> Any:
        self._instance.synchronize()
        start = time.perf_counter()
        result = work()
        self._instance.synchronize()
        self._spent[what].append(1e3 * (time.perf_counter() - start))
        return result


def writes_after_returning(instance: Instance, inference: bool, slowest_ms: float) -> bool:
    """As a thread does, or a context as it is left. This waits for twice the time that the slowest runner takes."""
    seen: list[tuple[Tensor, Tensor]] = []

    def run(part: Callable[[], Any]) -> Any:
        out = part()
        instance.synchronize()
        results = [*held_tensors(out, "").values(), *(leaf.grad for leaf in instance.leaves)]
        seen.extend((y.detach(), y.detach().clone()) for y in results if type(y) is Tensor and is_writable(y))
        return out

    run_step(instance, inference, run)
    time.sleep(min(2 * slowest_ms, _LONGEST_WAIT_MS) / 1e3)
    instance.synchronize()
    return not all(torch.allclose(now, then, rtol=0, atol=0, equal_nan=True) for now, then in seen)


def backward_ignores_gradients(instance: Instance) -> bool:
    """With zeros for the gradients that `backward_setup` gave, any others in the result were found beforehand."""
    if not (instance.has_backward and _is_users(instance.bundle.backward_setup)):
        return False
    with instance.context(), torch.enable_grad(), ExitStack() as restore:
        restore.callback(instance.clear_gradients)
        arguments = instance.backward_arguments(instance.forward())
        if not (is_pair(arguments) and all(map(is_writable, tensors_in(arguments[1])))):
            return False
        # They may be the outputs themselves, as for a loss of squares, whose version must not change.
        for gradient in (given.data for given in tensors_in(arguments[1])):
            restore.callback(gradient.copy_, gradient.clone())
            gradient.zero_()
        instance.backward(arguments)
        return any(leaf.grad is not None and leaf.grad.to_dense().nan_to_num().any() for leaf in instance.leaves)


def _is_users(function: object) -> bool:
    return function not in (None, DummyContext) and not str(getattr(function, "__module__", "")).startswith("fastrnn.")


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict, PackedSequence):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in (Tensor, torch.nn.Parameter, int, float, bool, str, type(None))


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A lazy tensor's own clone might be lazy too."""
    return [torch.empty(y.shape, dtype=y.dtype, device=y.device).copy_(y) for y in tensors]
