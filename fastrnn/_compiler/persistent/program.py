"""A step's scans for the persistent back end. Its graphs are broken down further, and it keeps more for backward."""

import functools
from collections.abc import Callable, Sequence

from torch.fx import Node

from ...ops._rnn.chip import Chip
from .. import internals
from ..passes import graphs
from ..passes.graphs import name
from ..passes.split import Body
from ..passes.step import Step
from ..program import Program, sum_with
from ..refusal import Refusal
from ..runner import Runner
from . import decompositions, rules, sums
from .scan import Persistent

_REARRANGING = "reshape", "clone", "t", "transpose", "permute", "squeeze"


class PersistentProgram(Program):
    DECOMPOSED = decompositions.table()
    RULES = (sums.name_variance,)

    def __init__(self, step: Step, chip: Chip) -> None:
        self._chip = chip
        super().__init__(step)

    def _runner(self, body: Callable[[], Body], room: int, reverse: bool, checks: Sequence[Node]) -> Runner:
        stepped = functools.partial(super()._runner, body, room, reverse, checks)
        later = self._once(lambda: internals.in_new_thread(stepped))
        try:
            return Persistent(body, self._chip, self.step.device, self.sizes, reverse, checks, later)
        except Refusal as refusal:
            if not self.is_ready:
                raise
            runner = stepped()
            runner.reason = str(refusal)
            return runner

    def _worth_keeping(self, forward: list[Node], room: float, used: Callable[[list[Node]], list[Node]]) -> list[Node]:
        """Whatever backward would need another exchange for, or another pass over all steps."""
        late = graphs.descendants(self.step.parts(self._joint.inputs())[2])
        kept = []
        for node in forward:
            if name(node) in self.PRODUCTS:
                kept.append(_in_place(node) if node in late else node)
            elif name(node) in rules.REDUCTIONS:
                kept += node.users if graphs.is_tuple(node) else [node]
                # Backward looks for the element that equals it, so that must not be rounded another way.
                kept += node.all_input_nodes * (name(node) in ("amax", "amin"))
        return used(kept)


def _in_place(product: Node) -> Node:
    """Its result as the cell lays it out, with all that is added to it."""
    while len((product := sum_with(product)).users) == 1 and name(user := next(iter(product.users))) in _REARRANGING:
        product = user
    return product
