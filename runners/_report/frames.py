"""Small questions about a result frame."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from .._core.columns import RESULT


def environment_columns(frame: pd.DataFrame) -> list[str]:
    """Whatever follows the result columns. The report's own working columns start with an underscore."""
    return [name for name in frame.columns if name not in RESULT and not name.startswith("_")]


def group_numbers(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Rows that agree in `columns` get the same number. They count up in order of appearance."""
    if not columns:
        return np.zeros(len(frame), int)
    return frame.groupby(list(dict.fromkeys(columns)), dropna=False, sort=False).ngroup().to_numpy()


def texts(cells: pd.Series) -> list[str]:
    """A column as it is shown, with "" for an empty cell."""
    codes, distinct = pd.factorize(cells)
    shown = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in distinct]
    return np.array([*shown, ""], object)[codes].tolist()


def distinct_texts(cells: pd.Series) -> list[str]:
    return [text for text in texts(cells.drop_duplicates()) if text]
