import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn import bench
from fastrnn.runners._data.saved import encode, read_records
from fastrnn.runners._sweep import resume
from fastrnn.runners._sweep.measure import frame_of
from fastrnn.runners._sweep.save_file import SaveFile
from fastrnn.runners._sweep.supervisor import Supervisor

from ...helpers import ROOT
from .support import CREATORS, QUICK, is_running, saved_lengths, statuses, wait_until


def record(number):
    return {"version": 1, "rows": [{"name": f"λ\n{number}"}], "samples": {}, "environment": {}}


def finished(number):
    return record(number) | {"case": str(number), "finished": "today", "tokens": [True, False, None, -1.5e-7, "\\"]}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker with its parent")
def test_after_a_kill_and_a_ctrl_c_nothing_is_lost_or_repeated(start, run, gate, measured, tmp_path):
    saved, csv = tmp_path / "saved.jsonl", tmp_path / "earlier.csv"
    flags = ["--rnns", f"{CREATORS}:gated", "--device", "cpu", "--seqLength", "2", "3", "4", "--save", str(saved)]
    gate.close(3)
    gate.close(4)
    first = start(*flags, *QUICK)
    _, worker, _, _ = gate.next_visit(3)
    rival = run(bench, *flags, *QUICK)
    assert (rival.status, rival.err) == (2, f"fastrnn.bench: cannot save to {saved}: another run is saving to it\n")
    first.kill()
    first.wait()
    wait_until(lambda: not is_running(worker))
    assert saved_lengths(saved) == [2]

    gate.open(3)
    csv.write_text("a whole earlier sweep")
    with saved.open("ab") as file:
        file.write(b'{"version": 1, "case": "lst')
    second = start(*flags, *QUICK, "--csv", str(csv))
    _, worker, _, _ = gate.next_visit(4)
    os.killpg(second.pid, signal.SIGINT)
    out, _ = second.communicate(timeout=300)
    assert (second.returncode, out.count("\ngated "), csv.read_text()) == (130, 2, "a whole earlier sweep")
    assert (saved_lengths(saved), is_running(worker)) == ([2, 3], False)

    gate.open(4)
    before = saved.read_bytes()
    third = run(bench, *flags, *QUICK)
    assert (third.status, statuses(third.frame)["gated"]) == (0, ["unverified"] * 3)
    assert (saved_lengths(saved), saved.read_bytes().startswith(before), len(measured)) == ([2, 3, 4], True, 1)
    assert [length for length, *_ in gate.visits()].count(2) == 1


def test_what_is_saved(run, measured, tmp_path):
    saved = tmp_path / "a b.jsonl"
    flags = ["--rnns", "py", "--seed", str(2**63 - 1), "--fuser", "none", "--save", str(saved), *QUICK]
    result = run(bench, *flags)
    (line,) = read_records(saved)
    environment, samples = line["environment"], line["samples"]["py"]["wall"]
    assert frame_of([line]).to_csv(index=False) == result.path.read_text()
    assert (line["rows"][0]["seed"], line["rows"][0]["numHeads"], line["rows"][0]["low_ms"]) == (2**63 - 1, None, None)
    assert line["rows"][-1]["mean_ms"] == pytest.approx(sum(samples["train"]) / 2)
    assert (environment["torch"], environment["fuser"], environment["tf32"]) == (torch.__version__, "none", False)
    assert f"--save '{saved}'" in environment["command"]
    assert {"hardware", "driver", "commit", "fla-core"} <= environment.keys()

    again, as_json = run(bench, *flags), run(bench, *flags, "--print-json")
    assert (again.out, len(measured)) == (result.out, 1)
    assert json.loads(as_json.out)["lstm"]["py"] == pytest.approx(sum(samples["forward"]) / 2)


def test_what_is_measured_again(run, measured, tmp_path, monkeypatch):
    saved, file = tmp_path / "saved.jsonl", shutil.copy(CREATORS, tmp_path / "mine.py")

    def changes(*flags, creator="hangs"):
        measured.clear()
        result = run(bench, "--rnns", f"mine={file}:{creator}", "relshift", "--save", str(saved), *QUICK, *flags)
        assert result.status == 0
        said = [line.rpartition("changed: ")[2] for line in result.err.splitlines() if "measured again" in line]
        return [label.split()[0] for label in measured], *said

    both = ["lstm", "relshift"]
    assert changes() == (both,)
    first = saved.read_bytes()

    def against_first(*flags, **keywords):
        saved.write_bytes(first)
        answer = changes(*flags, **keywords)
        assert saved.read_bytes().startswith(first)
        return answer

    assert against_first("--timeout", "600", "--budget", "9", "--numHeads", "2", "--verbose") == ([],)
    assert against_first("--inputSize", "4") == (["lstm"],)
    assert against_first("--seed", "1") == (both,)
    assert against_first("--nloops", "3") == (both, "nloops")
    assert changes() == ([],)  # The first results are still there.
    assert against_first("--inference", "--fuser", "none") == (both, "fuser, inference")
    assert against_first("--rnns", "py") == (["lstm"], "runners")
    assert against_first(creator="crashes") == (["lstm"], "creators")
    with monkeypatch.context() as patch:
        here, software = resume.environment(torch.device("cpu")), resume.software()
        patch.setattr(resume, "environment", lambda device: here | {"hardware": "another"})
        patch.setattr(resume, "software", lambda: software | {"torch": "3.0"})
        assert against_first() == (both, "hardware, torch")
    file.write_text(file.read_text() + "\n# edited\n")
    assert against_first() == (["lstm"], "files")


WRAPPER = """
def creator(**keywords):
    import my_kernel
    return my_kernel.create(script=False, **keywords)
"""


def test_an_edit_to_a_file_that_the_creator_imports(run, measured, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    kernel = tmp_path / "my_kernel.py"
    kernel.write_text("from fastrnn.factory import lstm_creator as create\n")
    (tmp_path / "wrapper.py").write_text(WRAPPER)
    in_this_process = Supervisor._attempt

    def in_a_new_worker(self, task):
        record = in_this_process(self, task)
        sys.modules.pop("my_kernel", None)
        if task.families == ("lstm",) and len(measured) == 1:
            kernel.write_text(kernel.read_text() + "# edited\n")
        return record

    monkeypatch.setattr(Supervisor, "_attempt", in_a_new_worker)
    flags = ["--rnns", "wrapper.py:creator", "relshift", "--seqLength", "2", "3", "--save", "saved.jsonl", *QUICK]
    first, second = run(bench, *flags), run(bench, *flags)
    assert "my_kernel.py was edited during the sweep" in first.err
    assert "1 of the saved cases will be measured again, as these have changed: my_kernel.py\n" in second.err
    assert measured[4:] == measured[:1]
    old, *_, new = (record["environment"]["user_code"] for record in read_records(tmp_path / "saved.jsonl"))
    assert old != new


def test_a_case_that_timed_out_runs_again_only_with_another_timeout(run, measured, tmp_path):
    flags = ["--rnns", "relshift", "--save", str(tmp_path / "saved.jsonl"), *QUICK, "--timeout"]
    first = run(bench, *flags, "1e-9")
    measured.clear()
    assert (first.status, set(first.frame["status"])) == (1, {"timeout"})
    assert (run(bench, *flags, "1e-9").status, measured) == (1, [])
    assert (run(bench, *flags, "600").status, len(measured)) == (0, 1)


def test_a_full_disk_costs_no_result(run, measured, tmp_path, monkeypatch):
    def full(self, line):
        if line:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SaveFile, "_write", full)
    result = run(bench, "--rnns", "py", "--seqLength", "2", "3", "--save", str(tmp_path / "saved.jsonl"), *QUICK)
    assert (result.status, result.out.count("\npy "), len(result.frame)) == (1, 2, 12)
    assert result.err.count("No space left on device") == 1
    assert "2 of the finished cases could not be saved" in result.err


def test_a_write_that_stops_half_way_is_taken_back_and_tried_again(tmp_path):
    path, limits = tmp_path / "saved.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.closing(SaveFile(path, lambda notice: None)) as saving:
        saving.append(record(0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
        try:
            saving.append(record(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (path.read_bytes(), saving.unsaved) == (encode(record(0)), [record(1)])
        saving.append(record(2))
    assert (read_records(path), saving.unsaved) == ([record(0), record(1), record(2)], [])


LINE = len(encode(record(0)))


@given(cut=st.integers(0, 3 * LINE) | st.sampled_from([LINE - 1, LINE, LINE + 1]))
def test_a_file_cut_anywhere_keeps_its_whole_records(tmp_path, cut):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(b"".join(encode(record(number)) for number in range(3))[:cut])
    whole = [record(number) for number in range((cut + 1) // LINE)]
    assert read_records(path) == whole
    with contextlib.closing(SaveFile(path, lambda notice: None)) as saving:
        saving.append(record(9))
    assert read_records(path) == [*whole, record(9)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"notes without a line end", "line 1: not the JSON that --save writes"),
        (b"name,family\ncudnn,lstm\n", "line 1: not the JSON"),
        (encode(record(0)) + b'\n{"version": 1, "ro\n' + encode(record(1)), "line 3: not the JSON"),
        (encode(record(0)).replace(b"[", b"[[oops").rstrip(), "line 1: not the JSON"),
        (b"\xff\xfe\xfd\n", "line 1: not the JSON"),
        (b'{"loss": 0.3}', "line 1: not a result that --save wrote"),
        (b'{"version": 2}\n', "line 1: format version 2 is newer"),
        (b'{"version": 1, "rows": []}\n', "line 1: 'samples' is missing"),
    ],
)
def test_any_other_file_is_refused_and_left_as_it_is(run, tmp_path, content, message):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(content)
    result = run(bench, "--rnns", "py", "--save", str(path))
    (line,) = result.err.splitlines()
    assert (result.status, message in line, path.read_bytes()) == (2, True, content)


def replace_by_a_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


EDITS = {
    "replaced": replace_by_a_copy,
    "moved away": lambda path: path.rename(path.with_name("old")),
    "deleted": lambda path: path.unlink(),
    "emptied": rewrite(lambda text: b""),
    "cut in a line": rewrite(lambda text: text[:-30]),
    "first line deleted": rewrite(lambda text: text.partition(b"\n")[2]),
    "last line end deleted": rewrite(bytes.rstrip),
    "CRLF": rewrite(lambda text: text.replace(b"\n", b"\r\n")),
    "CR": rewrite(lambda text: text.replace(b"\n", b"\r")),
    "marked": rewrite(lambda text: text.decode("utf-8-sig").encode("utf-8-sig")),
    "a word changed": rewrite(lambda text: text.replace(b"name", b"nick")),
}


@given(steps=st.lists(st.sampled_from([None, *EDITS]), min_size=1, max_size=4))
def test_whatever_befalls_the_file_during_a_run_it_ends_with_each_case_once(tmp_path, steps):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(encode(finished(0)))
    with contextlib.closing(SaveFile(path, lambda notice: None)) as saving:
        for number, edit in enumerate(steps, 1):
            saving.append(finished(number))
            if edit:
                EDITS[edit](path)
        saving.flush(reread=True)
        with pytest.raises(ValueError, match="another run is saving to it"):
            SaveFile(path, print)
    assert sorted(int(line["case"]) for line in read_records(path)) == list(range(len(steps) + 1))
    assert (saving.unsaved, saving.path) == ([], path)


def test_what_the_user_adds_or_changes_stays(tmp_path):
    path = tmp_path / "saved.jsonl"
    with contextlib.closing(SaveFile(path, print)) as saving:
        saving.append(finished(0))
        path.write_bytes(encode(finished(0) | {"remark": "noisy"}) + encode(finished(7)))
        saving.append(finished(1))
    assert read_records(path) == [finished(0) | {"remark": "noisy"}, finished(7), finished(1)]


@pytest.mark.parametrize("text", [b"# my notes\n", b'{"version": 1, "rows": [[oops]}', "notes".encode("utf-16")])
def test_a_file_that_becomes_unreadable_is_left_alone_and_the_run_is_rescued(
    run, measured, monkeypatch, tmp_path, text
):
    path, in_this_process = tmp_path / "saved.jsonl", Supervisor._attempt

    def attempt(self, task):
        if len(measured) == 1:
            path.write_bytes(text)
        return in_this_process(self, task)

    monkeypatch.setattr(Supervisor, "_attempt", attempt)
    result = run(bench, "--rnns", "relshift", "--seqLength", "2", "3", "4", "--save", str(path), *QUICK)
    (rescued,) = tmp_path.glob("saved-rescued-*.jsonl")
    assert (result.status, path.read_bytes(), saved_lengths(rescued)) == (1, text, [2, 3, 4])
    assert str(rescued) in result.err


def test_a_line_may_be_torn_in_any_token(tmp_path):
    path, line = tmp_path / "saved.jsonl", encode(finished(1))
    for cut in range(1, len(line) - 1):
        path.write_bytes(line + line[:cut] + b"\0" * (cut % 2))
        SaveFile(path, lambda notice: None).close()
        assert path.read_bytes() == line


def test_version_1_stays_readable():
    records = read_records(ROOT / "tests/data/results-v1.jsonl")
    frame = frame_of(records)
    assert (len(records), len(frame), set(frame["name"])) == (4, 24, {"cudnn", "jit", "hgru_naive", "hgru"})
    assert frame["mean_ms"][0] == pytest.approx(sum(records[0]["samples"]["cudnn"]["wall"]["forward"]) / 6)
