"""Fixed costs that the default bench must not pay."""

import os
import subprocess
import sys

from ..helpers import ROOT


def test_bench_does_not_import_the_libraries_that_take_seconds(hardware):
    sizes = "--seqLength 2 --miniBatch 2 --inputSize 8 --hiddenSize 8 --nloops 6 --warmup 0"
    # Fusing would only add compile time.
    flags = f"{sizes} --device {hardware} --fuser none --control polynorm_torch"
    command = [sys.executable, "-X", "importtime", "-m", "fastrnn.bench", *flags.split()]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "torch" in imported) == (0, True), result.stdout
    assert not imported & {"torch._dynamo", "scipy.stats", "matplotlib"}
