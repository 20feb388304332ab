"""Figures with only the digits that their intervals support."""

import math

_FEWEST, _MOST = 2, 4  # significant digits


def figure(value: float, low: float, high: float) -> tuple[str, str]:
    """The value, up to the first digit of its interval's half width, and the interval, rounded outwards.

    NaN stands for what is missing.
    """
    if math.isnan(value):
        return "", ""
    leading = math.floor(math.log10(value))
    if math.isnan(low):
        return _written(value, _FEWEST - 1 - leading), ""
    uncertain = math.floor(math.log10((high - low) / 2) + 1e-9) if high > low else leading - _MOST
    decimals = min(max(-uncertain, _FEWEST - 1 - leading), _MOST - 1 - leading)
    # A lower end far below the value gets a digit of its own, rather than becoming 0.
    low_decimals = max(decimals, -math.floor(math.log10(low)))
    ends = _written(_floor(low, low_decimals), low_decimals), _written(-_floor(-high, decimals), decimals)
    return _written(value, decimals), f"[{ends[0]}, {ends[1]}]"


def percentages(change: float, low: float, high: float) -> tuple[str, str]:
    """The same for a change in percent, which may be zero or negative."""
    if math.isnan(change):
        return "", ""
    decimals = int(high - low < 2)
    value = f"{change:+z.{decimals}f}%"
    if math.isnan(low):
        return value, ""
    return value, f"[{_floor(low, decimals):+z.{decimals}f}, {-_floor(-high, decimals):+z.{decimals}f}]"


def _floor(value: float, decimals: int) -> float:
    scale = 10.0**decimals
    return math.floor(value * scale + 1e-9) / scale  # 0.29 · 100 is just below 29.


def _written(value: float, decimals: int) -> str:
    return f"{value:.{decimals}f}" if decimals >= 0 else f"{round(value, decimals):.0f}"
