from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from .scheduling import long_ones_first


def items_in(folders):
    return [SimpleNamespace(nodeid=f"tests/{folder}/{index}") for index, folder in enumerate(folders)]


def test_each_worker_starts_with_a_long_test():
    ordered = long_ones_first(items_in(["commands"] * 3 + ["ops"] * 6), 3)
    assert [item.nodeid[-1] for item in ordered] == list("034156278")


@given(st.lists(st.sampled_from(["commands", "nn", "ops"])), st.integers(1, 16))
def test_every_test_runs_once(folders, workers):
    items = items_in(folders)
    assert sorted(item.nodeid for item in long_ones_first(items, workers)) == sorted(item.nodeid for item in items)
