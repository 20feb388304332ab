"""Tables as LaTeX that needs only booktabs, under any engine."""

import itertools
import re
import unicodedata

from .tables import Table
from .text import decorated, one_line

_LINES_A_PAGE = 36
_FLOATS_IN_WAITING = 10  # LaTeX stops when too many floats wait for a page.
_COLUMNS_AT_EASE = 7  # With more, headers take two lines.
_LONGEST_NOTE = 300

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


def as_latex(table: Table) -> str:
    """A `table` float for each page's worth of lines."""
    columns = [decorated(column, escaped, r"\textbf{{{}}}", r"\textsuperscript{{{}}}") for column in table.columns]
    for cells, column in zip(columns, table.columns, strict=True):
        if column.is_signed:
            cells[:] = [cell.replace("-", "$-$").replace("%", r"\%") for cell in cells]
    lines = [" & ".join(cells) + r" \\" for cells in zip(*columns, strict=True)]
    pieces = [r"% Written by fastrnn.report. Needs \usepackage{booktabs}."]
    for number, page in enumerate(_pages(table.groups)):
        if number and number % _FLOATS_IN_WAITING == 0:
            pieces.append(r"\clearpage")
        caption = escaped(table.caption_with("Bold")) + " Continued." * bool(number)
        pieces.append(_float(table, caption, page, lines, [] if number else table.remarks))
    return "\n".join(pieces) + "\n"


def escaped(text: str) -> str:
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
    headers = [escaped(column.header) for column in table.columns]
    header = " & ".join(headers)
    if len(headers) > _COLUMNS_AT_EASE and any(" " in text for text in headers):
        uppers, _, lowers = zip(*(text.rpartition(" ") for text in headers), strict=True)
        header = " \\\\\n".join([" & ".join(uppers), " & ".join(lowers)])
    body = "\n\\addlinespace\n".join("\n".join(lines[line] for line in group) for group in page)
    marked = [column.marks for column in table.columns if column.marks]
    used = {mark for marks in marked for group in page for line in group for mark in marks[line].split(",") if mark}
    notes = [
        rf"\textsuperscript{{{mark}}}\,{escaped(_shortened(table.notes[mark]))}"
        for mark in sorted(used, key=lambda mark: (mark.isdigit(), len(mark), mark))
    ]
    notes += [escaped(_shortened(remark)) for remark in remarks]
    parts = [r"\begin{table}[tbp]", r"\centering", rf"\caption{{{caption}}}", r"\smallskip"]
    parts += [rf"\def\body{{\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule", rf"{header} \\", r"\midrule"]
    parts += [body, r"\bottomrule", r"\end{tabular}}%", _FIT]
    if notes:
        parts += [r"\par\smallskip\raggedright\footnotesize", "\\quad\n".join(notes)]
    return "\n".join([*parts, r"\end{table}"])


def _shortened(note: str) -> str:
    return note if len(note) <= _LONGEST_NOTE else note[:_LONGEST_NOTE] + "…"
