"""Inter-reader agreement in LIDC-IDRI, and its nodules in patient coordinates."""

from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.data.numbers import parse_numbers
from lungbook.data.readers.tables import Table
from lungbook.errors import InputError
from lungbook.metrics import Estimate, mean
from lungbook.metrics.bootstrap import estimate_by_bootstrap
from lungbook.metrics.estimate import Sample
from lungbook.metrics.samples import count_event_patients, has_enough_patients
from lungbook.screening.froc import compute_hit_matrix


def estimate_reader_agreement(annotations: pd.DataFrame, rating: str) -> dict[str, Estimate]:
    """Estimate the agreement of a rating over all pairs of readers of the same nodule.

    LIDC-IDRI does not identify its readers, so the intraclass correlation is the pairwise form.

    Args:
        annotations: A row for each reader's annotation, with `nodule`, `patient` and the rating.
        rating: The rating's column.

    Returns:
        The estimates `same_rating` and `intraclass_correlation`.
    """
    ratings = annotations[["nodule", "patient", rating]].reset_index(drop=True).reset_index()
    pairs = ratings.merge(ratings, on=["nodule", "patient"]).query("index_x < index_y")
    first, second = (pairs[f"{rating}_{side}"].to_numpy(float) for side in "xy")
    patient = pairs["patient"].to_numpy()
    moments = np.column_stack([first + second, first**2 + second**2, 2 * first * second]) / 2

    def compute_correlation(weights: np.ndarray) -> np.ndarray:
        mean_rating, mean_square, mean_product = (weights @ moments).T / weights.sum(1)
        return (mean_product - mean_rating**2) / (mean_square - mean_rating**2)

    event_count = count_event_patients(first - second, patient)
    sample = Sample(compute_correlation, patient, has_enough_patients(patient), event_count)
    return {
        "same_rating": mean(first == second, patient),
        "intraclass_correlation": estimate_by_bootstrap(sample),
    }


def locate_nodules(nodules: pd.DataFrame, geometry: str | Path) -> pd.DataFrame:
    """Convert nodule centres from pixel indices to patient coordinates.

    Args:
        nodules: A table with `series`, `column`, `row` and `spacing_xy` in mm.
        geometry: A table with `series`, and each scan's `origin` (3 numbers) and `direction`
            (9 numbers) as in a MetaImage header.

    Returns:
        The nodules whose series is in `geometry`, with `x` and `y` in LPS mm.
    """
    table = Table(Path(geometry).expanduser(), ["series", "origin", "direction"])
    table.require_columns("series", "origin", "direction")
    origin = _parse_vectors(table, "origin", 3)
    direction = _parse_vectors(table, "direction", 9).reshape(-1, 3, 3)
    row_by_series = pd.Series(range(len(table)), table.cells["series"]).groupby(level=0).first()
    nodules = nodules[nodules["series"].isin(row_by_series.index)]
    rows = row_by_series[nodules["series"]].to_numpy()
    in_plane = nodules[["column", "row"]].mul(nodules["spacing_xy"], axis=0).to_numpy()
    x, y = (origin[rows, :2] + np.einsum("nij,nj->ni", direction[rows, :2, :2], in_plane)).T
    return nodules.assign(x=x, y=y)


def _parse_vectors(table: Table, column: str, length: int) -> np.ndarray:
    """Parse a column whose cells each hold `length` numbers, separated by spaces."""
    tokens = table.cells[column].str.split()
    values, problems = parse_numbers(tokens.explode(ignore_index=True))
    if problems or (tokens.map(len) != length).any():
        raise InputError(
            f"{table.path}: each {column} must be {length} numbers, separated by spaces."
        )
    return values.to_numpy().reshape(-1, length)


def match_nodules(points: pd.DataFrame, nodules: pd.DataFrame) -> pd.Series:
    """Match each point to the nodule that contains it; of several, the one with most readers.

    Args:
        points: A table with `series`, and `x, y, z` in LPS mm.
        nodules: A table with those columns, `readers` and `diameter_mm`, which is floored at 5.

    Returns:
        For each point, the nodule's index label, or NaN.
    """
    nodules = nodules.assign(diameter_mm=nodules["diameter_mm"].clip(5))
    nodules = nodules.sort_values("readers", ascending=False, kind="stable")
    nodules_by_series = dict(list(nodules.groupby("series")))
    matches = pd.Series(np.nan, points.index)
    for series, scan_points in points.groupby("series"):
        if (scan_nodules := nodules_by_series.get(series)) is not None:
            hits = compute_hit_matrix(scan_points, scan_nodules)
            is_matched = hits.any(1)
            matches[scan_points.index[is_matched]] = scan_nodules.index[hits.argmax(1)[is_matched]]
    return matches


def get_matched_ratings(cases: pd.DataFrame, nodules: pd.DataFrame) -> pd.DataFrame:
    """Look up the ratings of the nodule that contains each case.

    Args:
        cases: A table with `series`, and `x, y, z` in LPS mm.
        nodules: The result of `locate_nodules`.

    Returns:
        `readers` and the mean `subtlety`, with the index of `cases`. NaN where no nodule matches.
    """
    if not {"series", *POSITION_COLUMNS} <= set(cases):
        raise InputError("To use `geometry`, the patches need the columns series, x, y and z.")
    ratings = nodules[["readers", "subtlety"]].reindex(match_nodules(cases, nodules))
    return ratings.set_axis(cases.index)
