"""Parsing of CSV and xlsx files to text cells, with limits on their size."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from bs4 import UnicodeDammit

from lungbook.errors import InputError

MAX_BYTES = 200 * 2**20
MAX_LINES, MAX_COLUMNS = 2**20, 2**14
"""As in Excel."""
MAX_CELLS = 20_000_000
MAX_COMPRESSION = 100
"""The maximum compression ratio of a workbook. Excel's is about 10."""
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t|"
ALIASES = {"coordx": "x", "coordy": "y", "coordz": "z", "class": "label"}
FORMULA_START = r"[=+\-@\t\r]"
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
"""For `str.translate`: East Asian keyboards type full-width letters and digits."""

Row = tuple[int, list[str]]
"""A line number from 1, and that line's cells."""


def read_header_and_rows(path: Path, known_columns: set[str]) -> tuple[list[str], list[Row]]:
    """Read a table, detecting its encoding, delimiter, sheet and header row.

    Args:
        path: the CSV or xlsx file.
        known_columns: the header is the first row that contains the most of these names.

    Returns:
        The column names in snake case, and the non-empty rows below the header.
    """
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    _check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
    with path.open("rb") as file:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            raise InputError(
                f"{path} is an old .xls workbook, or has a password. Save it as CSV or plain xlsx."
            )
    is_excel = path.suffix.lower() in (".xlsx", ".xlsm")
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about unsupported styles.
            parses = _iterate_sheets(path) if is_excel else _iterate_dialects(path)
            header, body = _find_header(parses, known_columns)
            body = body if is_excel else _check_quoting(path, body)
            rows = _collect_data_rows(path, header, body)
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Split it.") from None
    except Exception as error:  # openpyxl propagates arbitrary exceptions from a corrupt file.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is not a readable table ({cause}). Save it again as CSV or xlsx."
        ) from None
    if not header:
        raise InputError(
            f"{path} has no header row with any of {', '.join(sorted(known_columns))}. Add one, "
            "and save the table as CSV or xlsx."
        )
    if not rows:
        raise InputError(f"{path} has a header but no rows. Add one row for each case.")
    return header, rows


def _check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{path} is over the limit of {limit:,} {unit} for a table. Delete its empty rows and "
            "columns, or split it."
        )


def _find_header(
    parses: Iterator[Iterator[Row]], known_columns: set[str]
) -> tuple[list[str], Iterator[Row]]:
    max_matches = 0
    header: list[str] = []
    body: Iterator[Row] = iter([])
    for rows in parses:
        first_rows = list(islice(rows, HEADER_SEARCH_ROWS))
        for index, (_, cells) in enumerate(first_rows):
            names = _parse_header(cells) if len(cells) <= MAX_COLUMNS else []
            matches = len(known_columns & set(names))
            if matches > max_matches:
                max_matches, header, body = matches, names, chain(first_rows[index + 1 :], rows)
    return header, body


def _collect_data_rows(path: Path, header: list[str], body: Iterator[Row]) -> list[Row]:
    """Drop empty rows, and the repeated headers of concatenated files."""
    rows, cell_count = [], 0
    for line, cells in body:
        if not any(cells):
            continue
        cell_count += max(len(cells), len(header))  # Short rows will be padded.
        _check_limit(path, cell_count, MAX_CELLS, "cells")
        cells = [unescape_cell(cell.strip()) for cell in cells]
        if any(cells) and not _is_repeated_header(header, cells):
            rows.append((line, cells))
    return rows


def _is_repeated_header(header: list[str], cells: list[str]) -> bool:
    # Fast path: the first cell rules out nearly every row.
    first = _normalise_name(cells[0])
    return header[0] in (first, ALIASES.get(first)) and _parse_header(cells) == header


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe with which `format_csv` escapes a formula.

    Args:
        cell: The text of a cell.

    Returns:
        The text that was escaped, or else `cell`.
    """
    return cell[1:] if cell.startswith("'") and re.match(f"'+{FORMULA_START}", cell) else cell


def _normalise_name(cell: str) -> str:
    return "_".join(unescape_cell(cell.strip()).translate(FULL_WIDTH_TO_ASCII).lower().split())


def _parse_header(cells: list[str]) -> list[str]:
    names = _trim_empty_cells([_normalise_name(cell) for cell in cells])
    return [ALIASES[n] if n in ALIASES and ALIASES[n] not in names else n for n in names]


def _trim_empty_cells(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _iterate_dialects(path: Path) -> Iterator[Iterator[Row]]:
    content = path.read_bytes()
    _check_limit(path, max(map(content.count, b"\n\r")), MAX_LINES, "lines")
    _check_limit(path, max(map(content.count, DELIMITERS.encode())), MAX_CELLS, "cells")
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup
    # The readers share these bytes; a StringIO would copy them. The empty line is a sentinel.
    content = f"{text or ''}\n\n".encode()
    del text
    for delimiter in DELIMITERS:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
        yield enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)


def _check_quoting(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    """Yield `rows`, and raise if an unclosed quote has consumed the empty sentinel line."""
    last: Row = (0, [])
    for last in rows:
        yield last
    line, cells = last
    if cells:
        raise InputError(f'{path}, line {line}: a quote (") is never closed. Close or delete it.')


def _iterate_sheets(path: Path) -> Iterator[Iterator[Row]]:
    from openpyxl import load_workbook

    content = io.BytesIO(path.read_bytes())
    with ZipFile(content) as archive:
        uncompressed_bytes = sum(part.file_size for part in archive.infolist())
    if uncompressed_bytes > min(MAX_BYTES, MAX_COMPRESSION * path.stat().st_size + 2**20):
        raise InputError(
            f"{path} unpacks to {uncompressed_bytes:,} bytes, over the limit of {MAX_BYTES:,} or "
            f"of {MAX_COMPRESSION} times its size. Save the sheet as CSV."
        )
    for sheet in load_workbook(content, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Some programs write incorrect dimensions.
        yield _iterate_sheet_rows(path, sheet)


def _iterate_sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    """Yield rows as wide as the first ones: a formatted empty cell can add 16,384 columns."""
    width = 1
    for line, row in enumerate(islice(sheet.rows, HEADER_SEARCH_ROWS), 1):
        cells = _trim_empty_cells([_format_cell(cell) for cell in row])
        width = max(width, len(cells))
        yield line, cells
    # One extra column detects values that have no header.
    remaining_rows = sheet.iter_rows(min_row=HEADER_SEARCH_ROWS + 1, max_col=width + 1)
    previous = None
    for line, row in enumerate(remaining_rows, HEADER_SEARCH_ROWS + 1):
        _check_limit(path, line, MAX_LINES, "lines")
        if row is not previous:  # openpyxl yields the same tuple for all omitted rows.
            yield line, [_format_cell(cell) for cell in row]
        previous = row


def _format_cell(cell: Any) -> str:
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # Excel shows 7 as 007.
    return "" if cell.value is None else str(cell.value)
