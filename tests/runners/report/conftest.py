from types import SimpleNamespace

import pytest

from fastrnn import report as command


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def report(*arguments):
        try:
            status = command.main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, lines=table_lines(out))

    return report


def table_lines(text):
    """A text table as a dict for each line, cut where its rule is."""
    if not text:
        return []
    header, rule, *lines = text.split("\n\n")[1].splitlines()
    starts = [place for place, char in enumerate(rule) if char == "-" and rule[place - 1 : place] != "-"]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{header[start:end].strip(): line[start:end].strip() for start, end in spans} for line in lines]
