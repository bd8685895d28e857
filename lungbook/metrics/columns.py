"""Validation of users' scores, and their alignment with the cases."""

from typing import Any

import numpy as np
import pandas as pd

from lungbook.data.numbers import parse_numbers
from lungbook.errors import InputError


def align_scores(name: str, scores: Any, rows: np.ndarray) -> np.ndarray:
    """Convert one model's scores to an array in the order of the cases.

    Args:
        name: the model's name in error messages.
        scores: a list, array, tensor or Series, shape (cases,) or (cases, 1). A Series that is
            indexed by `rows` is aligned by its index; anything else is taken by position.
        rows: each case's row in the input, shape (cases,).

    Returns:
        The scores, shape (cases,).
    """
    if hasattr(scores, "detach"):  # A tensor may be on a GPU, need gradients, or be bfloat16.
        scores = scores.detach().cpu().double()
    try:
        values = np.asarray(scores)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(
            f"The scores {name!r} are not one array. If they are batches, concatenate them."
        ) from None
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"The scores {name!r} have shape {values.shape}, but there are {len(rows)} cases. "
            "Give one number for each case, in their order."
        )
    values = values.ravel()
    if not isinstance(scores, pd.Series | pd.DataFrame):
        return values
    index = scores.index
    if list(index) == list(rows) or set(index) != set(rows) or not index.is_unique:
        return values
    if list(index) == list(range(len(rows))):
        raise InputError(
            f"The scores {name!r} are numbered from 0, which could mean the cases' order or their "
            "rows, and here those differ. Give an array in the cases' order."
        )
    return values[index.get_indexer(rows)]


def parse_scores(scores: pd.Series) -> pd.Series:
    """Convert one model's scores to finite floats.

    Args:
        scores: numbers, or a table's column as text, with decimal points or commas.

    Returns:
        A float for each row, on the same index.
    """
    if scores.dtype == np.float64 and np.isfinite(scores.to_numpy()).all():
        return scores  # Fast path: parsing takes longer than most estimates.
    values, fixes = parse_numbers(scores)
    invalid = scores[values.isna()]
    if len(invalid):
        row, cell = invalid.index[0], str(invalid.iloc[0]).strip() or "empty"
        raise InputError(
            f"The score {scores.name!r} of row {row} is {cell} ({len(invalid)} of {len(scores)} "
            f"scores are invalid). {fixes[row]} Or exclude those cases."
        )
    return values
