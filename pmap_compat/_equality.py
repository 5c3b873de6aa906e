"""Whether values, or an array's rows, are exactly equal. NaN equals NaN, and -0.0 equals 0.0."""

from __future__ import annotations

import numpy as np


def equal_elements(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    if one.dtype.kind == "c":
        return equal_elements(one.real, other.real) & equal_elements(one.imag, other.imag)
    return np.asarray((one == other) | ((one != one) & (other != other)))


def odd_row(rows: np.ndarray) -> int | None:
    """The first row that differs from row 0.

    Rounding treats all rows alike, so rows that a program keeps equal need no tolerance.
    """
    numbers = range(1, len(rows) if rows.ndim and rows.itemsize else 0)  # A float0 has no bytes.
    return next((i for i in numbers if not equal_elements(rows[0, ...], rows[i, ...]).all()), None)
