"""Extraction of a patch set from a table of points in whole scans, one scan at a time."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct.candidates import POSITION_COLUMNS, detect_blobs, resample_lungs
from lungbook.ct.resample import PATCH_SIZE, extract_patches
from lungbook.ct.scan import Scan
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.cases import check_unique_mapping, read_cases
from lungbook.data.readers.conventions import CONVENTIONS, describe_convention_error, grade_points
from lungbook.data.readers.patch_array import MAX_VOXELS
from lungbook.data.readers.patch_files import check_patches
from lungbook.data.readers.scan_list import VOXEL_COLUMNS, ScanTable, Source
from lungbook.errors import InputError, raise_problems
from lungbook.utils.cache import cached

MAX_ROWS = MAX_VOXELS // PATCH_SIZE**3
NEGATIVES_PER_NODULE = 5
MIN_NEGATIVE_DISTANCE_MM = 20.0
INHERITED_COLUMNS = ["image", "patient", "split", "series"]
"""The columns that a sampled negative copies from the first row of its scan."""
RAS_TO_LPS = np.array([-1, -1, 1])


@dataclass
class ScanPatches:
    """The patches of one scan: those of the listed points, then any sampled negatives.

    Attributes:
        digest: the scan's digest.
        positions: the centres in LPS mm, shape (n, 3).
        patches: HU, shape (n, 32, 32, 32).
        outside: an error message for each listed point outside the scan, by its index.
        grades: from `grade_points`, for the listed points that are not labelled 0.
    """

    digest: str
    positions: np.ndarray
    patches: np.ndarray
    outside: dict[int, str]
    grades: np.ndarray


def read_scan_table(
    path: Path, origin: Origin, *, labelled: bool = True, skip_unusable: bool = False
) -> PatchSet:
    """Extract a 32 mm cube, at 1 mm spacing, around each point of a table.

    If every row is a nodule, negatives are sampled from each scan's other candidates. They are
    appended after the table's rows, with `reviewed` false.

    Args:
        path: a table with `image`, `patient`, `label`, and `x, y, z` in LPS mm or
            `slice, row, column`.
        origin: the provenance, which is kept only if all scans are downloaded ones.
        labelled: if false, a row may have no label, which is read as -1.
        skip_unusable: drop the rows of unreadable scans instead of raising.

    Returns:
        The patch set.

    Raises:
        InputError: with every problem that was found.
    """
    table = ScanTable(path, skip_unusable=skip_unusable)
    if len(table) > MAX_ROWS:
        raise InputError(
            f"{path} has {len(table):,} rows, over the limit of {MAX_ROWS:,}. Split it."
        )
    # LUNA16's annotations.csv lists only nodules, and has no label column.
    if labelled and "label" not in table.cells and "diameter_mm" in table:
        table.cells["label"] = "1"
    cases = read_cases(table, labelled=labelled)
    by_voxel = not all(axis in table for axis in POSITION_COLUMNS) and any(
        axis in table for axis in VOXEL_COLUMNS
    )
    columns = VOXEL_COLUMNS if by_voxel else POSITION_COLUMNS
    table.require_columns(*columns)
    points = pd.DataFrame({column: table.parse_numbers(column) for column in columns})
    add_negatives = labelled and bool((cases["label"] == 1).all())

    usable = points[table.sources.notna() & points.notna().all(axis=1)]
    groups = {group.index[0]: group for _, group in usable.groupby(table.sources, sort=False)}
    if not groups:
        raise InputError(*table.problems or [f"{path}: none of its scans can be used."])
    capacity = len(table) + add_negatives * NEGATIVES_PER_NODULE * len(usable)
    hu = np.zeros((capacity, *[PATCH_SIZE] * 3), np.int16)
    scan_digests = pd.Series(None, cases.index, object)
    negatives: list[pd.DataFrame] = []
    grades = [np.empty((0, len(CONVENTIONS)))]
    patch_count = len(table)
    extract = partial(_extract_scan_patches, by_voxel=by_voxel, add_negatives=add_negatives)
    jobs = {
        row: {"points": group.to_numpy(), "labels": cases["label"][group.index].to_numpy()}
        for row, group in groups.items()
    }
    for first_row, result in table.read_each(extract, jobs):
        rows = groups[first_row].index
        for index, problem in result.outside.items():
            table.add_problem(rows[index], problem)
        scan_digests[rows.delete(list(result.outside))] = result.digest
        grades.append(result.grades)
        hu[rows], negative_hu = np.split(result.patches, [len(rows)])
        points.loc[rows], negative_positions = np.split(result.positions, [len(rows)])
        hu[patch_count : patch_count + len(negative_hu)] = negative_hu
        patch_count += len(negative_hu)
        inherited = cases.loc[[first_row] * len(negative_hu)].filter(INHERITED_COLUMNS)
        negatives.append(
            inherited.assign(**dict(zip(POSITION_COLUMNS, negative_positions.T, strict=True)))
        )

    cases[POSITION_COLUMNS] = points.to_numpy()
    first_image = cases["image"].groupby(scan_digests).transform("first")
    fix = "That scan, or a copy of it, can belong to only one patient."
    check_unique_mapping(table, cases.assign(image=first_image), "image", "patient", fix)
    if cause := describe_convention_error(np.concatenate(grades), by_voxel):
        table.problems.insert(0, f"{path}: {cause}")  # First, as the cause of any outside points.
    if add_negatives and negatives:
        sampled = pd.concat(negatives).assign(label=0, reviewed=False)
        cases = pd.concat([cases.assign(reviewed=True), sampled])
    origin = replace(
        table.get_origin(origin), input_row_count=len(table) if add_negatives else None
    )
    cases = cases.drop(columns="spacing_row", errors="ignore").assign(spacing_xy=1.0, spacing_z=1.0)
    patches = PatchSet.of(hu[:patch_count], cases, origin)
    check_patches(table, patches.at_rows(scan_digests.dropna().index))
    raise_problems(table.problems)
    return patches[~np.isin(patches.rows, table.sources.index[table.sources.isna()])]


@cached
def _extract_scan_patches(
    source: Source, points: np.ndarray, labels: np.ndarray, by_voxel: bool, add_negatives: bool
) -> ScanPatches:
    scan = source.read()
    positions = scan.voxel_to_world(points) if by_voxel else points
    outside = {
        int(index): _describe_outside_point(scan, points[index], by_voxel)
        for index in np.flatnonzero(~scan.contains(positions))
    }
    grades = grade_points(scan, points[labels != 0], by_voxel)
    if add_negatives:
        positions = np.concatenate([positions, _sample_negatives(scan, positions, source)])
    patches = extract_patches(scan, positions)
    return ScanPatches(scan.compute_digest(), positions, patches, outside, grades)


def _describe_outside_point(scan: Scan, point: np.ndarray, by_voxel: bool) -> str:
    text = ", ".join(f"{value:g}" for value in point)
    if by_voxel:
        return f"slice, row, column = {text} is outside the scan's {scan.hu.shape}. Count from 0."
    if scan.contains(point * RAS_TO_LPS):
        return f"({text}) is outside the scan, but fits with x and y negated. Give LPS, not RAS."
    low, high = (", ".join(f"{value:.0f}" for value in corner) for corner in scan.get_bounds())
    return f"({text}) is outside the scan, which spans ({low}) to ({high}). Give LPS millimetres."


def _sample_negatives(scan: Scan, nodules: np.ndarray, source: Source) -> np.ndarray:
    lungs = source.segment_lungs(scan)
    positions = detect_blobs(resample_lungs(scan, lungs), lungs, 100)[POSITION_COLUMNS].to_numpy()
    distances = np.linalg.norm(positions[:, None] - nodules, axis=2)
    distant = positions[(distances > MIN_NEGATIVE_DISTANCE_MM).all(1)]
    return np.random.default_rng(0).permutation(distant)[: NEGATIVES_PER_NODULE * len(nodules)]
