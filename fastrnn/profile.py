"""Shows where each runner's time goes: kernels by time, launches, the GPU's idle share, and a Perfetto trace."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ._cli.flags import Parser
from ._cli.parser import run
from ._values import parse_count

__all__ = ["main"]


def _parser() -> Parser:
    parser = Parser("profile", __doc__, ["cudnn", "aten", "jit"])
    parser.flag("--nloops", parse_count, default=5, metavar="N", help="steps to trace (default: %(default)s)")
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
    with parser.usage_errors():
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
    run(main)
