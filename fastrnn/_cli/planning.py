"""From a command's flags to its device, runners and cases."""

import argparse
from collections.abc import Sequence

import torch

from .._defaults import SIZES
from ..factory._case import default_device
from ..ops._runtime.tf32 import has_tf32, why_no_tf32
from ..runners._core.comparison import Comparison
from ..runners._core.contexts import ScriptSettings
from ..runners._sweep.cases import cross
from ..runners._sweep.plan import Plan, make_plan
from ..runners._sweep.task import CaseSpec, Selection
from .flags import CPU_SIZES, Parser

_VARIABLE_LSTMS = ["vl_cudnn", "vl_jit", "vl_py", "vl_fused"]


def single_case(parser: Parser, flags: argparse.Namespace) -> list[Comparison]:
    """Returns only if the whole command line can work."""
    with parser.usage_errors():
        device = local_device(flags.device)
        selection = selection_of(flags, flags.rnns, [] if flags.rnns or flags.cell else parser.default_runners)
        plan = plan_of(flags, selection, device, has_tf32(device))
    for notice in plan.notices:
        parser.notice(notice)
    return list(plan.comparisons.values())


def selection_of(flags: argparse.Namespace, named: Sequence[str], implied: Sequence[str]) -> Selection:
    variable = _VARIABLE_LSTMS if flags.variable_lstms else ()
    return Selection(tuple(named), (*implied, *variable), tuple(flags.control), cells=tuple(flags.cell))


def plan_of(
    flags: argparse.Namespace, selection: Selection, device: torch.device, tf32: bool, rows: Sequence[CaseSpec] = ()
) -> Plan:
    """Raises ValueError. `tf32` says whether the device has it."""
    on_cpu, rows = device.type == "cpu", rows or [CaseSpec({})]
    given = {name: getattr(flags, name) for name in ("dtype", *SIZES) if getattr(flags, name)}
    defaults = {"dtype": "tf32" if tf32 else "fp32", **SIZES, **(CPU_SIZES if on_cpu else {}), "seed": flags.seed}
    specs = cross({name: [value] for name, value in defaults.items()} | given, flags.option, rows)
    for spec in specs:
        if spec.values["dtype"] == "tf32" and not tf32:
            raise ValueError(f"{spec.origin}--dtype tf32 {why_no_tf32()}; on {device} use fp32")
    plan = make_plan(specs, selection, device)

    where = f" in the partition {flags.slurm}" if getattr(flags, "slurm", None) else ""
    notices = [f"no CUDA GPU is available{where}, so this runs on the CPU"] if on_cpu and not flags.device else []
    in_every_row = set.intersection(*({*row.values, *(text.partition("=")[0] for text in row.options)} for row in rows))
    defaulted = {size for each in plan.comparisons.values() for size in each.family.sizes} - {*given, *in_every_row}
    if on_cpu and (smaller := [f"{size}={value}" for size, value in CPU_SIZES.items() if size in defaulted]):
        notices.append(f"on CPU, sizes default to {' '.join(smaller)}")
    for name in [*given, *(option.partition("=")[0] for option in flags.option)]:
        if name in in_every_row:
            notices.append(f"every row of the cases file sets {name}, so its value on the command line is not used")
    first = next(iter(plan.comparisons.values()))
    if selection.versus == first.control.spec not in (None, *selection.controls, *selection.names):
        notices.append(f"{first.versus} is not in --rnns, so it is its own reference")
    plan.notices[:0] = notices + _unlike_versus(plan)
    return plan


def _unlike_versus(plan: Plan) -> list[str]:
    """A cell ignores the sizes that it does not name, and may then do less work than the runner of --versus."""
    notices = []
    for task in plan.tasks:
        first, *others = plan.group_of(task)  # Several only with --versus, whose family comes first.
        values = task.spec.values
        for cell in (each.family for each in others if each.control.cell):
            for size, like in ("inputSize", values["hiddenSize"]), ("numLayers", 1):
                if size in first.family.sizes and size not in cell.sizes and values[size] != like:
                    notices.append(
                        f"{cell.name} takes no {size}, and {first.versus} runs with {size}={values[size]}, "
                        "so they may not do like work"
                    )
    return list(dict.fromkeys(notices))


def script_settings(flags: argparse.Namespace) -> ScriptSettings:
    pointwise = flags.cuda_pointwise_loop_level, flags.cuda_pointwise_block_count, flags.cuda_pointwise_block_size
    return ScriptSettings(flags.fuser, flags.executor, *pointwise)


def local_device(name: str | None, flag: str = "--device") -> torch.device:
    """Raises ValueError if this machine lacks it."""
    name = name or default_device()
    if name != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"argument {flag}: {name!r}: no CUDA GPU is available; use --device cpu")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise ValueError(f"argument {flag}: {name!r}: the last GPU here is cuda:{torch.cuda.device_count() - 1}")
    return torch.device(name)
