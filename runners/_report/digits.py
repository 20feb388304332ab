"""Figures with only the digits that their intervals support. Each takes rows of value, low and high, NaN if missing."""

import numpy as np

_FEWEST, _MOST = 2, 4  # significant digits


def figures(rows: np.ndarray) -> tuple[list[str], list[str]]:
    """The values, up to the first digit of their interval's half width, and the intervals, rounded outwards."""
    value, low, high = rows.T
    leading = _leading_place(value)
    supported = np.where(np.isnan(low), -np.inf, -_leading_place((high - low) / 2))
    decimals = np.clip(supported, _FEWEST - 1 - leading, _MOST - 1 - leading)
    # A lower end far below the value gets a digit of its own, rather than becoming 0.
    low_decimals = np.fmax(decimals, -_leading_place(low))
    rounded = np.where(decimals < 0, _floor(value + 0.5 * 10**-decimals, decimals), value)
    return _written(rounded, decimals), _intervals(low, high, low_decimals, decimals)


def percentages(rows: np.ndarray) -> tuple[list[str], list[str]]:
    """The same for changes in percent, which may be zero or negative."""
    change, low, high = rows.T
    decimals = (high - low < 2).astype(float)
    return [text and f"{text}%" for text in _written(change, decimals, "+z")], _intervals(
        low, high, decimals, decimals, "+z"
    )


def _intervals(
    low: np.ndarray, high: np.ndarray, low_decimals: np.ndarray, high_decimals: np.ndarray, sign: str = ""
) -> list[str]:
    lows = _written(_floor(low, low_decimals), low_decimals, sign)
    highs = _written(-_floor(-high, high_decimals), high_decimals, sign)
    return [start and f"[{start}, {end}]" for start, end in zip(lows, highs, strict=True)]


def _leading_place(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.floor(np.log10(values) + 1e-9)


def _floor(values: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    scale = 10**decimals
    return np.floor(values * scale + 1e-9) / scale  # 0.29 · 100 is just below 29.


def _written(values: np.ndarray, decimals: np.ndarray, sign: str = "") -> list[str]:
    texts = np.full(len(values), "", object)
    is_given = ~np.isnan(values) & ~np.isnan(decimals)
    for count in np.unique(decimals[is_given]):
        alike = is_given & (decimals == count)
        texts[alike] = list(map(f"{{:{sign}.{max(int(count), 0)}f}}".format, values[alike].tolist()))
    return texts.tolist()
