"""Runners whose every step a test can hook, and one way to time them."""

from dataclasses import replace

import torch

from fastrnn.factory import ModelDef, simple_backward_setup
from fastrnn.factory._case import Case
from fastrnn.runners import DummyContext, RNNRunner, nn_runners
from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._data.frames import result_frame
from fastrnn.runners._timing.benchmark import benchmark_together
from fastrnn.runners._timing.rounds import Sampling

NO_WORK = replace(nn_runners["relshift"].family, work=None)


def small_case(device="cpu", **changes):
    return replace(Case(5, 2, 6, 8, 3, 2, torch.device(device), seed=17), **changes)


def hooked(name, hook, context=DummyContext, family=NO_WORK):
    """Calls `hook(part, x)` as each part runs. Its input x asks for no gradient."""

    def creator(device, **_):
        x = torch.randn(4, device=device)
        hook("create", x)

        def part(name, function):
            def announced(*arguments):
                hook(name, x)
                return function(*arguments)

            return announced

        setup, backward = part("setup", simple_backward_setup), part("backward", torch.Tensor.backward)
        return ModelDef([x], [], part("forward", torch.sin), setup, backward)

    return RNNRunner(name, creator, context, family=family)


def outcomes_of(comparison, nloops=6, warmup=1, inference=False):
    return benchmark_together([comparison], Sampling(warmup, nloops), inference, verified=False)[0][1]


def timed(runners, case=None, nloops=6, warmup=1, inference=False):
    """The rows, unverified, by name, clock and phase."""
    comparison = Comparison(runners, case or small_case())
    frame = result_frame([(comparison, outcomes_of(comparison, nloops, warmup, inference))], inference)
    return frame.set_index(["name", "clock", "phase"]).sort_index()
