"""LUNA16's whole scans, by subset, and its tables."""

import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import pandas as pd

from lungbook.data.readers.tables import write_table
from lungbook.datasets.manifests import Manifest
from lungbook.datasets.sources import lidc
from lungbook.utils.choices import check_choice
from lungbook.utils.download import download_parts, make_corruption_error
from lungbook.utils.files import write_atomically
from lungbook.utils.progress import track_progress

COLUMNS = {"seriesuid": "series", "coordX": "x", "coordY": "y", "coordZ": "z", "class": "label"}
"""LUNA16's column names, mapped to lungbook's."""
TABLE_FILES = ["candidates.csv", "annotations.csv", "evaluationScript.zip"]
NEGATIVES_PER_SCAN = 8
"""About five negatives for each nodule. All 550,000 would take 36 GB as patches."""


def download_scans(manifest: Manifest, parts: Sequence[str]) -> list[str]:
    """Download the tables, then download and extract some subsets.

    Args:
        manifest: the manifest of `luna16`.
        parts: subset names, such as `subset0`. An empty sequence selects all subsets.

    Returns:
        The error message of each failed subset.
    """
    subsets = [name.removesuffix(".zip") for name in manifest.files if name.startswith("subset")]
    requested = {check_choice("part", part, subsets) for part in parts or subsets}
    for name in TABLE_FILES:  # Fail early: the scans are unusable without these small files.
        manifest.fetch_file(name)
    missing = [subset for subset in requested if not (manifest.scan_directory / subset).exists()]
    return download_parts(partial(_download_subset, manifest), missing, "subsets")


def build_tables(manifest: Manifest, output_directory: Path, parts: Sequence[str] | None) -> int:
    """Write `nodules.csv`, `annotations.csv` and `annotations_excluded.csv`.

    `nodules.csv` has every positive candidate, and `NEGATIVES_PER_SCAN` sampled negatives.

    Args:
        manifest: the manifest of `luna16`.
        output_directory: the directory of the tables.
        parts: unused, because `nodules.csv` covers every downloaded scan.

    Returns:
        The number of downloaded scans.
    """
    header_paths = manifest.scan_directory.glob("subset*/**/[!.]*.mhd")
    images = {path.stem: manifest.get_relative_path(path) for path in header_paths}
    candidates = load_candidates(manifest)
    candidates = candidates.assign(image=candidates["series"].map(images)).dropna(subset="image")
    shuffled = candidates.sample(frac=1, random_state=0)
    rank = shuffled.groupby(["series", "label"]).cumcount()
    selected = shuffled[(shuffled["label"] == 1) | (rank < NEGATIVES_PER_SCAN)].sort_index()
    columns = ["image", "patient", "series", "label", "x", "y", "z"]
    write_table(selected[columns], output_directory / "nodules.csv")
    shutil.copy(manifest.fetch_file("annotations.csv"), output_directory)
    (output_directory / "annotations_excluded.csv").write_bytes(read_excluded_findings(manifest))
    return len(images)


def load_candidates(manifest: Manifest) -> pd.DataFrame:
    """Download and validate LUNA16's candidates.

    Args:
        manifest: a manifest that lists `candidates.csv`.

    Returns:
        `series`, `x`, `y`, `z` (LPS, in mm) and `label`, and the columns of `lidc.load_scans`.
    """
    path = manifest.fetch_file("candidates.csv")
    try:
        table = pd.read_csv(path, usecols=list(COLUMNS)).dropna().rename(columns=COLUMNS)
    except ValueError:
        raise make_corruption_error(path, "it is not LUNA16's table") from None
    expected_count = manifest.files["candidates.csv"].get("rows")
    if expected_count and len(table) != expected_count:
        raise make_corruption_error(path, f"it has {len(table):,} rows, not {expected_count:,}")
    return table.join(lidc.load_scans(), on="series")


def read_excluded_findings(manifest: Manifest) -> bytes:
    """Download the findings that LUNA16 counts as neither true nor false positives.

    Args:
        manifest: a manifest that lists `evaluationScript.zip`.

    Returns:
        The content of `annotations_excluded.csv`.
    """
    with open_archive(manifest.fetch_file("evaluationScript.zip")) as archive:
        name = next(n for n in archive.namelist() if n.endswith("/annotations_excluded.csv"))
        return archive.read(name)


@contextmanager
def open_archive(path: Path) -> Iterator[ZipFile]:
    """Open a downloaded ZIP file, and report corruption as a `DownloadError`.

    Args:
        path: the ZIP file.

    Yields:
        The archive. Reading a member verifies its CRC.
    """
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error) as error:
        raise make_corruption_error(path, str(error)) from None


def _download_subset(manifest: Manifest, subset: str) -> None:
    """Download and extract a subset, then delete its archive unless it existed before the call."""
    already_existed = (manifest.originals_directory / f"{subset}.zip").exists()
    archive_path, target = manifest.fetch_file(f"{subset}.zip"), manifest.scan_directory / subset
    with open_archive(archive_path) as archive, write_atomically(target) as temporary_path:
        archive.extractall(temporary_path, track_progress(archive.namelist(), f"unzip {subset}"))
    if not already_existed:
        archive_path.unlink()
