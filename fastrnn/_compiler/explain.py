"""Says how a program runs."""

import collections
import textwrap
from collections.abc import Sequence

import torch

from ..ops._rnn.precision import OPERANDS
from ..ops._runtime.backend import choose_backend
from ..ops._runtime.tf32 import allows_tf32
from .passes import graphs
from .persistent.kernel import CoreKernel
from .persistent.scan import Persistent
from .program import Program
from .refusal import Refusal
from .runner import Runner, can_fuse
from .stepped.blocks import Stepped

_WHEN = {
    "constant": "once for each call",
    "draw": "random draws, for each step",
    "before": "before the loop, on many steps at once",
    "core": "in the loop",
    "after": "after the loop, on many steps at once",
    "factors": "the operands of the weights' gradients",
    "finish": "once, at the end",
}


class Call:
    """One whose inputs require gradients as `flags` say, and whose loss depends on ys."""

    def __init__(self, program: Program, reason: Refusal | None, sizes: Sequence[int], flags: Sequence[bool]) -> None:
        self._program, self._reason, self._scans = program, reason, program.scans(flags)
        self._kernels: dict[str, CoreKernel] = {}
        for direction, scan in self._scans.items():
            kernel = scan.kernel(sizes) if isinstance(scan, Persistent) else None
            if isinstance(kernel, CoreKernel):
                self._kernels[direction] = kernel
            elif isinstance(scan, Persistent) and kernel:
                self._scans[direction] = scan.stepped()
                self._scans[direction].reason = str(kernel)

    def label(self) -> str:
        device = self._program.step.device
        if self._reason is None:
            notes = [kernel.layout.describe() for kernel in self._kernels.values()]
            notes = notes or ["no step waits for another"]
            notes += [OPERANDS.get(k.precision, "") for k in self._kernels.values() if k.schedule.products]
        elif device.type != "cuda" and str(self._reason) in (device.type, "as asked"):
            return f"stepped ({device.type})"
        else:
            notes = [str(self._reason)]
        if device.type == "cuda" and not can_fuse(device):
            notes.append(f"unfused, in {choose_backend(device, torch.float32).label}")
        for direction, scan in self._scans.items():
            notes += [f"{direction} is stepped: {scan.reason}"] * bool(scan.reason)
            notes += [f"partly unfused, since {part.failure}" for part in scan.launchers.values() if part.failure]
            if isinstance(scan, Stepped) and scan.without_graphs:
                notes.append(f"without CUDA graphs, since {scan.without_graphs}")
        return f"{'stepped' if self._reason else 'cuda'} ({'; '.join(filter(None, dict.fromkeys(notes)))})"

    def explanation(self, first_steps: int) -> str:
        summary, code = [self.label(), *(self._reason.source if self._reason else ()), _precision(self._program)], []
        if first_steps:
            summary.append(f"Steps that run on their own first, since they change the state's kind: {first_steps}")
        for direction, scan in self._scans.items():
            summary.append(f"\n{direction.capitalize()}")
            for name, launcher in scan.launchers.items():
                work = _work(scan, name)
                if work or name not in ("draw", "factors", "finish"):
                    summary.append(f"  {_WHEN[name]}: {work or 'nothing'}")
                if work:
                    lines = "\n".join(graphs.listing(launcher.part.graph))
                    code.append(f"\n# {direction}, {_WHEN[name]}\n{textwrap.indent(lines, '  ')}")
            if kernel := self._kernels.get(direction):
                summary.append(f"  the kernel: {kernel.layout.describe(in_full=True)}")
                code.append(f"\n# {direction}, in the loop, as CUDA C++\n{kernel.source()}")
            elif source := scan.launchers["core"].source():
                code.append(f"\n# {direction}, in the loop, as Inductor wrote it\n{source}")
        return "\n".join([*summary, "\nGenerated code, with one step's shapes", *code])


def _work(scan: Runner, part: str) -> str:
    nodes = [node for node in scan.launchers[part].part.graph.nodes if node.op == "call_function"]
    counts = collections.Counter(graphs.name(node) for node in nodes if not graphs.is_free(node))
    del counts["getitem"]
    if part == "after":
        counts += collections.Counter(mm=len(scan.scan.factors.outputs) // 2)
    return ", ".join(f"{operation} ×{n}" if n > 1 else operation for operation, n in counts.items())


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
