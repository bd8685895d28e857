"""The columns that a patch set's index and a table of scans have in common."""

import pandas as pd

from lungbook.data.numbers import parse_numbers
from lungbook.data.patch_set import SPACING_COLUMNS
from lungbook.data.readers.tables import Table
from lungbook.data.splits import SPLIT_NAMES
from lungbook.utils.choices import BOOLEAN_WORDS

COLUMNS = ("patient", "label", "split", "spacing_xy", "spacing_z", "seriesuid", "x", "y", "z")
SPLIT_ALIASES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}
SPACING_RANGE_MM = (0.05, 20.0)
NUMERIC_COLUMNS = (
    "(corner_)?[xyz]|(diameter|thickness)_mm|(malignancy|texture|subtlety)(_[1-4])?|readers"
    "|(annotation|excluded)_row|label_given|chance_wrong"
)
"""The pattern of the optional columns that the package computes with."""


def read_cases(table: Table, *, labelled: bool = True, classes: int = 2) -> pd.DataFrame:
    """Convert a table's cells to the index of a patch set or a cohort.

    Args:
        table: its invalid cells are added to `table.problems`.
        labelled: if false, an empty label is read as -1, and an empty `split` as `test`.
        classes: the number of classes.

    Returns:
        The table with `patient`, `label`, `split`, the spacings and `NUMERIC_COLUMNS` typed.
        Other columns are text.
    """
    cases = table.cells
    if "seriesuid" in cases:  # LUNA16 has one scan for each patient, and names only the scan.
        for column in {"patient", "series"} - set(cases):
            cases[column] = cases["seriesuid"]
    labels = BOOLEAN_WORDS | {str(label): label for label in range(2, classes)}
    splits = {name: name for name in SPLIT_NAMES} | SPLIT_ALIASES
    if not labelled:
        cases["label"] = cases.get("label", "")
        labels[""], splits = -1, splits | {"": "test"}
    table.require_columns("patient", "label")
    typed = {
        "patient": table.parse_text("patient"),
        "label": table.parse_choices("label", labels).astype(float).fillna(-1).astype(int),
    }
    for column in cases.filter(regex=f"^({NUMERIC_COLUMNS})$"):
        values, fixes = parse_numbers(cases[column], optional=True)
        # A non-numeric column, such as a texture of "solid", is user-defined, and stays text.
        if not fixes:
            typed[column] = values
    for column in SPACING_COLUMNS:
        if column in table:
            typed[column] = table.parse_numbers(column, within=SPACING_RANGE_MM)
    if "split" in table:
        typed["split"] = table.parse_choices("split", splits)
    optional = {"split", *SPACING_COLUMNS}
    cases = cases.assign(**typed).drop(columns=list(optional - set(typed)), errors="ignore")
    check_unique_mapping(
        table, cases, "patient", "split", "Keep all of a patient's rows in one split."
    )
    check_unique_mapping(
        table, cases, "series", "patient", "A scan belongs to one patient.", uids_only=True
    )
    return cases


def check_unique_mapping(
    table: Table, cases: pd.DataFrame, key: str, owner: str, fix: str, *, uids_only: bool = False
) -> None:
    """Check that each value of one column maps to a single value of another.

    Args:
        table: each violation is added to `table.problems`.
        cases: the typed rows of `table`. Nothing is checked if either column is absent.
        key: the determining column, such as `patient`.
        owner: the dependent column, such as `split`.
        fix: a sentence that ends each message.
        uids_only: check only the keys that are DICOM UIDs.
    """
    if key not in cases or owner not in cases:
        return
    pairs = cases[[key, owner]].replace("", None).dropna().drop_duplicates()
    if uids_only:  # A description such as "chest" may be shared by several patients.
        pairs = pairs[pairs[key].astype(str).str.fullmatch(r"\d+(\.\d+){4,}")]
    for value, rows in pairs[pairs.duplicated(key, keep=False)].groupby(key):
        owners = " and ".join(map(repr, rows[owner]))
        table.add_problem(rows.index[1], f"{key} {value!r} is under the {owner}s {owners}. {fix}")
