import contextlib
import math
import signal

import pytest

from fastrnn.runners._data.saved import read_records

from ..helpers import load_script


@pytest.fixture
def script(monkeypatch):
    return load_script("find_cliffs", monkeypatch)


@pytest.mark.parametrize(
    ("usual", "ratio", "is_cliff"), [(4, 1.9, True), (4, 2, False), (4, 40, False), (1, 0.94, True), (1, 0.95, False)]
)
def test_a_cliff_loses_or_is_under_half_of_its_neighbours(script, usual, ratio, is_cliff):
    ratios = {(2**n, 8, 64): usual for n in range(10)} | {(33, 8, 64): ratio}
    assert list(script.cliffs(ratios)) == [(33, 8, 64)] * is_cliff


def test_neighbours_are_the_nearest_by_factors(script):
    ratios = {(T, 1, 1): 1 for T in range(1, 20)} | {(T, 1, 1): 5 for T in range(1000, 7000, 1000)}
    assert list(script.cliffs(ratios | {(400, 1, 1): 1})) == [(400, 1, 1)]


def test_a_size_without_neighbours_can_only_lose(script):
    assert [len(script.cliffs(ratios)) for ratios in ({}, {(1, 1, 1): 1}, {(1, 1, 1): 0.9})] == [0, 0, 1]


def test_sizes_are_seeded_bounded_and_odd_too(script):
    for op in script.OPS.values():
        sizes = script.draw_sizes(op, 50, seed=0)
        assert len(set(sizes)) == 50
        assert sizes == script.draw_sizes(op, 60, seed=0)[:50] != script.draw_sizes(op, 50, seed=1)
        assert max(map(math.prod, sizes)) * op.heads <= script.MOST_ELEMENTS
        for drawn, (low, high) in zip(zip(*sizes, strict=True), op.ranges, strict=True):
            assert low <= min(drawn) <= max(drawn) <= high
            assert low == high or {n % 2 for n in drawn} == {0, 1}


def test_the_time_limit_passes_through_code_that_catches_errors(script):
    went_on = []

    def work():
        with contextlib.suppress(Exception):
            signal.raise_signal(signal.SIGALRM)
        went_on.append(True)

    script.at_most(60, work)
    assert not went_on and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_run_lists_every_size_and_resumes(script, tmp_path, capsys):
    saved = tmp_path / "cliffs.jsonl"
    flags = ["--device", "cpu", "--largest", "9", "--ops", "relshift", "real_scan", "--save", str(saved)]
    assert script.main([*flags, "--count", "1", "--processes", "1"]) == 1
    out = capsys.readouterr().out
    *_, peer, backend, device, ratio = out.splitlines()[1].split()
    assert (peer, backend, device) == ("relshift_torch", "pytorch", "(cpu)") and math.isfinite(float(ratio))
    assert "No ratio for real_scan, real_accelerated skipped: accelerated-scan needs a CUDA device" in out

    assert script.main([*flags, "--count", "2", "--processes", "0", "--seconds", "1e-9"]) == 1
    again = capsys.readouterr().out
    assert again.splitlines()[1].split() == out.splitlines()[1].split()
    assert again.count("not reached") == len(read_records(saved)) == 2
