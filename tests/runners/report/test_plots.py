from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from fastrnn.runners._report import plots

from .made_up import MIXED, cells_and_cudnn, record, save, versus


@pytest.fixture
def draw(report, monkeypatch):
    """The panels that the command would save."""

    def draw(records, *flags):
        made = []
        monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: made.append(figure))
        assert report(save(Path("run.jsonl"), *records), "--plot", "plot.png", *flags).status == 0
        return made[0].axes

    return draw


def series(axes):
    lines = [line for line in axes.lines if line.get_zorder() == 3]
    return dict(zip((text.get_text() for text in axes.get_legend().get_texts()), lines, strict=True))


def test_only_sound_bars_are_filled(draw):
    (axes,) = draw([record(MIXED, noise=0)])
    bars = [(bar.get_width(), bool(bar.get_hatch())) for bar in axes.patches]
    assert bars == [(8, False), (4, False), (1, True), (1.5, True), (2, True), (2.5, True), (0.5, True)]
    labels = [text.get_text() for text in axes.texts]
    assert labels[2:4] + labels[-2:] == ["(1.000) wrong", "(1.500) unverified", "skipped", "oom"]
    assert [text.get_text() for text in axes.texts if text.get_weight() == "bold"] == ["4.000"]


def test_a_line_breaks_at_every_point_in_doubt(draw):
    ours = {8: {"ms": 1}, 16: {"ms": 2, "status": "wrong"}, 32: {"ms": 3}, 64: {"ms": 4, "backend": "pytorch (x)"}}
    ours[128] = {"status": "oom"}
    records = [record({"cudnn": 12, "_ours": own}, noise=0, seqLength=length) for length, own in ours.items()]
    (axes,) = draw(records[::-1])
    lines = series(axes)
    assert list(lines) == ["cudnn", "_ours", "_ours: wrong", "_ours: fell back"]
    np.testing.assert_array_equal(lines["_ours"].get_xydata().T, [list(ours), [1, np.nan, 3, np.nan, np.nan]])
    assert (lines["_ours: wrong"].get_marker(), lines["_ours: fell back"].get_markerfacecolor()) == ("x", "none")
    assert "_ours (oom) at seqLength 128" in axes.figure.texts[0].get_text()

    (axes,) = draw(records, "--y", "speedup")
    np.testing.assert_array_equal(series(axes)["_ours"].get_ydata(), [12, np.nan, 4, np.nan, np.nan])


def test_bands_are_the_intervals(draw):
    records = [record({"cudnn": length}, noise=0.1, seqLength=length) for length in (1, 2)]
    (axes,) = draw(records)
    ends = {row[end] for saved in records for row in saved["rows"][4:5] for end in ("low_ms", "high_ms")}
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == ends


def test_lines_differ_without_their_colours(draw):
    (axes,) = draw([record({f"r{n}": n + 1 for n in range(12)}, seqLength=length) for length in (1, 2)])
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in series(axes).values()}) == 12


def test_panels_part_what_must_not_share_a_line(draw):
    records = [
        record({"cudnn": width}, inputSize=width, hiddenSize=width, hardware=hardware)
        for hardware, widths in {"A": [8, 16], "B": [32, 64]}.items()
        for width in widths
    ]
    panels = draw([*records, record({"gla": 1}, family="gla", inputSize=None, hardware="A")])
    assert [axes.get_title("left") for axes in panels] == ["lstm, A", "lstm, B", "gla, A, hiddenSize=512"]
    assert [axes.get_xlabel() for axes in panels] == ["hiddenSize = inputSize"] * 2 + ["time (ms)"]
    assert panels[0].get_ylim() == panels[1].get_ylim()


def test_text_goes_across_as_separate_points(draw):
    (axes,) = draw([record({"cudnn": 1}, dtype=dtype) for dtype in ("tf32", "bf16")], "--x", "dtype")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["tf32", "bf16"]
    assert series(axes)["cudnn"].get_linestyle() == "None"


def test_files_are_repeatable_and_names_stay_text(report):
    names = ["=1+1", "a_b&c%", "x|y", "$x", r"$\oops{$"]
    path = save(Path("run.csv"), *(record(dict.fromkeys(names, 1), seqLength=length) for length in (1, 2)))
    for name, opening in ("a.svg", b"<?xml"), ("b.PNG", b"\x89PNG"), ("c.pdf", b"%PDF"), ("d.pdf", b"%PDF"):
        assert report(path, "--plot", name).status == 0
        assert Path(name).read_bytes().startswith(opening)
    assert Path("c.pdf").read_bytes() == Path("d.pdf").read_bytes()
    assert set(names) <= {element.text for element in ElementTree.parse("a.svg").iter()}


@pytest.mark.parametrize("lengths", [[1], [1, 2]])
def test_a_run_without_any_time_is_still_drawn(report, lengths):
    path = save(Path("run.csv"), *(record({"a": {"status": "error"}}, seqLength=length) for length in lengths))
    assert report(path, "--plot", "a.svg").status == 0
    assert "error" in Path("a.svg").read_text(encoding="utf-8")


def test_unrelated_cases_get_labels_that_fit_and_are_true(draw):
    cases = [(1, 1024, 128, 1), (16, 512, 256, 1), (20, 35, 650, 2), (64, 100, 512, 1)]
    records = [
        record({"cudnn": 8}, dtype=dtype, miniBatch=B, seqLength=T, inputSize=H // 2, hiddenSize=H, numLayers=L)
        for dtype, chosen in (("tf32", cases), ("fp16", cases[:2]))
        for B, T, H, L in chosen
    ]
    first, second = draw(records)
    assert [label.get_text() for label in first.get_xticklabels()] == ["1", "16", "64"]
    assert "numLayers" not in second.get_xlabel() and "numLayers=1" in second.get_title("left")
    first.figure.draw_without_rendering()
    left, right = (axes.xaxis.label.get_window_extent() for axes in (first, second))
    assert 0 <= left.x0 < left.x1 < right.x0 < right.x1 <= first.figure.bbox.x1


@pytest.mark.parametrize("flags", [[], ["--one-panel"]])
def test_runners_with_one_versus_share_a_panel(draw, flags):
    (axes,) = draw([cells_and_cudnn(seqLength=length) for length in (10, 20)], "--y", "speedup", *flags)
    lines = {name: line.get_ydata().tolist() for name, line in series(axes).items()}
    assert lines == {"cudnn": [1, 1], "a_py": [0.25, 0.25], "a": [2, 2], "b_py": [0.5, 0.5], "b": [4, 4]}
    assert (axes.get_ylabel(), axes.get_title("left")) == ("speedup over cudnn", "")


def test_one_panel_gives_each_family_and_setting_its_own_line(draw):
    sweep = [(dtype, width) for dtype in ("tf32", "bf16") for width in (8, 16)]
    records = [
        record({"cudnn": {"ms": 1, "peak_mib": H}}, dtype=dtype, hiddenSize=H, inputSize=H) for dtype, H in sweep
    ]
    records += [record({"gla": 1}, family="gla", hiddenSize=H, inputSize=None) for H in (8, 16)]
    records.append(record({"shift": 1}, family="relshift", hiddenSize=None, inputSize=None))
    (axes,) = draw(records, "--one-panel", "--y", "memory")
    lines = series(axes)
    assert {name: line.get_ydata().tolist() for name, line in lines.items()} == {
        "cudnn, tf32": [8, 16],
        "cudnn, bf16": [8, 16],
        "gla, tf32": [200, 200],
    }
    assert len({line.get_marker() for line in lines.values()}) == 3
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("hiddenSize = inputSize", "peak MiB")
    assert "shift, tf32, which has no hiddenSize" in " ".join(axes.figure.texts[0].get_text().split())


def test_one_panel_of_bars_names_each_case(draw):
    (axes,) = draw([record({"a\r=1": 2}, dtype=dtype) for dtype in ("tf32", "bf16")], "--one-panel")
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a =1, tf32", "a =1, bf16"]


def test_only_a_runner_that_ran_twice_is_labelled_with_its_repeat(draw):
    runs = [{"cudnn": {"ms": 8}, name: {"ms": 4, "family": "custom"}} for name in "IQ"]
    records = [versus("cudnn", runners, seqLength=1) for runners in runs]
    records += [versus("cudnn", runners, seqLength=2) for runners in runs[::-1]]
    (axes,) = draw(records, "--x", "seqLength", "--one-panel")
    assert set(series(axes)) == {"cudnn, repeat=1", "cudnn, repeat=2", "I", "Q"}
    assert np.isfinite(series(axes)["Q"].get_ydata()).all()


def test_speedups_have_a_line_at_1_without_the_runner_that_they_are_over(draw):
    records = [cells_and_cudnn(seqLength=length) for length in (10, 20)]
    (axes,) = draw(records, "--y", "speedup", "--one-panel", "--where", "name=a_py,b_py")
    assert [1, 1] in [list(line.get_ydata()) for line in axes.lines] and axes.get_ylim()[1] > 1
