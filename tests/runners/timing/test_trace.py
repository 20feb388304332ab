import pytest

from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._core.outcome import Outcome
from fastrnn.runners._output.profiles import profile_frame, profile_text
from fastrnn.runners._timing.profiles import Profile
from fastrnn.runners._timing.trace import summarize

from .timing_helpers import hooked, small_case


def span(category, name, start, length, thread=1, **arguments):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": thread, "args": arguments}


def gpu_step(start, drift):
    def kernel(number, name, at, length, category="kernel"):
        return span(category, name, start + at + drift, length, correlation=start + number)

    def call(number, name, at, category="cuda_runtime"):
        return span(category, name, start + at, 5, correlation=start + number)

    return [
        span("user_annotation", "fastrnn forward", start, 1000),
        span("gpu_user_annotation", "fastrnn forward", start + 100, 300),
        *(call(1, "cudaLaunchKernel", 10), kernel(1, "gemm", 100, 200)),
        *(call(2, "cuLaunchKernel", 20, "cuda_driver"), kernel(2, "gemm", 200, 200)),  # on a second stream
        kernel(3, "void at::native::cell<float>", 500, 100),  # by a call that the profiler does not record
        call(4, "cudaDeviceSynchronize", 40),
        *(call(5, "cudaLaunchKernel", 1100), kernel(5, "randn", 1200, 50)),
        span("user_annotation", "fastrnn backward", start + 2000, 500),
        *(call(6, "cudaMemsetAsync", 2010), kernel(6, "Memset", 2100, 50, "gpu_memset")),
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "ts": start},
    ]


@pytest.mark.parametrize("drift", [0, 900, -600])
def test_kernels_belong_to_the_phase_that_launched_them(drift):
    forward, backward = summarize(gpu_step(10_000, drift) + gpu_step(0, drift), on_gpu=True).values()
    assert forward.activities == [("gemm", 2, 0.4), ("void at::native::cell<float>", 1, 0.1)]
    assert (forward.calls, forward.busy_ms, forward.idle_share) == pytest.approx((3, 0.4, 0.6))
    assert (backward.activities, backward.idle_share) == ([("Memset", 1, 0.05)], 0.9)


def test_an_operators_time_leaves_out_what_it_calls_on_its_thread():
    events = [
        span("user_annotation", "ProfilerStep#1", 0, 9000),
        span("user_annotation", "fastrnn inference", 0, 2000),
        span("cpu_op", "mm", 100, 600),
        span("cpu_op", "linear", 100, 1000),
        span("cpu_op", "empty", 200, 100),
        span("cpu_op", "forked", 300, 50, thread=2),
        span("cpu_op", "mm", 1099.9, 200),
        span("cpu_op", "randn", 3000, 700),
    ]
    (phase,) = summarize(events, on_gpu=False).values()
    assert phase.activities == [("mm", 2, 0.7), ("linear", 1, 0.4), ("empty", 1, 0.1), ("forked", 1, 0.05)]


def test_views_of_a_gpus_profile():
    comparison = Comparison([hooked("mine", None)], small_case("cuda"))
    phases = summarize(gpu_step(0, 0), on_gpu=True)
    profile = Profile(comparison, Outcome(comparison.control), phases, {"forward": 0.8, "backward": 0.3})
    lines = [" ".join(line.split()) for line in profile_text(profile, top=2).splitlines()]
    assert "forward 0.800 1.000 0.400 3 60%" in lines
    assert lines[-3:] == ["0.400 72.7% 2 forward gemm", "0.100 18.2% 1 forward cell<float>", "0.050 9.1% 1 1 more"]
    assert list(profile_frame([profile])["idle_share"]) == pytest.approx([0.6, 0.6, 0.9])
