import contextlib
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pytest

from fastrnn.runners import nn_runners

from ..runners import faulty

SMALL = ["--seqLength", "6", "--inputSize", "5", "--hiddenSize", "8", "--miniBatch", "3", "--device", "cpu"]
BRIEFLY = ["--nloops", "1", "--warmup", "0", "--no-verify"]


@pytest.fixture
def run(capsys, tmp_path):
    """Runs a command in this process at small sizes, with the faulty runners registered."""

    def run(command, *arguments, sizes=SMALL):
        path = tmp_path / "out.csv"
        path.unlink(missing_ok=True)
        try:
            status = command.main(["--csv", str(path), *sizes, *arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        result = SimpleNamespace(status=status, out=out, err=err, path=path, frame=None)
        with contextlib.suppress(FileNotFoundError):
            result.frame = pd.read_csv(path)
        return result

    with mock.patch.dict(nn_runners):
        faulty.register()
        yield run
