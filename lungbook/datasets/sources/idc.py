"""Series from Imaging Data Commons (IDC): selected in idc-index's tables, downloaded over HTTPS.

A series table has IDC's columns, such as `SeriesInstanceUID`. The caller adds `exclusion_reason`,
which is empty for a usable series.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import requests

from lungbook.data.readers.tables import write_table
from lungbook.datasets.manifests import Manifest
from lungbook.errors import InputError
from lungbook.utils.download import (
    DownloadError,
    describe_cause,
    download_file,
    download_parts,
    make_corruption_error,
    read_url,
)

CONNECTION_COUNT = 8
MAX_LISTED_PATIENTS = 10


def load_ct_series(collection: str) -> pd.DataFrame:
    """Read a collection's CT series from the installed index, without a request.

    Args:
        collection: IDC's `collection_id`, such as `nlst`.

    Returns:
        One row for each series, with IDC's columns.
    """
    try:
        import idc_index_data
    except ImportError:
        raise InputError("This dataset requires idc-index. Run `pip install idc-index`.") from None
    filters = [("collection_id", "==", collection), ("Modality", "==", "CT")]
    return pd.read_parquet(idc_index_data.IDC_INDEX_PARQUET_FILEPATH, filters=filters)


def load_manufacturers(collection: str) -> pd.Series:
    """Look up the scanner manufacturer of each CT series.

    Args:
        collection: IDC's `collection_id`.

    Returns:
        The first word of the manufacturer in upper case, such as GE or SIEMENS, by series UID.
    """
    manufacturers = load_ct_series(collection).set_index("SeriesInstanceUID")["Manufacturer"]
    return manufacturers.str.upper().str.split().str[0]


def load_regular_series_uids(manifest: Manifest) -> pd.Series:
    """Download the results of IDC's geometry check.

    Args:
        manifest: a manifest with the setting `geometry_url`.

    Returns:
        The UIDs of the series that are regularly spaced 3D volumes.
    """
    release = version("idc-index-data")
    path = manifest.originals_directory / f"volume_geometry_index-{release}.parquet"
    download_file(manifest.settings["geometry_url"].format(release), path, None)
    geometry = _read_parquet(path, ["SeriesInstanceUID", "regularly_spaced_3d_volume"])
    return geometry.loc[geometry["regularly_spaced_3d_volume"].isin([True]), "SeriesInstanceUID"]


def load_clinical_table(manifest: Manifest, name: str) -> pd.DataFrame:
    """Download a clinical table of the IDC release that matches the installed index.

    Args:
        manifest: a manifest with the setting `bucket_url`.
        name: the table's name, such as `nlst_ctab`.

    Returns:
        The table.
    """
    release = version("idc-index-data").partition(".")[0]
    directory = manifest.originals_directory / f"{name}-{release}"
    bucket_url = manifest.settings["bucket_url"].format("idc-open-metadata")
    _download_directory(bucket_url, f"bigquery_export/idc_v{release}_clinical/{name}/", directory)
    paths = sorted(directory.glob("[!.]*"))
    if not paths:
        raise make_corruption_error(directory, "it is empty")
    return pd.concat(map(_read_parquet, paths))


def download_series(manifest: Manifest, series: pd.DataFrame) -> list[str]:
    """Download each usable series to `manifest.scan_directory/<UID>`, unless it is there.

    Args:
        manifest: a manifest with the setting `bucket_url`.
        series: a series table.

    Returns:
        The error message of each failed download.

    Raises:
        InputError: if the disk has too little free space.
    """
    is_usable = series["exclusion_reason"] == ""
    if not is_usable.all():
        _report_excluded_series(series[~is_usable])
    missing = series[is_usable & ~is_downloaded(manifest, series)].set_index("SeriesInstanceUID")
    required_mb = missing["series_size_MB"].sum()
    print(f"To download: {len(missing):,} series, {required_mb:,.0f} MB.", file=sys.stderr)
    manifest.scan_directory.mkdir(parents=True, exist_ok=True)
    if required_mb > (free_mb := shutil.disk_usage(manifest.scan_directory).free / 1e6):
        raise InputError(
            f"The download requires {required_mb:,.0f} MB, but {manifest.scan_directory} has "
            f"{free_mb:,.0f} MB free. Select fewer scans with --part or --participants, or set "
            "LUNGBOOK_HOME to a larger disk."
        )

    def download_single_series(uid: str) -> None:
        row, directory = missing.loc[uid], manifest.scan_directory / uid
        bucket_url = manifest.settings["bucket_url"].format(row["aws_bucket"])
        _download_directory(bucket_url, f"{row['crdc_series_uuid']}/", directory)
        if (count := _count_files(directory)) < row["instanceCount"]:
            raise make_corruption_error(
                directory, f"it has {count} of {row['instanceCount']} files"
            )

    return download_parts(download_single_series, list(missing.index), "series")


def is_downloaded(manifest: Manifest, series: pd.DataFrame) -> pd.Series:
    """Check which series have all of their files on disk, whether downloaded or saved manually.

    Args:
        manifest: the dataset's manifest.
        series: a series table.

    Returns:
        A boolean for each row of `series`.
    """
    scan_directory = manifest.scan_directory
    file_counts = series["SeriesInstanceUID"].map(lambda uid: _count_files(scan_directory / uid))
    return file_counts >= series["instanceCount"]


def select_usable_scans(
    manifest: Manifest, series: pd.DataFrame, output_directory: Path
) -> pd.DataFrame:
    """Select the usable series, and list the others in `left_out.csv`.

    Args:
        manifest: the dataset's manifest.
        series: a series table.
        output_directory: the directory in which to write `left_out.csv`.

    Returns:
        The usable rows, with lungbook's columns `image`, `patient` and `series`.
    """
    names = {"PatientID": "patient", "SeriesInstanceUID": "series", "exclusion_reason": "reason"}
    scans = series.rename(columns=names)
    is_usable = scans["reason"] == ""
    write_table(scans.loc[~is_usable, list(names.values())], output_directory / "left_out.csv")
    scans["image"] = [
        manifest.get_relative_path(manifest.scan_directory / uid) for uid in scans["series"]
    ]
    return scans[is_usable]


def _report_excluded_series(series: pd.DataFrame) -> None:
    patients = sorted(set(series["PatientID"]))
    patient_list = ", ".join(patients[:MAX_LISTED_PATIENTS])
    suffix = " and others" if len(patients) > MAX_LISTED_PATIENTS else ""
    print(
        f"Excluded {len(series):,} unusable series, of {patient_list}{suffix}. The dataset's "
        "left_out.csv gives the reasons.",
        file=sys.stderr,
    )


def _count_files(directory: Path) -> int:
    return sum(len(files) for _, _, files in os.walk(directory))


def _read_parquet(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, columns=columns)
    except ValueError:
        raise make_corruption_error(path, "it is not the expected Parquet table") from None


def _download_directory(bucket_url: str, prefix: str, directory: Path) -> None:
    """Download the S3 objects under `prefix` (at most 1,000), unless `directory` exists.

    `directory` is created only once all of them are complete.
    """
    if directory.exists():
        return
    partial_directory = directory.with_name(directory.name + ".part")

    def download_object(entry: ElementTree.Element) -> None:
        key, etag = entry.findtext("{*}Key", ""), entry.findtext("{*}ETag", "").strip('"')
        checksum = None if "-" in etag else f"md5:{etag}"  # A multipart upload's ETag is no MD5.
        download_file(bucket_url + key, partial_directory / Path(key).name, checksum)

    listing_url = f"{bucket_url}?list-type=2&prefix={prefix}"
    try:
        entries = ElementTree.fromstring(read_url(listing_url)).findall("{*}Contents")
        if not entries:
            raise FileNotFoundError("it lists no files")
    except (requests.RequestException, ElementTree.ParseError, FileNotFoundError) as error:
        raise DownloadError(
            f"Could not read {listing_url} ({describe_cause(error)}). Run the same command to "
            f"resume, or save the files that it lists manually in {directory}."
        ) from None
    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        list(pool.map(download_object, entries))
    for lock_path in partial_directory.glob("*.lock"):
        lock_path.unlink()
    partial_directory.rename(directory)
