import itertools
import pickle
import time
from dataclasses import replace

import pytest
import torch

from fastrnn.factory._family import Work
from fastrnn.runners import nn_runners
from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._core.outcome import Outcome
from fastrnn.runners._data.frames import result_frame
from fastrnn.runners._timing import roofline
from fastrnn.runners._timing.roofline import Rates, least_ms, machine_rates, record_work

from .timing_helpers import NO_WORK, hooked, small_case, timed

RATES = Rates(cache_size=1000, cache_copy=1e6, memory_copy=1e5, matmul_fp32=1e6, matmul_16_bit=12e6)
FLAG = "beats the roofline, so it may be skipping work"
CPU = torch.device("cpu")


@pytest.fixture
def measurements(monkeypatch):
    """The rates that the next measurements find, or the errors that they raise."""
    pending = []

    def measure(device):
        if isinstance(found := pending.pop(0), Exception):
            raise found
        return found

    monkeypatch.setattr(roofline, "_known", {})
    monkeypatch.setattr(roofline, "_measure_cpu", measure)
    return pending


def rows(forward_ms):
    """For work whose forward takes at least 10 ms at RATES. The frame is made from a copy, as in another process."""
    family = replace(NO_WORK, work=lambda case: Work(50, 40_000, 0, 0))
    comparison = Comparison([hooked("a", None, family=family)], small_case())
    outcome = Outcome(comparison.control, samples={"wall": {"forward": [forward_ms], "backward": [40]}})
    record_work(comparison, [outcome])
    copy = pickle.loads(pickle.dumps(replace(outcome, runner=None)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roofline, "_known", None)
        return result_frame([(comparison, [replace(copy, runner=comparison.control)])], False).set_index("phase")


@pytest.mark.parametrize(
    ("dtype", "tf32", "forward"),
    [(torch.float32, False, 3), (torch.float32, True, 1), (torch.float16, False, 1), (torch.bfloat16, False, 1)],
)
def test_products_are_priced_at_the_fastest_unit_that_can_serve_them(dtype, tf32, forward):
    work, case = Work(1, 12_000, 1, 1), small_case(dtype=dtype, tf32=tf32)
    expected = {"forward": forward, "inference": forward, "backward": 2 * forward, "train": 3 * forward}
    assert least_ms(work, case, RATES) == pytest.approx(expected)
    assert least_ms(work, case, replace(RATES, matmul_16_bit=1))["forward"] == pytest.approx(12)


def test_bytes_that_fit_in_the_cache_move_at_its_rate():
    least = least_ms(Work(1, 1, 250, 1000), small_case(dtype=torch.float16), RATES)
    assert (least["forward"], least["backward"]) == pytest.approx((0.5, 1 + 10))


def test_columns(measurements):
    measurements.append(RATES)
    for forward_ms in 25, 6:  # A little over the roofline is no reason to flag, nor to measure again.
        frame = rows(forward_ms)
        assert list(frame["roofline"][:2]) == pytest.approx([10 / forward_ms, 0.5])
        assert list(frame["tokens_per_s"][:2]) == pytest.approx([50_000 / forward_ms, 1250])
        assert frame.loc["train", ["roofline", "tokens_per_s"]].isna().all()
        assert set(frame["note"]) == {""}


def test_a_time_that_beats_the_roofline_is_flagged(measurements):
    measurements.extend([RATES, RATES])
    assert list(rows(forward_ms=4)["note"]) == [FLAG, "", ""]


def test_rates_from_a_busy_moment_raise_no_alarm(measurements):
    measurements.extend([replace(RATES, matmul_fp32=1e4, matmul_16_bit=1e4), replace(RATES, cache_copy=1)])
    assert set(rows(forward_ms=25)["note"]) == {""}
    assert machine_rates(CPU) == RATES


def test_times_survive_a_failure_to_measure_the_rates(measurements):
    measurements.extend([torch.OutOfMemoryError(), RATES])
    row = rows(forward_ms=25).loc["forward"]
    assert (row["median_ms"], row["tokens_per_s"], row.isna()["roofline"]) == (25, 2000, True)
    assert rows(forward_ms=25).loc["forward", "roofline"] == pytest.approx(0.4)


def test_a_family_that_does_not_count_its_work_has_empty_cells():
    frame = timed([hooked("a", lambda part, x: None)], nloops=1)
    assert frame["median_ms"].notna().all()
    assert frame[["tokens_per_s", "roofline"]].isna().all(axis=None)


def test_measuring_leaves_no_trace():
    def state():
        return torch.get_rng_state().tolist(), torch.backends.cudnn.allow_tf32, torch.get_num_threads()

    before = state()
    machine_rates(CPU, again=True)
    assert state() == before


def test_a_rate_is_that_of_the_least_disturbed_trial(monkeypatch):
    calls, now = itertools.count(), [0.0]

    def operation():
        now[0] += 2e-4 if next(calls) == 7 else 1e-3

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert roofline._least_seconds(operation, CPU) == pytest.approx(2e-4)


def test_a_cpus_rate_survives_threads_that_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(roofline, "_matmul_rate", lambda *_: 1.0)
    monkeypatch.setattr(roofline, "_least_seconds", lambda *_: 1.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert roofline._measure_cpu(CPU).matmul_fp32 == 3 * 8 * 2 * 64**3


def test_honest_runners_are_not_flagged_and_an_idle_one_is(hardware):
    case = small_case(hardware, seqLength=16, miniBatch=16, inputSize=64, hiddenSize=64)
    for name in "cudnn", "relshift_torch":
        frame = timed([nn_runners[name]], case)
        assert (frame["roofline"] > 0).all(), set(frame["note"])
        assert not frame["note"].str.contains("roofline").any()

    family = replace(NO_WORK, work=lambda case: Work(1, 10**16, 1, 1))
    assert timed([hooked("idle", lambda part, x: None, family=family)], case, 1)["note"].str.contains(FLAG).all()
