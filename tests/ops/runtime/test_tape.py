import weakref

import torch

from fastrnn.ops._runtime import tape


def run_often(function, make, times=4):
    """Returns how often the function itself ran."""
    tapes, calls = tape.Tapes(), []

    def counted(*tensors):
        calls.append(None)
        return function(*tensors)

    for i in range(times):
        tensors = make(i)
        torch.testing.assert_close(tapes.run("key", counted, tensors), function(*tensors), rtol=0, atol=0)
    return len(calls)


def test_a_replay_follows_views_at_any_offset():
    def function(a, b):
        values, places = (a[1:].t()[::2] @ b.unbind()[1].reshape(3, -1)).max(0)
        return [values + torch.tensor([1.0, 2.0]), places, a[2, 1:], a.view(torch.int32) + 1]

    assert run_often(function, lambda i: [torch.randn(9, 6)[i : i + 4], torch.randn(2, 6)]) == 2


def test_other_strides_are_recorded_apart():
    def make(i):
        return [torch.randn(4, 4).t() if i % 2 else torch.randn(4, 4)]

    assert run_often(lambda a: [a.reshape(-1)[:5] * 2], make, times=8) == 4


def test_a_tensor_that_was_given_twice_may_be_two_later():
    def make(i):
        return [torch.randn(3)] * 2 if i < 2 else [torch.randn(3), torch.randn(3)]

    assert run_often(lambda a, b: [a - 2 * b], make) == 2


def test_an_opaque_call_reads_the_values_each_time():
    def function(a):
        return [a * tape.opaque(lambda x: torch.full((), x.item()), a[0])]

    assert run_often(function, lambda _: [torch.randn(3)]) == 2


def test_a_large_tensor_is_freed_after_its_last_use_in_a_later_stretch():
    made, alive = [], []

    def function(a):
        large = a.repeat(1 << 18)
        tape.opaque(lambda x: made.append(weakref.ref(x.untyped_storage())), large)
        tape.split()
        total = large.sum()
        del large
        tape.opaque(lambda _: alive.append(made[-1]() is not None), total)
        return [total]

    assert run_often(function, lambda _: [torch.randn(3)]) == 2 and not any(alive)


def test_a_stretch_ends_between_a_large_intermediate_and_a_result_that_cannot_hold_it(monkeypatch):
    stretches = []
    monkeypatch.setattr(tape.graphs, "Replayed", lambda function, is_warm: stretches.append(function) or function)
    for size, count in (1, 1), (1 << 17, 2), (1 << 18, 1):
        stretches.clear()
        run_often(lambda a, size=size: [(a.repeat(1 << 18).sum() * a).repeat(size)], lambda _: [torch.randn(3)])
        assert len(stretches) == count
