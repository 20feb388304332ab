"""Says how a program runs."""

import collections
import textwrap
from collections.abc import Sequence

import torch

from ..ops._runtime.tf32 import allows_tf32
from . import NOT_PERSISTENT
from .passes import graphs
from .program import Program
from .stepped.blocks import Stepped, can_fuse

_WHEN = {
    "constant": "once for each call",
    "draw": "random draws, for each step",
    "before": "before the loop, on many steps at once",
    "core": "in the loop",
    "after": "after the loop, on many steps at once",
    "factors": "the operands of the weights' gradients",
    "finish": "once, at the end",
}


def scans(program: Program, flags: Sequence[bool]) -> dict[str, Stepped]:
    """Those of a call whose inputs require gradients as `flags` say, if the loss depends on ys."""
    results = [i for i, flag in enumerate(program.differentiable(flags)[0]) if flag]
    if not results:
        return {"forward": program.forward(False)}
    given = [i for i in results if i < program.step.y_count] or results
    return {"forward": program.forward(True), "backward": program.backward(tuple(given), tuple(flags)).scan}


def label(scans: dict[str, Stepped]) -> str:
    device = scans["forward"].device
    if device.type != "cuda":
        return f"stepped ({device.type})"
    notes = [NOT_PERSISTENT] + ["unfused, since Triton cannot run here"] * (not can_fuse(device))
    for scan in scans.values():
        notes += [f"partly unfused, since {part.failure}" for part in scan.launchers.values() if part.failure]
        notes += [f"without CUDA graphs, since {scan.without_graphs}"] * bool(scan.without_graphs)
    return f"stepped ({'; '.join(dict.fromkeys(notes))})"


def explanation(program: Program, scans: dict[str, Stepped], first_steps: int) -> str:
    summary, code = [label(scans), _precision(program)], []
    if first_steps:
        summary.append(f"Steps that run on their own first, since they change the state's kind: {first_steps}")
    for direction, scan in scans.items():
        summary.append(f"\n{direction.capitalize()}")
        for name, launcher in scan.launchers.items():
            nodes = [node for node in launcher.part.graph.nodes if node.op == "call_function"]
            counts = collections.Counter(graphs.name(node) for node in nodes if not graphs.is_free(node))
            del counts["getitem"]
            if name == "after":
                counts += collections.Counter(mm=len(scan.scan.factors.outputs) // 2)
            work = ", ".join(f"{operation} ×{n}" if n > 1 else operation for operation, n in counts.items())
            if work or name not in ("draw", "factors", "finish"):
                summary.append(f"  {_WHEN[name]}: {work or 'nothing'}")
            if work:
                lines = "\n".join(graphs.listing(launcher.part.graph))
                code.append(f"\n# {direction}, {_WHEN[name]}\n{textwrap.indent(lines, '  ')}")
        if source := scan.launchers["core"].source():
            code.append(f"\n# {direction}, in the loop, as Inductor wrote it\n{source}")
    return "\n".join([*summary, "\nGenerated code, with one step's shapes", *code])


def _precision(program: Program) -> str:
    step = program.step
    dtypes = {x.dtype for x in (*step.inputs, *step.results) if x.is_floating_point()}
    text = "Precision: " + (", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)) or "exact")
    if step.device.type in step.autocast:
        text += f", under autocast to {str(step.autocast[step.device.type]).removeprefix('torch.')}"
    if torch.float32 in dtypes and step.device.type == "cuda":
        kind = "tf32" if allows_tf32("matmul") else "full fp32"
        text += f". Products of float32 are in {kind}; the switch is torch.backends.cuda.matmul.fp32_precision"
    elif torch.float32 in dtypes:
        text += ". Products follow torch.backends.mkldnn.matmul.fp32_precision"
    return text
