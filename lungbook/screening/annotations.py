"""Reference nodules for a set of scans, validated so that none is silently ignored."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.datasets.sources import lidc
from lungbook.errors import InputError
from lungbook.screening.froc import read_nodule_table

MIN_PUBLIC_SERIES = 500
"""A table that covers this many LIDC-IDRI scans is a public list, such as LUNA16's."""
TOLERANCE_MM = 10.0


def read_annotations(path: str | Path, bounds: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Read a table in LUNA16's layout, and check every row against the scans.

    A complete public list may name other LIDC-IDRI scans, if all of `bounds` are LIDC-IDRI's too.

    Args:
        path: A table with `seriesuid` or `series`, `x, y, z` in LPS mm, and `diameter_mm`.
        bounds: For each scan's name, its minimum and maximum LPS coordinates, shape (2, 3).

    Returns:
        The rows for these scans, as `series, x, y, z, diameter_mm`.

    Raises:
        InputError: If a row names no scan, or lies outside its scan.
    """
    table = read_nodule_table(path)
    series = set(table["series"])
    if len(series) >= MIN_PUBLIC_SERIES and series | set(bounds) <= set(lidc.load_scans().index):
        table = table[table["series"].isin(list(bounds))]
    problems = []
    for row, name, *point in table[["series", *POSITION_COLUMNS]].itertuples():
        if name not in bounds:
            problems.append(
                f"{path}, data row {row}: series {name!r} matches none of the {len(bounds)} "
                f"scan(s) that were read, such as {next(iter(bounds))!r}. Give the DICOM series "
                "UID or the file name without its extension, or delete the row."
            )
        elif np.abs(np.clip(point, *bounds[name]) - point).max() > TOLERANCE_MM:
            low, high = bounds[name].round().astype(int).tolist()
            problems.append(
                f"{path}, data row {row}: {point} is outside its scan, which spans {low} to "
                f"{high}. Give LPS millimetres; for RAS, negate x and y."
            )
    if problems:
        remainder = f" {len(problems) - 1} more row(s) are invalid." if problems[1:] else ""
        raise InputError(problems[0] + remainder)
    return table
