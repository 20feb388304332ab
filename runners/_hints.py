"""The message for a mistyped name."""

import difflib
from collections.abc import Iterable


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    return f"unknown {kind} {name!r}{nearest_hint(name, known)}"


def nearest_hint(name: str, known: Iterable[str]) -> str:
    by_folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f"; the nearest is {by_folded[nearest[0]]!r}" if nearest else ""
