"""The number parser, and the index columns that are read as numbers."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_discs
from hypothesis import given
from hypothesis import strategies as st

from lungbook import InputError, load_nodules
from lungbook.ct.scan import Scan
from lungbook.data.numbers import parse_numbers
from lungbook.screening.agreement import match_nodules
from lungbook.screening.analysis import find_scan_patients


def load_index(directory, text):
    (directory / "index.csv").write_text(text, encoding="utf-8")
    np.savez(directory / "patches.npz", hu=make_discs(1, 2).hu)
    return load_nodules(directory)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", " -2,25 ", "3"], [1.5, -2.25, 3]),
        (["1.234,5", "1 234,5", "1\xa0234,5"], [1234.5] * 3),
        (["1,234.5", "\N{MINUS SIGN}.5", "+1E-2"], [1234.5, -0.5, 0.01]),
        (["104,165", "-3,250"], [104.165, -3.25]),
        ([1, "2,5", None, ""], [1, 2.5, np.nan, np.nan]),
        (["NA", "n/a", "NaN", "2,5"], [np.nan, np.nan, np.nan, 2.5]),
        ([], []),
    ],
)
def test_parse_numbers_accepts_regional_formats(cells, expected):
    values, fixes = parse_numbers(pd.Series(cells, dtype=object), optional=True)
    np.testing.assert_array_equal(values, expected)
    assert fixes == {}


def test_parse_numbers_reports_each_invalid_row():
    cells = pd.Series(["2.5", "", "5 mm", "inf", "11", "1,250"], range(10, 16))
    values, fixes = parse_numbers(cells, within=(0, 10))
    assert values.dropna().to_dict() == {10: 2.5}
    assert "ambiguous" in fixes.pop(15)
    assert fixes.pop(14) == "Give a number from 0 to 10."
    assert fixes == dict.fromkeys([11, 12, 13], "Give a number.")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)), st.sampled_from(".,"))
def test_parse_numbers_inverts_repr(numbers, mark):
    cells = pd.Series([repr(number).replace(".", mark) for number in numbers], dtype=object)
    assert parse_numbers(cells).values.tolist() == numbers


def test_positions_with_decimal_commas_locate_nodules(tmp_path):
    text = "patient;label;series;x;y;z;diameter_mm\n7;1;s;10,5;-3,25;7;6,5\n8;0;s;90,5;0;0;\n"
    index = load_index(tmp_path, text).index
    np.testing.assert_array_equal(
        index[["x", "y", "z", "diameter_mm"]], [[10.5, -3.25, 7, 6.5], [90.5, 0, 0, np.nan]]
    )
    nodule = {"series": "s", "x": 10, "y": -3, "z": 7, "diameter_mm": 6, "readers": 4}
    np.testing.assert_array_equal(match_nodules(index, pd.DataFrame(nodule, [42])), [42, np.nan])


def test_training_patient_is_recognised_with_decimal_commas(tmp_path):
    text = "patient;label;spacing_xy;x;y;z\na;0;1;NA;NA;NA\nb;1;1;8,0;8,0;2,0\n"
    patches = load_index(tmp_path, text)
    scan = Scan(np.repeat(patches.hu[1:], 5, axis=0), np.eye(4))
    assert find_scan_patients(scan, patches) == {"b"}


def test_non_numeric_and_unknown_columns_stay_text(tmp_path):
    patches = load_index(tmp_path, "patient,label,texture,code\na,1,5,007\nb,0,solid,1.0\n")
    assert patches.index[["texture", "code"]].to_numpy().tolist() == [
        ["5", "007"],
        ["solid", "1.0"],
    ]
    with pytest.raises(InputError, match="data row 1: texture is 'solid'"):
        patches.get_numbers("texture")
