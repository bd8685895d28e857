"""The National Lung Screening Trial (NLST), labelled and split as Braman et al. describe."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.data.readers.tables import write_table
from lungbook.datasets.manifests import Manifest
from lungbook.datasets.sources import idc
from lungbook.errors import InputError

EMPHYSEMA_CODE = 59
"""The value of `sct_ab_desc` in NLST's table of abnormalities."""
PARTICIPANT_COUNTS = {1: 2789, 0: 3859}
"""The size of the paper's cohort, by label."""
TEST_COUNTS = {1: 578, 0: 1585}
"""The size of the paper's test set, by label."""
VALIDATION_FRACTION = 1319 / (1319 + 3166)
"""The paper's validation set, as a fraction of the participants outside the test set."""
MIN_SLICES = 60
NOT_DOWNLOADED = "not downloaded"
SOFT_KERNEL_PATTERN = "STANDARD|B30f|B31f|B35f|A|B|C|FC01|FC02|FC10"


def download_scans(manifest: Manifest, participant_count: int | None) -> list[str]:
    """Select a cohort and download its scans.

    Args:
        manifest: the manifest of `nlst`.
        participant_count: the size of the cohort, at least 10. None selects the paper's 6,648.

    Returns:
        The error message of each failed download.
    """
    if participant_count is not None and participant_count < 10:
        raise InputError(f"--participants must be >= 10 to allow a split, got {participant_count}.")
    return idc.download_series(manifest, _load_cohort_series(manifest, participant_count))


def build_tables(manifest: Manifest, output_directory: Path, participant_count: int | None) -> int:
    """Write `scans.csv` with the cohort's downloaded scans, and `left_out.csv` with the others.

    Args:
        manifest: the manifest of `nlst`.
        output_directory: the directory of the tables.
        participant_count: as for `download_scans`.

    Returns:
        The number of scans in `scans.csv`.
    """
    series = _load_cohort_series(manifest, participant_count)
    is_missing = (series["exclusion_reason"] == "") & ~idc.is_downloaded(manifest, series)
    series.loc[is_missing, "exclusion_reason"] = NOT_DOWNLOADED
    scans = idc.select_usable_scans(manifest, series, output_directory)
    columns = ["image", "patient", "label", "split", "series", "year"]
    write_table(scans[columns], output_directory / "scans.csv")
    return len(scans)


def count_missing_scans(manifest: Manifest) -> int:
    """Count the cohort's usable scans that are not downloaded.

    Args:
        manifest: the manifest of `nlst`.

    Returns:
        Their number in the installed `left_out.csv`.
    """
    return int(pd.read_csv(manifest.directory / "left_out.csv")["reason"].eq(NOT_DOWNLOADED).sum())


def select_diagnostic_series(series: pd.DataFrame) -> pd.DataFrame:
    """Select one original axial series for each participant and screening year.

    The order of preference is: usable, a soft kernel, the most slices. A year with only unusable
    series keeps a row, so that no participant's split depends on another's exclusion.

    Args:
        series: a series table, as `idc` describes it, with `exclusion_reason`.

    Returns:
        The selected rows, with `year` (0 to 2), and the booleans `usable` and `soft`.
    """
    # The first fields are: year, image type, manufacturer, model, kernel, field of view, thickness.
    fields = series["SeriesDescription"].fillna("").str.split(",")
    series = series.assign(
        year=pd.to_datetime(series["StudyDate"]).dt.year - 1999,
        usable=series["exclusion_reason"] == "",
        soft=fields.str[4].fillna("").str.fullmatch(SOFT_KERNEL_PATTERN),
    )[(fields.str[1] == "OPA") & (series["instanceCount"] >= MIN_SLICES)]
    by_preference = series.sort_values(["usable", "soft", "instanceCount", "SeriesInstanceUID"])
    return by_preference.drop_duplicates(["PatientID", "year"], keep="last")


def select_cohort(
    series: pd.DataFrame, findings: pd.DataFrame, participant_count: int | None
) -> pd.DataFrame:
    """Label the scans, sample participants in the paper's class ratio, and split by participant.

    A scan is positive if emphysema was reported in its year, and negative if it was reported in no
    year of that participant. Other scans are dropped. A test participant contributes one scan.

    Args:
        series: the result of `select_diagnostic_series`.
        findings: NLST's table of abnormalities, `nlst_ctab`.
        participant_count: the size of the cohort, or None for the paper's. A larger cohort contains
            every smaller one, with the same splits.

    Returns:
        The selected rows of `series`, with `label` and `split`.
    """
    codes = findings[["pid", "study_yr", "sct_ab_desc"]].apply(pd.to_numeric, errors="coerce")
    reports = codes[codes["sct_ab_desc"] == EMPHYSEMA_CODE]
    participant_ids = series["PatientID"].astype(int)
    is_positive = pd.MultiIndex.from_arrays([participant_ids, series["year"]]).isin(
        list(zip(reports["pid"], reports["study_yr"], strict=True))
    )
    is_negative = ~participant_ids.isin(reports["pid"])
    scans = series.assign(label=is_positive * 1)[is_positive | is_negative]

    full_count = sum(PARTICIPANT_COUNTS.values())
    fraction = 1 if participant_count is None else participant_count / full_count
    splits: dict[str, str] = {}
    for label, count in PARTICIPANT_COUNTS.items():
        participants = sorted(set(scans["PatientID"][scans["label"] == label]), key=_hash_id)
        # The golden-ratio sequence has low discrepancy: every prefix has the split's proportions.
        quantiles = np.arange(len(participants)) * 0.6180339887 % 1
        test_fraction = TEST_COUNTS[label] / count
        bin_edges = [test_fraction, 1 - (1 - test_fraction) * VALIDATION_FRACTION]
        names = np.array(["test", "train", "val"])[np.digitize(quantiles, bin_edges)]
        splits |= dict(zip(participants[: round(fraction * count)], names.tolist(), strict=False))
    scans = scans.assign(split=scans["PatientID"].map(splits)).dropna(subset="split")
    scans = scans.assign(sort_key=scans["SeriesInstanceUID"].map(_hash_id))
    scans = scans.sort_values(["usable", "sort_key"], ascending=[False, True])
    is_extra_test_scan = (scans["split"] == "test") & scans.duplicated("PatientID")
    return scans[~is_extra_test_scan].sort_values(["PatientID", "year"])


def _load_cohort_series(manifest: Manifest, participant_count: int | None) -> pd.DataFrame:
    series = idc.load_ct_series("nlst")
    is_regular = series["SeriesInstanceUID"].isin(idc.load_regular_series_uids(manifest))
    reasons = {True: "", False: "not an evenly spaced volume, by IDC's test"}
    series["exclusion_reason"] = is_regular.map(reasons)
    findings = idc.load_clinical_table(manifest, "nlst_ctab")
    return select_cohort(select_diagnostic_series(series), findings, participant_count)


def _hash_id(identifier: str) -> str:
    """Return a sort key that gives a reproducible pseudo-random order."""
    return hashlib.sha256(identifier.encode()).hexdigest()
