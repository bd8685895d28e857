"""`scan`'s output directory: a subdirectory for each scan, and two tables that list them all.

Each subdirectory holds its own rows, in `scan.csv` and `findings.csv`. The top-level tables are
rebuilt from those under a lock, so repeated, concurrent and interrupted commands lose no row.
Rows are merged as text, which leaves every number unchanged.
"""

import csv
import io
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock

from lungbook.data.readers.table_files import unescape_cell
from lungbook.data.readers.tables import format_csv
from lungbook.errors import InputError
from lungbook.screening.detection import LIKELY_THRESHOLD
from lungbook.utils.files import STATE_DIRECTORY
from lungbook.utils.outputs import Output

SCANS_FILE, SCAN_FILE = "scans.csv", "scan.csv"
FINDINGS_FILE, MARKUPS_FILE = "findings.csv", "findings.mrk.json"
EDIT_SUFFIX = "-new"
"""Appended to a subdirectory's name if the user has edited a file in it."""
MISSING_ROW_NOTE = "The densities and notes are only in the report. Scan again to fill in this row."

Row = dict[str, Any]


class StoredResult(NamedTuple):
    """One subdirectory's rows. Copies and `EDIT_SUFFIX` versions of it have the same `key`."""

    key: str
    row: Row
    findings: list[Row]


class ScanOutput:
    """One command's access to an output directory.

    Args:
        directory: The output directory.

    Attributes:
        rows: This command's rows of `scans.csv`.

    Raises:
        InputError: If it holds a `scans.csv` or `findings.csv` that the user wrote or edited.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.output = directory, Output(directory)
        self.output.check([SCANS_FILE, FINDINGS_FILE])
        self.lock = FileLock(directory / STATE_DIRECTORY / "scans.lock")
        self.rows: list[Row] = []
        self._claimed_names: set[str] = set()

    def add_scan(self, row: Row, files: Mapping[str, bytes]) -> str:
        """Write one scan's subdirectory, replacing any earlier results for the same scan.

        Args:
            row: The scan's row of `scans.csv`, with `patient`, `row` and `image_digest`.
            files: File contents by name.

        Returns:
            The subdirectory's name.
        """
        with self.lock:
            name = self._claim_name(row["patient"], row["image_digest"])
            while not self._is_writable(name, [SCAN_FILE, *files]):
                path, name = self.directory / name, name + EDIT_SUFFIX
                print(f"{path} has edited files, so the results go to {name}.", file=sys.stderr)
            row = row | {"folder": name}
            scan_csv = encode_table(pd.DataFrame([row]))
            Output(self.directory / name).write({SCAN_FILE: scan_csv, **files})
        self.rows.append(row)
        return name

    def write_tables(self, finding_columns: Sequence[str]) -> None:
        """Rebuild `scans.csv` and `findings.csv` from all subdirectories.

        Args:
            finding_columns: The header of `findings.csv`.
        """
        new_table = pd.DataFrame(self.rows, dtype=object).sort_values("row")
        new_rows = _decode_table(encode_table(new_table))
        with self.lock:
            tables = _read_tables(self.directory)
            old_rows = tables.get(SCANS_FILE, [])
            results = _read_subdirectories(self.directory, old_rows, tables.get(FINDINGS_FILE, []))
            rows, findings = _merge_rows(old_rows, new_rows, results), []
            for row in rows:
                if row["folder"]:
                    keys = {"row": row["row"], "folder": row["folder"]}
                    findings += [finding | keys for finding in results[row["folder"]].findings]
            columns = dict.fromkeys(column for row in new_rows + rows for column in row)
            scans_csv = encode_table(pd.DataFrame(rows, columns=list(columns)))
            findings_csv = encode_table(pd.DataFrame(findings, columns=list(finding_columns)))
            self.output.write({SCANS_FILE: scans_csv, FINDINGS_FILE: findings_csv})

    def _is_writable(self, name: str, file_names: list[str]) -> bool:
        try:
            Output(self.directory / name).check(file_names)
        except InputError:
            return False
        return True

    def _claim_name(self, patient: str, image_digest: str) -> str:
        """Return a subdirectory name that is portable, and that no different scan uses."""
        stem, suffix = re.sub(r"[^\w-]+", "_", patient)[:40], image_digest[:8]
        stem = stem if stem == f"scan-{suffix}" else f"{stem}-{suffix}"
        for number in count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            stored_rows = _read_tables(self.directory / name).get(SCAN_FILE, [])
            owners = {(row["patient"], row["image_digest"]) for row in stored_rows}
            if owners <= {(patient, image_digest)} and name.casefold() not in self._claimed_names:
                break
        self._claimed_names.add(name.casefold())
        return name


def encode_table(table: pd.DataFrame) -> bytes:
    """Encode a table as CSV that Excel opens as UTF-8, and in which no text acts as a formula.

    Args:
        table: The rows. The index is not written.

    Returns:
        The file's bytes.
    """
    return format_csv(table).encode("utf-8-sig")


def _decode_table(data: bytes) -> list[Row]:
    """Invert `encode_table`, leaving every cell as text."""
    rows = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
    return [{column: unescape_cell(cell) for column, cell in row.items()} for row in rows]


def _read_tables(directory: Path) -> dict[str, list[Row]]:
    """Read the CSV files that the user has not modified, by file name."""
    files = Output(directory).read_unmodified("*.csv")
    return {name: _decode_table(data) for name, data in files.items()}


def _read_subdirectories(
    directory: Path, old_rows: list[Row], old_findings: list[Row]
) -> dict[str, StoredResult]:
    """Read each scan's rows, by subdirectory name.

    The old top-level tables replace any file that is edited or missing. Release 0.7.0 wrote no
    `scan.csv`, and linked its findings to their scan by `row`.
    """
    rows_by_name = {row["folder"]: row for row in old_rows}
    names_by_row = {row["row"]: row["folder"] for row in old_rows}
    findings_by_name = defaultdict(list)
    for finding in old_findings:
        findings_by_name[finding.get("folder") or names_by_row[finding["row"]]].append(finding)
    results = {}
    for path in sorted(marker.parent for marker in directory.glob(f"*/{STATE_DIRECTORY}")):
        if path.name in rows_by_name or (path / MARKUPS_FILE).exists():
            tables = _read_tables(path)
            findings = tables.get(FINDINGS_FILE, findings_by_name[path.name])
            [row] = tables.get(SCAN_FILE) or [
                rows_by_name.get(path.name) or _infer_row(path, findings)
            ]
            key = re.sub(f"({EDIT_SUFFIX})+$", "", row["folder"])
            results[path.name] = StoredResult(key, row | {"folder": path.name}, findings)
    return results


def _infer_row(path: Path, findings: list[Row]) -> Row:
    """Recover a row that release 0.7.0 dropped from `scans.csv`."""
    row = {"patient": "", "row": "", "folder": path.name, "notes": MISSING_ROW_NOTE}
    if findings:
        likely_count = sum(float(finding["score"]) >= LIKELY_THRESHOLD for finding in findings)
        row |= {"patient": findings[0]["patient"], "likely_findings": str(likely_count)}
    return row


def _merge_rows(
    old_rows: list[Row], new_rows: list[Row], results: dict[str, StoredResult]
) -> list[Row]:
    """List each scan once, in its old position, with the subdirectory that was written last.

    The row of an unusable scan stays until its patient is scanned again.
    """
    retried = {row["patient"] or row["row"] for row in new_rows}
    old_rows = [
        row for row in old_rows if row["folder"] or (row["patient"] or row["row"]) not in retried
    ]
    merged: dict[str | int, Row] = {}
    for index, row in enumerate(old_rows + new_rows):
        if not row["folder"]:
            merged[index] = row
        elif result := results.get(row["folder"]):
            merged[result.key] = result.row
    for result in reversed(results.values()):  # Reversed, so that `EDIT_SUFFIX` versions win.
        merged.setdefault(result.key, result.row)
    return list(merged.values())
