"""The commands on the polynorm and relshift families: planted faults, false alarms and timing."""

import pytest
import torch

from fastrnn import bench, test
from fastrnn.factory import ModelDef, polynorm, relshift
from fastrnn.ops import poly_norm, relative_shift
from fastrnn.runners import RNNRunner, nn_runners


def with_gradient_scaled(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


FAULTS = {
    "weights reversed": (lambda x, weight, bias: poly_norm(x, weight.flip(0), bias), "y"),
    "bias dropped": (lambda x, weight, bias: poly_norm(x, weight, bias * 0), "y"),
    "eps too large": (lambda x, weight, bias: poly_norm(x, weight, bias, 1e-4), "y"),
    "dweight scaled": (lambda x, weight, bias: poly_norm(x, with_gradient_scaled(weight, 1.001), bias), "grad weight"),
    "dbias scaled": (lambda x, weight, bias: poly_norm(x, weight, with_gradient_scaled(bias, 1.001)), "grad bias"),
}


def failed_tensors(run, family, function):
    def creator(**keywords):
        bundle = nn_runners[family.control].creator(**keywords)
        return ModelDef(bundle.inputs, bundle.params, lambda x: function(x, *bundle.params), *bundle[3:])

    nn_runners["mine"] = RNNRunner("mine", creator, family=family)
    return set(run(test, "--rnns", "mine").frame.query("verdict == 'fail'")["tensor"])


@pytest.mark.parametrize("fault", FAULTS)
def test_polynorm_faults_fail(run, fault):
    function, tensor = FAULTS[fault]
    assert tensor in failed_tensors(run, polynorm.FAMILY, function)


def test_a_shift_that_drops_what_wraps_around_fails(run):
    assert failed_tensors(run, relshift.FAMILY, relative_shift) == set()
    assert failed_tensors(run, relshift.FAMILY, lambda x: torch.tril(relative_shift(x), 2)) == {"y", "grad x"}


@pytest.mark.parametrize("seed", [8, 57, 65, 81])
def test_a_lucky_sum_is_no_false_alarm(run, seed):
    """Judged against one order of summation alone, honest code failed with these seeds."""
    result = run(test, "--rnns", "polynorm", "--seed", str(seed))
    assert set(result.frame["verdict"]) == {"pass"}, result.out


def test_bench_in_bf16_with_an_eps(run, hardware):
    flags = ["--dtype", "bf16", "--device", hardware, "--option", "eps=0.1", "--nloops", "1"]
    frame = run(bench, "--rnns", "polynorm", "relshift", *flags).frame
    assert set(frame["status"]) == {"ok"}, set(frame["note"])
    assert frame["speedup"].notna().all()
    ours = frame[frame["name"] != frame["control"]]
    assert set(ours["backend"]) == {"triton" if hardware == "cuda" else "pytorch (cpu)"}
