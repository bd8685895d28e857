"""The package's number parser for table columns, which are read as text."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from lungbook.data.readers.table_files import FULL_WIDTH_TO_ASCII

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan")
DECIMAL = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
# With both marks, as in 1,234.5 and 1.234,5, the first one groups digits. So does a space.
GROUP_SEPARATOR = "(?<=[0-9])(,(?=[0-9]{3}[.])|[.](?=[0-9]{3},)|[ \xa0\u2009\u202f](?=[0-9]{3}))"
AMBIGUITY_FIX = (
    "That is ambiguous in a column with both points and commas. Use one decimal mark and no "
    "thousands separator."
)


class ParsedNumbers(NamedTuple):
    """The result of `parse_numbers`.

    Attributes:
        values: a float for each row; NaN where the cell is empty or invalid.
        fixes: for each invalid row, a sentence that says how to correct it.
    """

    values: pd.Series
    fixes: dict[Any, str]


def parse_numbers(
    cells: pd.Series, *, within: tuple[float, float] = (-np.inf, np.inf), optional: bool = False
) -> ParsedNumbers:
    """Convert a column to finite floats, with a decimal point or a decimal comma.

    Args:
        cells: text or numbers.
        within: the minimum and the maximum of a valid value.
        optional: whether an empty cell, or one of `MISSING_VALUES` in any case, is valid.

    Returns:
        The values and the fixes, both by the index of `cells`.
    """
    if is_numeric_dtype(cells):
        values, is_empty = cells.astype(float), cells.isna()
        is_ambiguous = pd.Series(False, cells.index)
    else:
        text = cells.astype(object).where(cells.notna(), "").map(str).astype(object).str.strip()
        text = text.str.translate(FULL_WIDTH_TO_ASCII).str.replace("\N{MINUS SIGN}", "-")
        text = text.str.replace(GROUP_SEPARATOR, "", regex=True)
        is_empty, is_ambiguous = text.str.lower().isin(MISSING_VALUES), _find_ambiguous_cells(text)
        text = text.str.replace(",", ".")
        # Unlike pd.to_numeric, astype rounds correctly, so a float survives a round trip.
        values = text.where(text.str.fullmatch(DECIMAL)).astype(float)
    is_valid = np.isfinite(values) & values.between(*within) & ~is_ambiguous
    fixes = pd.Series("Give a number.", cells.index)
    fixes = fixes.mask(np.isfinite(values), f"Give a number from {within[0]:g} to {within[1]:g}.")
    fixes = fixes.mask(is_ambiguous, AMBIGUITY_FIX)[~is_valid & ~(is_empty & optional)]
    return ParsedNumbers(values.where(is_valid), fixes.to_dict())


def _find_ambiguous_cells(text: pd.Series) -> pd.Series:
    """In a column with both marks, 1,250 and 1.250 can each mean 1.25 or 1250."""
    has_both_marks = text.str.contains(",").any() and text.str.contains(".", regex=False).any()
    return text.str.fullmatch(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}") & bool(has_both_marks)
