"""Two small sets of whole LIDC-IDRI scans, which a parameter can select by name."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from lungbook.data.origin import Origin
from lungbook.data.readers.tables import format_csv
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import lidc
from lungbook.utils.files import write_text

TEN_SCANS, TEST_SCANS = "ten-lidc-scans", "lidc-test-scans"
# fmt: off
PATIENT_NUMBERS = {
    TEN_SCANS: tuple(range(1, 11)),
    TEST_SCANS: (
        17, 23, 24, 75, 120, 144, 153, 222, 265, 269, 769, 782, 840, 841, 843, 847, 851, 868, 875,
        1004, 1009,
    ),
}
# fmt: on
"""The shipped networks were developed with the first set, and are tested on the second."""


def resolve_scan_parameter(scan: str | Path) -> str | Path:
    """Resolve the name of a set to a table of its scans, and download them if necessary.

    Args:
        scan: a path, or a key of `PATIENT_NUMBERS`.

    Returns:
        The table's path, or `scan` unchanged if it is not such a name.
    """
    if scan not in PATIENT_NUMBERS:
        return scan
    manifest, scans = load_manifest("lidc-idri"), _list_scans(str(scan))
    table_path = manifest.directory / f"{scan}.csv"
    directories = [manifest.scan_directory / uid for uid in scans.index]
    if not all(path.exists() for path in [table_path, *directories]):
        download_dataset(manifest.name, list(scans["patient"]))
        images = list(map(manifest.get_relative_path, directories))
        table = pd.DataFrame({"image": images, "patient": scans["patient"]})
        write_text(table_path, format_csv(table))
    return table_path


def load_reference_standard(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load LUNA16's reference standard for a set of scans.

    Args:
        name: a key of `PATIENT_NUMBERS`.

    Returns:
        The tables of `luna16_3d.load_reference_tables`, with LIDC's `texture` for each nodule.
    """
    # Imported here, so that the publisher does not load torch.
    from lungbook.datasets.sources import luna16_3d, luna16_cubes

    nodules, excluded = luna16_3d.load_reference_tables(load_manifest("luna16-3d"))
    nodules = nodules.join(_list_scans(name)["spacing_xy"], on="series", how="inner")
    ratings = luna16_cubes.load_ratings(nodules.assign(direction=1))
    return nodules.assign(texture=ratings["texture"]), excluded


def _list_scans(name: str) -> pd.DataFrame:
    scans = lidc.load_scans()
    is_listed = scans["patient"].isin(map(lidc.format_patient, PATIENT_NUMBERS[name]))
    return scans[is_listed].sort_values("patient")


def get_scan_origin(scan: str | Path, left_out: int) -> Origin:
    """Determine the provenance of the scans that a parameter selects.

    Args:
        scan: a path, or a key of `PATIENT_NUMBERS`.
        left_out: the number of scans that were skipped as unusable.

    Returns:
        LIDC-IDRI's origin for such a name. Any path is treated as the user's private data.
    """
    if scan not in PATIENT_NUMBERS:
        return Origin("your scan", left_out=left_out)
    return replace(load_manifest("lidc-idri").origin, name=str(scan), left_out=left_out)
