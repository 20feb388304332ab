import sys

from ...helpers import load_script


def test_it_prints_a_row_and_fails_on_a_missed_goal(measured, monkeypatch, capsys):
    script = load_script("measure_sweep", monkeypatch)
    script.SWEEPS, script.GOAL_SECONDS = script.SWEEPS[:1], 0
    monkeypatch.setattr(sys, "argv", ["measure_sweep", "--device", "cpu", "--cases", "3"])
    assert (script.main(), len(measured)) == (1, 3)
    _, _, row = capsys.readouterr().out.splitlines()
    _, sweep, _, median, slowest, _ = row.split("|")
    assert (sweep, 0 < float(median) <= float(slowest)) == (" `--rnns relshift --no-verify` ", True)
