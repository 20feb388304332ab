"""Tables as plain text and Markdown. They are padded here because tabulate takes seconds for a large sweep."""

import functools
import re
import textwrap
import unicodedata
from collections.abc import Callable

from .tables import Column, Table

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;]*m")
# An underscore between letters starts no emphasis, and most runners' names have one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|$~&#^]|(?<![^\W_])_|_(?![^\W_])")


def one_line(text: str) -> str:
    """Without the line breaks and control codes that an error message may bring."""
    if text.isprintable():
        return text
    plain = _TERMINAL_CODE.sub("", text)
    return "".join(" " if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char for char in plain)


def as_text(table: Table) -> str:
    columns = [_padded(column, one_line, "*{}", "^{}") for column in table.columns]
    for column in columns:
        column.insert(1, "-" * _width(column[0]))
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    sentences = one_line(table.caption_with("Starred"))
    caption = textwrap.wrap(sentences, 120, break_long_words=False, break_on_hyphens=False)
    notes = [*(f"^{mark} {note}" for mark, note in table.notes.items()), *table.remarks]
    return _paragraphs(caption, lines, list(map(one_line, notes)))


def as_markdown(table: Table) -> str:
    columns = [_padded(column, _markdown, "**{}**", "<sup>{}</sup>") for column in table.columns]
    for column, source in zip(columns, table.columns, strict=True):
        rule = "-" * max(_width(column[0]) - 1, 1)
        column.insert(1, f"{rule}:" if source.to_right else f":{rule}")
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
    notes = [f"- <sup>{mark}</sup> {_markdown(note)}" for mark, note in table.notes.items()]
    notes += [f"- {_markdown(remark)}" for remark in table.remarks]
    return _paragraphs([_markdown(table.caption_with("Bold"))], lines, notes)


def decorated(column: Column, escape: Callable[[str], str], bold: str, mark: str) -> list[str]:
    """`bold` and `mark` are formats for the best cells and for the keys to the notes."""
    cells = column.cells if column.is_figure else list(map(functools.cache(escape), column.cells))
    if column.best:
        cells = [bold.format(cell) if best else cell for cell, best in zip(cells, column.best, strict=True)]
    if column.marks:
        cells = [cell + mark.format(keys) if keys else cell for cell, keys in zip(cells, column.marks, strict=True)]
    return cells


def _padded(column: Column, escape: Callable[[str], str], bold: str, mark: str) -> list[str]:
    cells = [escape(column.header), *decorated(column, escape, bold, mark)]
    widths = list(map(len if "".join(cells).isascii() else _width, cells))
    widest, pad = max(widths), str.rjust if column.to_right else str.ljust
    return [pad(cell, widest + len(cell) - width) for cell, width in zip(cells, widths, strict=True)]


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def _paragraphs(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"
