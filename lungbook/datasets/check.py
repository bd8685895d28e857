"""`lungbook data check`: summarise an input and report all of its problems in one run."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.data.readers.cases import read_cases
from lungbook.data.readers.patch_files import read_origin
from lungbook.data.readers.scan_list import (
    TABLE_COLUMNS,
    VOXEL_COLUMNS,
    ScanTable,
    Source,
    is_table,
)
from lungbook.data.readers.tables import Table
from lungbook.data.splits import count_split_cases
from lungbook.datasets.cohorts import load_volumes
from lungbook.datasets.registry import find_patch_set_directory, load_nodules
from lungbook.errors import InputError


def check_input(path: Path, *, trust_orientation: bool = False) -> tuple[list[str], list[str]]:
    """Read an input, and collect its problems instead of raising them.

    Args:
        path: a patch set, a table of points, a table of scans, or one scan.
        trust_orientation: accept a scan whose anatomy contradicts the orientation in its header.

    Returns:
        The lines that summarise the input, and one line for each problem.
    """
    summary: list[str] = []
    problems: list[str] = []
    try:
        directory = find_patch_set_directory(path)
        if directory or (is_table(path) and _has_any_column(path, "label", "x", "slice")):
            with suppress(InputError):  # Loading the dataset raises the same problems again.
                summary += _describe_labels(path, directory)
            if directory or _has_any_column(path, *POSITION_COLUMNS, *VOXEL_COLUMNS):
                summary += _describe_patches(path)
            else:
                summary += _describe_cohort(path)
        elif is_table(path):
            table = ScanTable(path, trust_orientation=trust_orientation)
            jobs: dict[int, dict] = {row: {} for row in table.list_distinct_rows()}
            summary += dict(table.read_each(_describe_scan, jobs)).values()
            problems += table.problems
        else:
            summary.append(_describe_scan(Source(path, trust_orientation=trust_orientation)))
    except InputError as error:
        problems += error.problems
    return summary, problems


def _has_any_column(path: Path, *columns: str) -> bool:
    return bool(set(columns) & set(Table(path, TABLE_COLUMNS).cells))


def _describe_labels(path: Path, directory: Path | None) -> Iterator[str]:
    """Count the rows and patients of each class, in the table `path` or a patch set's index."""
    index_path = next(directory.glob("index.*"), directory / "index.csv") if directory else path
    class_count = len(read_origin(directory).classes) if directory else 2
    cases = read_cases(Table(index_path, TABLE_COLUMNS), classes=class_count)
    for label, rows in cases[cases["label"] >= 0].groupby("label"):
        yield f"label {label}: {len(rows)} rows from {rows['patient'].nunique()} patients"


def _describe_patches(path: Path) -> Iterator[str]:
    patches = load_nodules(path)
    yield f"{len(patches)} patches of shape {patches.pixels.shape[1:]}"
    yield patches.split().counts().to_string()


def _describe_cohort(path: Path) -> Iterator[str]:
    yield "The table has no position columns, so it is read as whole scans, for --volumes."
    cohort = load_volumes(path)
    yield count_split_cases(cohort.split(), "scans").to_string()
    for row, notes in cohort.index["lung_notes"].items():
        if notes:
            yield f"Note on data row {row}: {notes}"


def _describe_scan(source: Source) -> str:
    scan = source.read()
    slices, rows, columns = scan.hu.shape
    spacing = " x ".join(f"{step:.3g}" for step in scan.spacing[::-1])
    lungs = source.segment_lungs(scan)
    size = f"{columns} x {rows} x {slices} voxels of {spacing} mm, {lungs.litres:.1f} l of lung"
    return "\n  Note: ".join([f"{source.path}: {size}", *scan.metadata.notes, *lungs.notes])
