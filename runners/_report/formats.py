"""Tables as plain text, Markdown, and LaTeX that needs only booktabs under any engine. Users' text stays text."""

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Callable
from dataclasses import replace

from tabulate import tabulate

from .tables import Table

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;]*m")
# An underscore between letters starts no emphasis, and most runners' names have one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|$~&#^]|(?<![^\W_])_|_(?![^\W_])")

_LINES_A_PAGE = 36
_FLOATS_IN_WAITING = 10  # LaTeX stops when too many floats wait for a page.
_COLUMNS_AT_EASE = 7  # With more, headers take two lines.
_LONGEST_NOTE = 300
_NOTE_LETTERS = "adeghjkmnpqyz"  # Those that no caveat has.

_COMMANDS = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"},
    **{"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"},
    # At the start of a line these two would become arguments of the \\ before them.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
    **{"–": "--", "—": "---", "…": r"\dots{}", "‘": "`", "’": "'", "“": "``", "”": "''", "\u00a0": "~"},
    **{"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ł": r"\l{}", "Ł": r"\L{}"},
    **{"®": r"\textregistered{}", "™": r"\texttrademark{}", "²": r"\textsuperscript{2}", "³": r"\textsuperscript{3}"},
}
_SYMBOLS = {"×": "times", "·": "cdot", "±": "pm", "≤": "le", "≥": "ge", "≈": "approx", "→": "to", "∞": "infty"}
_SYMBOLS |= {"∂": "partial", "†": "dagger", "µ": "mu", "λ": "lambda", "Λ": "Lambda"}
_SYMBOLS |= {char: unicodedata.name(char).split()[-1].lower() for char in "αβγδεζηθικμνξπρστυφχψω"}
_SYMBOLS |= {char: unicodedata.name(char).split()[-1].title() for char in "ΓΔΘΞΠΣΦΨΩ"}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)

# A table that is wider than the text takes the largest size at which it fits. Scaling it would need graphicx.
_FIT = r"""\small\sbox0{\body}%
\ifdim\wd0>\linewidth \footnotesize\setlength{\tabcolsep}{4pt}\sbox0{\body}\fi
\ifdim\wd0>\linewidth \scriptsize\setlength{\tabcolsep}{3pt}\sbox0{\body}\fi
\ifdim\wd0>\linewidth \tiny\setlength{\tabcolsep}{2pt}\sbox0{\body}\fi
\makebox[\linewidth]{\usebox0}"""


def one_line(text: str) -> str:
    """Without the line breaks and control codes that an error message may bring."""
    plain = _TERMINAL_CODE.sub("", text)
    return "".join(" " if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char for char in plain)


def as_text(table: Table) -> str:
    caption = textwrap.fill(one_line(_caption(table, "Starred")), 120, break_long_words=False, break_on_hyphens=False)
    notes = [*(f"^{mark} {note}" for note, mark in table.notes.items()), *table.remarks]
    body = _laid_out(table, "simple", one_line, "*{}", "^{}")
    return "\n\n".join(filter(None, [caption, body, "\n".join(map(one_line, notes))])) + "\n"


def as_markdown(table: Table) -> str:
    table = _lettered(table)
    notes = [f"- <sup>{mark}</sup> {_markdown(note)}" for note, mark in table.notes.items()]
    notes += [f"- {_markdown(remark)}" for remark in table.remarks]
    body = _laid_out(table, "pipe", _markdown, "**{}**", "<sup>{}</sup>")
    return "\n\n".join(filter(None, [_markdown(_caption(table, "Bold")), body, "\n".join(notes)])) + "\n"


def as_latex(table: Table) -> str:
    """A `table` float for each page's worth of lines."""
    table = _lettered(table)
    signs = str.maketrans({"-": "$-$", "%": r"\%"})
    cells = _lines(table, _latex, r"\textbf{{{}}}", r"\textsuperscript{{{}}}", lambda text: text.translate(signs))
    lines = [" & ".join(line) + r" \\" for line in cells]
    pieces = [r"% Written by fastrnn.report. Needs \usepackage{booktabs}."]
    for number, page in enumerate(_pages(table.groups)):
        if number and number % _FLOATS_IN_WAITING == 0:
            pieces.append(r"\clearpage")
        caption = _latex(_caption(table, "Bold")) + " Continued." * bool(number)
        pieces.append(_float(table, caption, page, lines, [] if number else table.remarks))
    return "\n".join(pieces) + "\n"


def _lettered(table: Table) -> Table:
    """With letters for the numbers of its notes, since a raised number after a figure reads as an exponent."""
    words = ("".join(word) for length in itertools.count(1) for word in itertools.product(_NOTE_LETTERS, repeat=length))
    marks = {mark: next(words) if mark.isdigit() else mark for mark in table.notes.values()}
    columns = [
        replace(column, cells=[cell._replace(marks=[marks[mark] for mark in cell.marks]) for cell in column.cells])
        for column in table.columns
    ]
    return replace(table, columns=columns, notes={note: marks[mark] for note, mark in table.notes.items()})


def _caption(table: Table, emphasis: str) -> str:
    best = f" {emphasis}: the fastest verified runner of each case, with any whose interval overlaps its own."
    return table.caption + best * any(cell.is_best for column in table.columns for cell in column.cells)


def _laid_out(table: Table, style: str, escape: Callable[[str], str], bold: str, mark: str) -> str:
    headers = [escape(column.header) for column in table.columns]
    alignment = ["right" if column.to_right else "left" for column in table.columns]
    return tabulate(_lines(table, escape, bold, mark), headers, style, disable_numparse=True, colalign=alignment)


def _lines(
    table: Table, escape: Callable[[str], str], bold: str, mark: str, figure: Callable[[str], str] = str
) -> list[list[str]]:
    """`bold` and `mark` are formats for the best cells and for the keys to the notes."""
    lines: list[list[str]] = [[] for _ in table.columns[0].cells]
    for column in table.columns:
        for line, cell in zip(lines, column.cells, strict=True):
            text = (figure if column.is_figure else escape)(cell.text)
            text = bold.format(text) if cell.is_best else text
            line.append(text + mark.format(",".join(cell.marks)) if cell.marks else text)
    return lines


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)|[^ -~]|[#$%&_{}\\~^`|<>\"\[\]*]", lambda match: _command(match[0]), one_line(text))


def _command(char: str) -> str:
    if char == "-":
        return "-{}"  # Two in a row would become a dash.
    if char in _COMMANDS:
        return _COMMANDS[char]
    if char in _SYMBOLS:
        return rf"\ensuremath{{\{_SYMBOLS[char]}}}"
    letter, *accents = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return rf"\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"  # pdfLaTeX would stop at it, and other engines may drop it silently.


def _pages(groups: list[int]) -> list[list[list[int]]]:
    """Pages of groups of line numbers. A group is split only if it is longer than a page."""
    pages: list[list[list[int]]] = [[]]
    used = 0.0
    for _, members in itertools.groupby(range(len(groups)), groups.__getitem__):
        while group := list(itertools.islice(members, _LINES_A_PAGE)):
            if used and used + len(group) > _LINES_A_PAGE:
                pages.append([])
                used = 0
            pages[-1].append(group)
            used += len(group) + 0.5
    return pages


def _float(table: Table, caption: str, page: list[list[int]], lines: list[str], remarks: list[str]) -> str:
    alignment = "".join("r" if column.to_right else "l" for column in table.columns)
    headers = [_latex(column.header) for column in table.columns]
    header = " & ".join(headers)
    if len(headers) > _COLUMNS_AT_EASE and any(" " in text for text in headers):
        uppers, _, lowers = zip(*(text.rpartition(" ") for text in headers), strict=True)
        header = " \\\\\n".join([" & ".join(uppers), " & ".join(lowers)])
    if table.across:
        title, count = table.across
        rule = rf"\cmidrule(l){{{len(headers) - count + 1}-{len(headers)}}}"
        header = "& " * (len(headers) - count) + rf"\multicolumn{{{count}}}{{c}}{{{_latex(title)}}} \\ {rule} {header}"
    body = "\n\\addlinespace\n".join("\n".join(lines[line] for line in group) for group in page)
    used = {mark for column in table.columns for group in page for line in group for mark in column.cells[line].marks}
    notes = [(rf"\textsuperscript{{{mark}}}\,", note) for note, mark in table.notes.items() if mark in used]
    notes += [("", remark) for remark in remarks]
    parts = [r"\begin{table}[tbp]", r"\centering", rf"\caption{{{caption}}}", r"\smallskip"]
    parts += [rf"\def\body{{\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule", rf"{header} \\", r"\midrule"]
    parts += [body, r"\bottomrule", r"\end{tabular}}%", _FIT]
    if texts := [mark + _latex(textwrap.shorten(note, _LONGEST_NOTE, placeholder="…")) for mark, note in notes]:
        parts += [r"\par\smallskip\raggedright\footnotesize", "\\quad\n".join(texts)]
    return "\n".join([*parts, r"\end{table}"])
