"""The command that repeats one failure."""

import shlex
from collections.abc import Sequence

from .._core.comparison import Comparison
from .._core.runner import RNNRunner
from .._select.registry import BUILT_IN
from .verification import Scope


def repeat_command(
    comparison: Comparison, runner: RNNRunner, scope: Scope, regime: str, flags: Sequence[str] = ()
) -> str:
    """For a runner that only a script knows, the flags to give that script."""
    case, control = comparison.case, comparison.control
    words = ["--rnns", runner.spec or runner.name, "--control", control.spec or control.name, "--regime", regime]
    words += ["--device", str(case.device), "--dtype", case.precision, "--seed", str(case.seed)]
    words += [word for size in comparison.family.sizes for word in (f"--{size}", str(getattr(case, size)))]
    words += [word for key, value in case.options.items() for word in ("--option", f"{key}={value}")]
    words += ["--inference"] if scope.inference else [] if scope.gradients else ["--check-grad", "false"]
    # argparse would take a name that starts with a hyphen for a flag.
    for place in 3, 1:
        if words[place].startswith("-"):
            words[place - 1 : place + 1] = ["=".join(words[place - 1 : place + 1])]
    is_loadable = runner.spec or runner.name in BUILT_IN
    return ("python -m fastrnn.test " if is_loadable else "give test.main ") + shlex.join([*words, *flags])
