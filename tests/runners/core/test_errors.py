import shutil
import subprocess
import sys

import pytest

from fastrnn.runners._core.errors import is_out_of_memory, is_users

from ...helpers import ROOT


def test_a_file_beside_a_checkouts_folders_is_the_users():
    files = "mine.py", "fastrnn/nn/_rnn.py", "factory/lstm.py", "runners/_api.py"
    assert [is_users(str(ROOT / file)) for file in files] == [True, False, False, False]


def test_an_install_outside_site_packages_is_not_the_users(tmp_path):
    """As `pip install --target` lays it out."""
    for folder, place in ("fastrnn", "fastrnn"), ("runners", "fastrnn/runners"):
        shutil.copytree(ROOT / folder, tmp_path / place)
    files = ["mine.py", "fastrnn/nn/_rnn.py", "fastrnn/factory/lstm.py"]
    code = f"from fastrnn.runners._core.errors import is_users; print(*map(is_users, {files}))"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "False", "False"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("CUDA error: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("the CUDA driver reported CUDA_ERROR_OUT_OF_MEMORY for forward", True),
        ("cuBLAS reported CUBLAS_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Triton Error [CUDA]: an illegal memory access was encountered", False),
        ("out of resource: shared memory, Required: 262144", False),
        ("my CUDA kernel reads out of memory bounds", False),
    ],
)
def test_a_lack_of_memory_is_told_from_a_fault(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
