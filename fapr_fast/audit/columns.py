"""The per-case columns that every analysis takes."""

from collections.abc import Hashable, Iterable, Sized

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Groups = Iterable[Hashable] | None


def flags(values: ArrayLike, name: str) -> NDArray[np.bool_]:
    array = np.asarray(values)
    if array.ndim != 1 or not (array.dtype == bool or np.isin(array, (0, 1)).all()):
        raise ValueError(f"{name} must hold true or false for each case")
    return array.astype(bool)


def numbers(values: ArrayLike, name: str) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold a finite number for each case")
    return array


def case_count(*columns: Sized) -> int:
    lengths = {len(column) for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"every column needs one value for each case, and one case at least: got {sorted(lengths)}")
    return lengths.pop()


def members(labels: ArrayLike) -> dict[str, NDArray[np.bool_]]:
    """Which cases bear each label, with the labels as text and in order."""
    codes, names = pd.factorize(pd.Series(labels, dtype=object).map(str), sort=True)
    return {name: codes == code for code, name in enumerate(names)}


def share(part: float, whole: float) -> float:
    """NaN where there is nothing to take a share of."""
    return float(part / whole) if whole else float("nan")
