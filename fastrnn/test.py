"""Checks each runner's outputs and gradients against its family's control and float64 oracle."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ._cli.flags import POINTWISE_FLAGS, Parser
from ._cli.parser import run
from ._defaults import PLOT_FORMATS
from ._lazy import lazy_names
from ._values import parse_bool
from .runners._data.files import check_writable, replace_file

if TYPE_CHECKING:
    from .runners._compat import assertEqual, test_rnns, test_vl_py

__all__ = ["assertEqual", "main", "test_rnns", "test_vl_py"]
__getattr__, __dir__ = lazy_names(globals(), {".runners._compat": ["assertEqual", "test_rnns", "test_vl_py"]})

_SANITIZERS = "memcheck", "racecheck", "initcheck", "synccheck"
_SWITCHES = ("fuser", "executor", *POINTWISE_FLAGS)


def _parser() -> Parser:
    parser = Parser("test", __doc__, ["jit_premul", "jit"])
    parser.flag("--check-grad", parse_bool, default=True, metavar="true|false", help="default: true")
    parser.several("--regime", "default: all")
    parser.flag("--strict", action="store_true", help="exits 1 on an inconclusive verdict too")
    parser.choice("--sanitize", _SANITIZERS, nargs="*", help="runs compute-sanitizer too (default: memcheck)")
    parser.flag(
        "--plot", _parse_plot, metavar="FILE", help=f"draws error against time step ({', '.join(PLOT_FORMATS)})"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.read(argv)
    # Only now, so that --help does not wait for torch.
    from ._cli.planning import script_settings, single_case
    from .runners._core.columns import FAILURES
    from .runners._core.outcome import Outcome
    from .runners._output.error_plot import error_plot
    from .runners._output.verdicts import check_frame, check_table, summary, verdict_text
    from .runners._select.selection import repeat_command
    from .runners._verify import sanitizer
    from .runners._verify.trials import Scope, check_regime_names
    from .runners._verify.verdict import verify_all

    comparisons = single_case(parser, flags)
    with parser.usage_errors():
        check_regime_names(flags.regime, [comparison.family for comparison in comparisons])
        program = None if flags.sanitize is None else sanitizer.find()
    scope = Scope(flags.check_grad and not flags.inference, flags.inference, tuple(flags.regime), bool(flags.plot))

    results = []
    with script_settings(flags).applied():
        if sanitizer.exercised(comparisons, scope):
            return 0
        for comparison in comparisons:
            pending = verify_all(comparison, scope, graphs=flags.verbose)
            outcomes: list[Outcome] = []
            for runner in comparison.runners:
                print(f"testing {runner.name}...", flush=True)
                outcomes.append(outcome := next(pending))
                if program:
                    arguments = sys.argv[1:] if argv is None else argv
                    sanitizer.check(program, flags.sanitize or _SANITIZERS[:1], arguments, outcome)
                repeat = partial(repeat_command, comparison, runner, flags=[*scope.flags, *_switches(flags)])
                if flags.verbose:
                    print(outcome.graph + check_table(outcome, repeat), end="\n\n", flush=True)
                    sys.stderr.write(outcome.traceback)
                else:
                    print(verdict_text(outcome, repeat), flush=True)
            results.append((comparison, outcomes))
    print(summary(outcome for _, outcomes in results for outcome in outcomes), flush=True)

    if flags.csv:
        parser.save(check_frame(results), flags.csv)
    if flags.plot:
        try:
            replace_file(flags.plot, error_plot(results, flags.plot.suffix.lower()))
        except OSError as error:
            parser.exit(1, f"fastrnn.test: cannot write {flags.plot}: {error.strerror}\n")
    failing = (*FAILURES, "inconclusive") if flags.strict else FAILURES
    return int(any(outcome.status in failing for _, outcomes in results for outcome in outcomes))


def _parse_plot(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"expected a file that ends in {', '.join(PLOT_FORMATS)}")
    check_writable(Path(text))
    return Path(text)


def _switches(flags: argparse.Namespace) -> list[str]:
    values = {name: getattr(flags, name.replace("-", "_")) for name in _SWITCHES}
    sanitize = [] if flags.sanitize is None else ["--sanitize", *flags.sanitize]
    return [f"--{name}={value}" for name, value in values.items() if value not in (None, "default")] + sanitize


if __name__ == "__main__":
    run(main)
