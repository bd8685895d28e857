"""Validated reading of CSV and xlsx tables, and CSV output that is safe from formula injection."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from lungbook.data.numbers import parse_numbers
from lungbook.data.readers.table_files import (
    FORMULA_START,
    FULL_WIDTH_TO_ASCII,
    read_header_and_rows,
)
from lungbook.errors import InputError, raise_problems
from lungbook.utils.files import write_text


class Table:
    """A table's cells as text, with parsers that collect problems instead of raising.

    Args:
        path: the CSV or xlsx file.
        known_columns: the header is the first row that contains the most of these names.

    Attributes:
        cells: strings, indexed by data row from 0, with lower-case column names.
        lines: each data row's line number in the file, from 1.
        problems: the error messages so far, for `raise_problems`.
    """

    def __init__(self, path: Path, known_columns: Iterable[str]) -> None:
        self.path = path
        self.problems: list[str] = []
        header, rows = read_header_and_rows(path, set(known_columns))
        self.lines = [line for line, _ in rows]
        width = len(header)
        for row, (_, cells) in enumerate(rows):
            if any(cells[width:]):
                self.add_problem(
                    row,
                    f"there are more cells than the header's {width}. Quote any value that "
                    "contains a comma, or name the extra column.",
                )
        columns = [name for name in header if name]
        self.problems += [
            f"{path}: two columns are named {name!r}. Rename or delete one."
            for name, count in sorted(Counter(columns).items())
            if count > 1
        ]
        raise_problems(self.problems)
        padded = [(cells + [""] * width)[:width] for _, cells in rows]
        self.cells = pd.DataFrame(padded, columns=header, dtype=object)[columns]

    def __contains__(self, column: str) -> bool:
        """Return whether the column exists and has a non-empty cell."""
        return column in self.cells and bool((self.cells[column] != "").any())

    def __len__(self) -> int:
        return len(self.cells)

    def add_problem(self, row: int, problem: str) -> None:
        """Record an error message, prefixed with the file and line.

        Args:
            row: the data row, from 0.
            problem: the cause and the fix.
        """
        self.problems.append(f"{self.path}, line {self.lines[row]} (data row {row}): {problem}")

    def require_columns(self, *columns: str) -> None:
        """Raise InputError if a column is missing.

        Args:
            *columns: the required names.
        """
        if missing := [column for column in columns if column not in self.cells]:
            raise InputError(
                f"{self.path} has no column {' or '.join(map(repr, missing))}; its columns are "
                f"{', '.join(self.cells)}. Add or rename one."
            )

    def parse_text(self, column: str) -> pd.Series:
        """Read a column of strings, and record a problem for each empty cell.

        Args:
            column: the column's name.

        Returns:
            The cells, unchanged.
        """
        for row in self.cells.index[self.cells[column] == ""]:
            self.add_problem(row, f"{column} is empty. Fill it in, or delete the row.")
        return self.cells[column]

    def parse_choices(self, column: str, choices: Mapping[str, object]) -> pd.Series:
        """Read a categorical column in any case, and record a problem for each invalid cell.

        Args:
            column: the column's name.
            choices: the value for each valid lower-case string.

        Returns:
            Each row's value; missing where the cell is invalid.
        """
        words = self.cells[column].str.translate(FULL_WIDTH_TO_ASCII).str.lower()
        words = words.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
        allowed = ", ".join(filter(None, choices))
        for row, value in self.cells[column][~words.isin(list(choices))].items():
            self.add_problem(
                row, f"{column} is {repr(value) if value else 'empty'}. Use one of {allowed}."
            )
        return words.map(choices.get)

    def parse_numbers(
        self, column: str, *, within: tuple[float, float] = (-1e9, 1e9), optional: bool = False
    ) -> pd.Series:
        """Read a numeric column, and record a problem for each invalid cell.

        Args:
            column: the column's name.
            within: the minimum and the maximum of a valid value.
            optional: whether an empty cell is valid.

        Returns:
            A float for each row; NaN where the cell is empty or invalid.
        """
        cells = self.cells[column]
        values, fixes = parse_numbers(cells, within=within, optional=optional)
        for row, cell in cells[list(fixes)].items():
            self.add_problem(row, f"{column} is {cell!r}. {fixes[row]}")
        return values


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write a table atomically, as `format_csv` formats it.

    Args:
        frame: the table. Its index is not written.
        path: the CSV file to create or replace.
    """
    write_text(path, format_csv(frame))


def format_csv(frame: pd.DataFrame, float_format: str | None = "%.8g") -> str:
    """Format a table as CSV. Text that could act as a formula gains a leading apostrophe.

    Args:
        frame: the table. Its index is not written.
        float_format: as for `DataFrame.to_csv`. None writes every float exactly.

    Returns:
        The CSV, with LF line endings.
    """

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and re.match(f"'*{FORMULA_START}", cell)
        return f"'{cell}" if is_formula and not re.fullmatch(r"-[\d.]+", str(cell)) else cell

    escaped = frame.apply(
        lambda c: c if pd.api.types.is_numeric_dtype(c) else c.map(escape_formula)
    )
    return escaped.rename(columns=escape_formula).to_csv(
        index=False, float_format=float_format, lineterminator="\n"
    )
