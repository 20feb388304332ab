"""Checks each runner's outputs and gradients against its family's control and float64 oracle."""

import sys
from collections.abc import Sequence

from . import _command_line
from .factory._family import parse_bool
from .runners._checking import check_contest
from .runners._classic import assertEqual, test_rnns, test_vl_py
from .runners._outcome import FAILURES, Outcome
from .runners._verdicts import check_frame, check_table

__all__ = ["assertEqual", "main", "test_rnns", "test_vl_py"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _command_line.Parser("test", __doc__, ["jit_premul", "jit"])
    parser.flag("--check-grad", parse_bool, default=True, metavar="true|false", help="default: true")
    parser.flag("--strict", action="store_true", help="exits 1 on an inconclusive verdict too")
    flags, contests = parser.read(argv)

    results = []
    with _command_line.script_settings(flags).applied():
        for contest in contests:
            pending = check_contest(contest, flags.check_grad, graphs=flags.verbose)
            outcomes: list[Outcome] = []
            for runner in contest.runners:
                print(f"testing {runner.name}...", flush=True)
                outcomes.append(outcome := next(pending))
                print(outcome.graph + check_table(outcome), end="\n\n", flush=True)
                if flags.verbose:
                    sys.stderr.write(outcome.traceback)
            results.append((contest, outcomes))

    if flags.csv:
        parser.save(check_frame(results), flags.csv)
    failing = (*FAILURES, "inconclusive") if flags.strict else FAILURES
    return int(any(outcome.status in failing for _, outcomes in results for outcome in outcomes))


if __name__ == "__main__":
    _command_line.run(main)
