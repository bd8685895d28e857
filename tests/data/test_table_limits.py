"""Corrupt tables and arrays, and ones that exceed the size limits."""

import io
import time
import tracemalloc
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import openpyxl
import pytest

from lungbook import InputError
from lungbook.data.readers.patch_array import read_pixels
from lungbook.data.readers.tables import Table

KNOWN_COLUMNS = ["patient", "label"]
SHEET = "xl/worksheets/sheet1.xml"


def write_workbook(path, rows=3, formatted=()):
    workbook = openpyxl.Workbook()
    workbook.active.append(KNOWN_COLUMNS)
    for number in range(rows):
        workbook.active.append([f"p{number}", 1])
    for cell in formatted:
        workbook.active[cell].number_format = "0.0"
    workbook.save(path)
    return path


def edit_archive(path, part, edit):
    with ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts[part] = edit(parts[part])
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def write_csv(directory, text):
    (directory / "t.csv").write_text(text, encoding="utf-8")
    return directory / "t.csv"


def test_formatted_empty_cells_do_not_slow_down_reading(tmp_path):
    edges = [f"XFD{line}" for line in range(1, 3001)] + ["XFD1048576"]
    path = write_workbook(tmp_path / "t.xlsx", 3000, edges)
    start = time.process_time()
    table = Table(path, KNOWN_COLUMNS)
    assert time.process_time() - start < 5
    assert table.cells.to_numpy().tolist() == [[f"p{number}", "1"] for number in range(3000)]
    assert table.lines[-1] == 3001


@pytest.mark.parametrize(
    ("part", "edit", "message"),
    [
        (SHEET, lambda xml: xml[:-100], "not a readable table"),
        (SHEET, lambda xml: xml.replace(b"<v>1</v>", b"<v>one</v>"), "not a readable table"),
        ("xl/workbook.xml", lambda xml: xml[:50], "not a readable table"),
        ("xl/styles.xml", lambda xml: b"", "not a readable table"),
        (SHEET, lambda xml: xml + b" " * 20_000_000, "unpacks to 20,0"),
        (SHEET, lambda xml: xml.replace(b'row r="4"', b'row r="2000000"'), "1,048,576 lines"),
    ],
)
def test_corrupt_or_oversized_workbook_is_rejected(tmp_path, part, edit, message):
    with pytest.raises(InputError, match=message):
        Table(edit_archive(write_workbook(tmp_path / "t.xlsx"), part, edit), KNOWN_COLUMNS)


def test_xls_workbook_is_rejected(tmp_path):
    (tmp_path / "t.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500))
    with pytest.raises(InputError, match=r"old \.xls"):
        Table(tmp_path / "t.xls", KNOWN_COLUMNS)


@pytest.mark.parametrize(
    ("columns", "rows", "message"), [(0, 2**20, "1,048,576 lines"), (16_000, 1_300, "000 cells")]
)
def test_line_and_cell_limits_are_enforced(tmp_path, columns, rows, message):
    header = ",".join([*KNOWN_COLUMNS, *map(str, range(columns))])
    with pytest.raises(InputError, match=message):
        Table(write_csv(tmp_path, f"{header}\n" + "a,1\n" * rows), KNOWN_COLUMNS)


def test_many_problems_are_collected_quickly(tmp_path):
    table = Table(write_csv(tmp_path, "patient,label\n" + "a,x\n" * 50_000), KNOWN_COLUMNS)
    start = time.process_time()
    table.parse_choices("label", {"1": 1})
    table.parse_numbers("label")
    assert time.process_time() - start < 2
    assert len(table.problems) == 100_000
    assert "line 50001 (data row 49999): label is 'x'. Give a number." in table.problems[-1]


def test_unclosed_quote_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 3: a quote .* is never closed"):
        Table(write_csv(tmp_path, 'label,patient\n1,a\n0,"b\n1,c'), KNOWN_COLUMNS)


def test_full_width_characters_are_normalised_except_in_ids(tmp_path):
    def to_full_width(text):
        return "".join(chr(ord(letter) + 0xFEE0) for letter in text)

    label, patient, word, number = map(to_full_width, ["Label", "7", "Yes", "-0.75"])
    text = f"patient,{label},x\n{patient},{word},{number}\n"
    table = Table(write_csv(tmp_path, text), KNOWN_COLUMNS)
    assert table.parse_choices("label", {"yes": 1}).tolist() == [1]
    assert table.parse_numbers("x").tolist() == [-0.75]
    assert table.parse_text("patient").tolist() == [to_full_width("7")]


@pytest.mark.parametrize("patch_zip_directory", [False, True])
def test_oversized_array_header_is_rejected_before_allocation(tmp_path, patch_zip_directory):
    header = io.BytesIO()
    fields = {"descr": "<i2", "fortran_order": False, "shape": (100, 256, 256, 256)}
    np.lib.format.write_array_header_1_0(header, fields)
    with ZipFile(tmp_path / "patches.npz", "w", ZIP_DEFLATED) as archive:
        archive.writestr("hu.npy", header.getvalue() + bytes(1000))
        if patch_zip_directory:
            archive.getinfo("hu.npy").file_size = 4 * 10**9
    tracemalloc.start()
    with pytest.raises(InputError, match="declares 3,355,443,200 bytes, and it holds 1,000"):
        read_pixels(tmp_path / "patches.npz", 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
