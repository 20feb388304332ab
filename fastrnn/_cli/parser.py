"""How every command reads its flags and ends. Nothing here imports torch."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from .._values import unknown_name


class PlainParser(argparse.ArgumentParser):
    """Reports a bad command line in one line, with exit status 2."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"python -m fastrnn.{command}", description=description, allow_abbrev=False)
        self.command = f"fastrnn.{command}"

    def flag(self, name: str, parse: Callable[[str], Any] | None = None, **settings: Any) -> None:
        """`parse` raises ValueError with what it expected. Hyphens may also be typed as underscores."""

        def converted(text: str) -> Any:
            assert parse is not None
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(f"{text!r}: {error}{_comma_hint(text, settings)}") from error

        spellings = dict.fromkeys([name, "--" + name[2:].replace("-", "_")])
        if parse:
            settings["type"] = converted
        self.add_argument(*spellings, **settings)

    def several(self, name: str, help: str, metavar: str = "NAME", nargs: str = "+") -> None:
        self.flag(name, nargs=nargs, action="extend", default=[], metavar=metavar, help=help)

    def choice(self, name: str, choices: Sequence[str], **settings: Any) -> None:
        def chosen(text: str) -> str:
            if text.lower() not in choices:
                cause = f"{unknown_name('value', text, choices)} (of {', '.join(choices)})"
                raise argparse.ArgumentTypeError(cause + _comma_hint(text, settings))
            return text.lower()

        self.flag(name, type=chosen, metavar="|".join(choices), **settings)

    def parse(self, argv: Sequence[str] | None, hint: str) -> argparse.Namespace:
        """`hint` says where a stray argument might belong."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show costs no table.
        flags, unknown = self.parse_known_args(argv)
        if unknown and unknown[0].startswith("-"):
            self.error(unknown_name("flag", unknown[0].partition("=")[0], self._option_string_actions))
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}; {hint}")
        return flags

    @contextmanager
    def usage_errors(self) -> Iterator[None]:
        """Turns a ValueError into a bad command line."""
        try:
            yield
        except ValueError as error:
            self.error(str(error))

    def notice(self, message: str) -> None:
        print(f"{self.command}: {message}", file=sys.stderr)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.command}: {' '.join(message.split())}\n")


def _comma_hint(text: str, settings: dict[str, Any]) -> str:
    return "; put spaces between several values" if "," in text and settings.get("nargs") in ("+", "*") else ""


def run(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader has enough, as with `| head`. Python would flush stdout again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
