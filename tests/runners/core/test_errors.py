import shutil
import subprocess
import sys

from fastrnn.runners._core.errors import is_users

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
