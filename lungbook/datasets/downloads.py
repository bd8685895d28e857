"""Download and convert a public dataset, without overwriting the files that the user edited."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from lungbook.datasets.manifests import Manifest, load_manifest
from lungbook.errors import InputError
from lungbook.utils.download import DownloadError, compute_checksum
from lungbook.utils.files import create_temporary_directory, remove_abandoned_files

CHECKSUM_FILE = ".written"
"""The file in a dataset's directory that lists the checksum of every file that lungbook wrote."""


def download_dataset(
    name: str,
    parts: Sequence[str] = (),
    participants: int | None = None,
    max_missing_fraction: float = 0.0,
) -> Path:
    """Download a dataset and convert it to a patch set or to tables of scans.

    Args:
        name: the name of a file in `data_manifests/`, without its suffix.
        parts: for a dataset of whole scans, the parts to add to those that are already downloaded.
            The default is all of them.
        participants: for a cohort, its size. The default is the size in its paper.
        max_missing_fraction: for a cohort, the largest fraction of scans that may fail to
            download. Up to that fraction, failures are reported as a warning.

    Returns:
        The dataset's directory.

    Raises:
        InputError: if `name` is unknown, or the dataset does not take `parts` or `participants`.
        DownloadError: if a download fails. Calling again resumes.
    """
    manifest = load_manifest(name)
    if parts and not manifest.part:
        raise InputError(f"{name} is not divided into parts. Omit --part.")
    if participants is not None and manifest.task != "volumes":
        raise InputError(f"{name} is not a cohort. Omit --participants.")
    manifest.directory.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(manifest.directory.parent)
    with FileLock(manifest.directory.with_suffix(".lock")):
        if manifest.part:
            _download_scans(manifest, parts)
        elif manifest.task == "volumes":
            _download_scans(manifest, participants, max_missing_fraction)
        elif not manifest.is_ready:
            with _create_staging_directory(manifest) as staging_directory:
                _import_source(manifest).build_patch_set(manifest, staging_directory)
                _install_files(staging_directory, manifest)
    return manifest.directory


def _import_source(manifest: Manifest) -> ModuleType:
    """Print the dataset's size and credit, and import its module of `lungbook.datasets.sources`."""
    print(f"Fetching {manifest.name} (total: {manifest.size}). {manifest.credit}", file=sys.stderr)
    return import_module(f"lungbook.datasets.sources.{manifest.source}")


def _download_scans(
    manifest: Manifest, selection: Sequence[str] | int | None, max_missing_fraction: float = 0.0
) -> None:
    source = _import_source(manifest)
    if manifest.is_ready and not (manifest.directory / CHECKSUM_FILE).exists():
        # Release 0.3.0 stored no checksums. Its tables are unedited if rebuilding reproduces them.
        with _create_staging_directory(manifest) as staging_directory:
            source.build_tables(manifest, staging_directory, None)
            _record_checksums(staging_directory, manifest)
    failures = source.download_scans(manifest, selection)
    with _create_staging_directory(manifest) as staging_directory:
        scan_count = source.build_tables(manifest, staging_directory, selection)
        if scan_count:
            _install_files(staging_directory, manifest)
    if not failures:
        return
    message = (
        f"{manifest.name} is incomplete: {len(failures)} download(s) failed, and {scan_count:,} "
        f"scan(s) are ready. {failures[0]}"
    )
    if not (max_missing_fraction and scan_count):
        raise DownloadError(message)
    # Downloading stops after several consecutive failures, so `failures` may be an undercount.
    missing_count = source.count_missing_scans(manifest)
    if missing_count > max_missing_fraction * (scan_count + missing_count):
        raise DownloadError(message)
    print(f"{message} Continuing without the missing scans.", file=sys.stderr)


@contextmanager
def _create_staging_directory(manifest: Manifest) -> Iterator[Path]:
    """Yield an empty directory whose parent is temporary too, and may hold scratch files."""
    with create_temporary_directory(manifest.directory.parent) as parent:
        staging_directory = parent / manifest.name
        staging_directory.mkdir()
        yield staging_directory


def _record_checksums(staging_directory: Path, manifest: Manifest) -> None:
    manifest.directory.mkdir(exist_ok=True)
    with (manifest.directory / CHECKSUM_FILE).open("a", encoding="utf-8") as file:
        for path in staging_directory.iterdir():
            print(compute_checksum(path), file=file)


def _install_files(staging_directory: Path, manifest: Manifest) -> None:
    """Move the staged files into the dataset. If `a.csv` was edited, write `a.new.csv` instead."""
    _record_checksums(staging_directory, manifest)
    checksums = (manifest.directory / CHECKSUM_FILE).read_text("utf-8").split()
    # Move the main file last, so that an interruption cannot leave a partial dataset marked ready.
    for path in sorted(
        staging_directory.iterdir(), key=lambda p: p.name == manifest.main_file.name
    ):
        target = default_target = manifest.directory / path.name
        while target.exists() and compute_checksum(target) not in checksums:
            target = target.with_suffix(".new" + target.suffix)
        path.replace(target)
        if target != default_target:
            print(
                f"{default_target} is kept and remains in use, because it may contain your edits. "
                f"The new version is {target.name}, in the same directory.",
                file=sys.stderr,
            )
