"""Shows where each runner's time goes: kernels by time, launches, the GPU's idle share, and a Perfetto trace."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ._cli import flags as _command_line
from ._defaults import WARM_CALL
from ._values import parse_count

__all__ = ["main"]


def _parser() -> _command_line.Parser:
    parser = _command_line.Parser("profile", __doc__, ["cudnn", "aten", "jit"])
    parser.flag("--warmup", partial(parse_count, least=0), default=WARM_CALL, metavar="N", help="default: %(default)s")
    parser.flag("--nloops", parse_count, default=5, metavar="N", help="steps to trace (default: %(default)s)")
    parser.flag("--inference", action="store_true", help="profiles forward alone, without autograd")
    parser.flag("--top", parse_count, default=10, metavar="N", help="kernels to list (default: %(default)s)")
    parser.flag("--out", Path, default=Path("traces"), metavar="DIR", help="for the traces (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.read(argv)
    # Only now, so that --help does not wait for torch.
    from ._cli.planning import script_settings, single_case
    from .runners._core.columns import FAILURES
    from .runners._output.profiles import profile_frame, profile_text
    from .runners._timing.profiles import TraceFolder, profile_comparison

    comparisons = single_case(parser, flags)
    with parser.refusing():
        folder = TraceFolder(flags.out)

    profiles = []
    with script_settings(flags).applied():
        for comparison in comparisons:
            for profile in profile_comparison(comparison, flags.warmup, flags.nloops, flags.inference, folder):
                print(profile_text(profile, flags.top), end="\n\n", flush=True)
                if flags.verbose:
                    sys.stderr.write(profile.outcome.traceback)
                profiles.append(profile)

    if flags.csv:
        parser.save(profile_frame(profiles), flags.csv)
    return int(any(profile.outcome.status in FAILURES for profile in profiles))


if __name__ == "__main__":
    _command_line.run(main)
