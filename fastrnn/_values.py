"""Reads the value of a flag or an option. Each function raises ValueError with what it expected."""

import difflib
from collections.abc import Iterable


def parse_bool(text: str) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if text.lower() not in words:
        raise ValueError("expected true or false")
    return words[text.lower()]


def parse_count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"expected a whole number of at least {least}")
    if int(text) >= 2**63:
        raise ValueError("expected a number below 2^63")
    return int(text)


def parse_positive(text: str) -> float:
    """A decimal or a fraction, such as 1/16."""
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = 0
    if not 0 < value < float("inf"):
        raise ValueError("expected a number above 0")
    return value


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    return f"unknown {kind} {name!r}{nearest_hint(name, known)}"


def nearest_hint(name: str, known: Iterable[str]) -> str:
    by_folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f"; the nearest is {by_folded[nearest[0]]!r}" if nearest else ""
