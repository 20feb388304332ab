import os
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from fastrnn.runners._timing import benchmark, gpu_state
from fastrnn.runners._timing.gpu_state import GpuWatch

from .timing_helpers import hooked, timed

CUDA = torch.device("cuda:1")
SELF, PARENT = os.getpid(), os.getppid()
A, B, C = range(2**30, 2**30 + 3)  # ids that no process here has
SHARED = "another process was on the GPU"


def note_of(device):
    return "; ".join(GpuWatch(device).disturbances().values())


@pytest.fixture
def card(monkeypatch):
    """A card at full speed with this process alone on it, behind the real bindings' names."""
    card = SimpleNamespace(name="H100", uuid="12-ab", reasons=0, mhz=1980, pids=[SELF], busy={}, asked=0)

    def by_uuid(uuid):
        if uuid != "GPU-12-ab":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return card

    def reasons(card):
        card.asked += 1
        return card.reasons

    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetCurrentClocksEventReasons": reasons,
        "nvmlDeviceGetCurrentClocksThrottleReasons": reasons,
        "nvmlDeviceGetClockInfo": lambda card, clock: card.mhz,
        "nvmlDeviceGetMaxClockInfo": lambda card, clock: 1980,
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
        "nvmlDeviceGetProcessUtilization": lambda card, since: [
            SimpleNamespace(pid=pid, smUtil=share) for pid, share in card.busy.items()
        ],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    gpu_state._start_nvml.cache_clear()
    yield card
    gpu_state._start_nvml.cache_clear()


@pytest.mark.parametrize(
    ("reasons", "mhz", "cause"),
    [
        (["GpuIdle"], 345, None),
        (["ApplicationsClocksSetting"], 1200, None),
        (["SwPowerCap"], 1980, None),
        (["SwPowerCap"], 1400, "power cap"),
        (["SwThermalSlowdown", "SwPowerCap"], 1400, "heat, power cap"),
        (["HwThermalSlowdown", "HwSlowdown"], 1980, "hardware slowdown, heat"),
        (["HwPowerBrakeSlowdown"], 900, "power brake"),
    ],
)
def test_throttling(card, reasons, mhz, cause):
    card.reasons, card.mhz = sum(getattr(pynvml, f"nvmlClocksEventReason{reason}") for reason in reasons), mhz
    assert note_of(CUDA) == (f"the GPU was throttled ({cause})" if cause else "")


@pytest.mark.parametrize(
    ("pids", "parents_libraries", "busy", "shared"),
    [
        ([], "libc.so", {}, False),
        ([SELF, SELF], "libc.so", {}, False),
        ([SELF, PARENT], "libcuda.so.1", {}, False),
        ([SELF, A], "libcuda.so.1", {}, True),
        # The rest have the host's ids.
        ([A], "libc.so", {A: 90}, False),
        ([A, B], "libc.so", {}, True),
        ([A, B], "libcuda.so.1", {A: 90, B: 0, C: 50}, False),
        ([A, B], "", {}, False),
        ([A, B], "libcuda.so.1", {A: 40, B: 40}, True),
        ([A, B, C], "libcuda.so.1", {}, True),
    ],
)
def test_other_processes(card, monkeypatch, pids, parents_libraries, busy, shared):
    card.pids, card.busy = pids, busy
    monkeypatch.setattr(gpu_state, "_about", lambda pid, topic: parents_libraries if topic == "maps" else "")
    assert note_of(CUDA) == (SHARED if shared else "")


def test_a_grandparent_may_hold_a_context(card, monkeypatch):
    card.pids, statuses = [SELF, A], {PARENT: f"Pid:\t{PARENT}\nPPid:\t{A}\n", A: "PPid:\t0\n"}
    monkeypatch.setattr(gpu_state, "_about", lambda pid, topic: statuses[pid])
    assert note_of(CUDA) == ""


@pytest.mark.parametrize(
    ("refused", "note"),
    [
        ("nvmlInit", ""),
        ("nvmlDeviceGetHandleByUUID", ""),
        ("nvmlDeviceGetCurrentClocksEventReasons", f"the GPU was throttled (power cap); {SHARED}"),
        ("nvmlDeviceGetCurrentClocksThrottleReasons", f"the GPU was throttled (power cap); {SHARED}"),
        ("nvmlDeviceGetCurrentClocksEventReasons nvmlDeviceGetCurrentClocksThrottleReasons", SHARED),
        ("nvmlDeviceGetMaxClockInfo", SHARED),
        ("nvmlDeviceGetComputeRunningProcesses", "the GPU was throttled (power cap)"),
    ],
)
def test_what_nvml_refuses_is_left_unsaid(card, monkeypatch, refused, note):
    def refuse(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    card.reasons, card.mhz, card.pids = pynvml.nvmlClocksEventReasonSwPowerCap, 1400, [SELF, A]
    for name in refused.split():
        monkeypatch.setattr(pynvml, name, refuse)
    assert note_of(CUDA) == note


def test_older_bindings_have_only_the_deprecated_call(card, monkeypatch):
    card.reasons = pynvml.nvmlClocksEventReasonSwThermalSlowdown
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons")
    assert note_of(CUDA) == "the GPU was throttled (heat)"


def test_nothing_is_said_of_a_cpu_or_of_a_partitions_neighbours(card):
    card.pids = [SELF, A]
    assert note_of(torch.device("cpu")) == ""
    card.name = "NVIDIA H100 MIG 1g.10gb"
    assert note_of(CUDA) == ""


def test_the_details_that_are_saved(card, monkeypatch):
    card.mhz = 1400
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.1")
    clocks = {"sm_mhz": 1400, "max_sm_mhz": 1980, "memory_mhz": 1400, "max_memory_mhz": 1980}
    assert (gpu_state.gpu_details(CUDA), gpu_state.driver_version()) == ({"gpu_uuid": "GPU-12-ab", **clocks}, "580.1")


def test_looks_are_spaced(card, monkeypatch):
    watch = GpuWatch(CUDA)
    for now in 1, 1.01, 1.02, 2:
        monkeypatch.setattr(time, "perf_counter", lambda now=now: now)
        watch.look()
    assert card.asked == 2


def test_a_disturbance_in_one_round_reaches_every_row(card, monkeypatch):
    states = iter([0] * 4 + [pynvml.nvmlClocksEventReasonSwThermalSlowdown])

    def hook(part, x):
        if part == "forward":
            card.reasons = next(states, 0)
            card.pids = [SELF, A] if card.reasons else [SELF]

    monkeypatch.setattr(benchmark, "GpuWatch", lambda device: GpuWatch(CUDA))
    monkeypatch.setattr(gpu_state, "_PAUSE_SECONDS", 0)
    rows = timed([hooked("a", hook), hooked("b", lambda part, x: None)])
    assert set(rows["note"]) == {f"the GPU was throttled (heat); {SHARED}"}
    assert set(rows["caveats"]) == {"throttled shared_gpu"}
    assert rows["speedup"].notna().all()


@pytest.mark.gpu
def test_nvml_finds_the_card():
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"NVML does not start: {error}")
    card = gpu_state._find_card(torch.device("cuda"))
    assert pynvml.nvmlDeviceGetName(card) == torch.cuda.get_device_name()
