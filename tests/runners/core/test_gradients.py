import subprocess
import sys

from ...helpers import ROOT

LONG_LOOP = """
import torch, weakref
from fastrnn.runners._core.gradients import outside_leaf

y = x = torch.ones(1, requires_grad=True)
for _ in range(100_000):
    y = y + 1
print(outside_leaf([y], [x]), outside_leaf([y], []) is x)
leaf = weakref.ref(x)
del x, y
print(leaf())
"""


def test_the_graph_of_a_long_loop_is_freed_after_a_search():
    """In a process of its own, since a failure overflows the stack."""
    result = subprocess.run([sys.executable, "-c", LONG_LOOP], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout.split()) == (0, ["None", "True", "None"]), result.stderr
