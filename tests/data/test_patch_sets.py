"""Reading, validating and writing patch sets."""

import json
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import make_discs
from hypothesis import given
from hypothesis import strategies as st

from lungbook import InputError, load_nodules, write_patch_set
from lungbook.data.readers import patch_array
from lungbook.data.readers.tables import Table, write_table
from lungbook.datasets import registry
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.registry import hash_patch_set

CLEAN = "patient,label,spacing_xy\n007,1,0.75\n7,0,0.5\nNA,1,1.25\nSüd,0,1\n"
HU = make_discs(1).hu


def load_patch_set(directory, text=CLEAN, hu=HU, **options):
    (directory / "index.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    np.savez(directory / "patches.npz", hu=hu)
    return load_nodules(directory, **options)


def assert_clean(patches):
    assert list(patches.patient) == ["007", "7", "NA", "Süd"]
    assert list(patches.label) == [1, 0, 1, 0]
    assert list(patches.spacing[:, 0]) == [0.75, 0.5, 1.25, 1]
    assert list(patches.rows) == [0, 1, 2, 3]


DIALECTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "windows code page": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "german": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": 'Our "patient" list, 2026\nlabel\n,,\n' + CLEAN,
    "empty rows": CLEAN.replace("\n7", "\n\n,,\n7") + ",,\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "headers": CLEAN.replace("patient,label,spacing_xy", " Patient ,LABEL,Spacing XY"),
    "words": CLEAN.replace(",1,", ",Yes,", 1).replace(",1,", ",TRUE,").replace(",0,", ", no ,"),
    "float labels": CLEAN.replace(",1,", ",1.0,"),
    "luna16": CLEAN.replace("patient,label", "seriesuid,class"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_index_is_read_identically_in_every_dialect(tmp_path, dialect):
    assert_clean(load_patch_set(tmp_path, DIALECTS[dialect]))


def test_xlsx_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet()
    rows = [[7, True, 0.75], [7, 0, 0.5], [], ["NA", 1, 1.25], ["Süd", "no", 1]]
    for row in [["A title"], ["Patient", "Label", "spacing_xy"], *rows]:
        sheet.append(row)
    sheet["A3"].number_format = "000"
    workbook.save(tmp_path / "index.xlsx")
    np.savez(tmp_path / "patches.npz", hu=HU)
    assert_clean(load_nodules(tmp_path))


def fill_patch(hu, row, value):
    hu = hu.astype(float)
    hu[row] = value
    return hu


@pytest.mark.parametrize(
    ("text", "hu", "message"),
    [
        (CLEAN, HU[:3], "3 patches but its index has 4 rows"),
        (CLEAN.replace("7,0", "7,maybe"), HU, r"line 3 \(data row 1\): label is 'maybe'"),
        (CLEAN.replace("7,0", "7,"), HU, "line 3 .*label is empty"),
        (CLEAN.replace("NA", ""), HU, "line 4 .*patient is empty"),
        (CLEAN.replace("0.75", "0,75"), HU, "line 2 .*more cells"),
        (CLEAN.replace("0.75", '"1,250"'), HU, "ambiguous"),
        (CLEAN.replace("0.75", "750"), HU, "spacing_xy is '750'"),
        (CLEAN.replace("label", "truth"), HU, "no column 'label'"),
        (CLEAN.replace("spacing_xy", "Label"), HU, "two columns are named 'label'"),
        ("patient,label,split\na,1,train\na,0,test\nb,0,val\nb,1,val\n", HU, "'a' is under the"),
        ("patient,label,split\na,1,train\nb,0,tset\nc,0,val\nd,1,val\n", HU, "split is 'tset'"),
        (CLEAN, fill_patch(HU, 2, np.nan), r"data row 2\): its patch contains NaN"),
        (CLEAN, fill_patch(HU, 1, -1000), r"data row 1\): its patch is a constant"),
        (CLEAN, fill_patch(HU, 1, HU[0]), "'007' and '7'. The pixels are identical"),
        (CLEAN, HU + 1024, "not in HU"),
        (CLEAN, (HU + 1000) / 1400, "not in HU"),
        (CLEAN, HU[..., None], "no channel axis"),
        ("", HU, "no header row"),
    ],
)
def test_invalid_patch_set_raises_with_its_cause(tmp_path, text, hu, message):
    with pytest.raises(InputError, match=message) as caught:
        load_patch_set(tmp_path, text, hu, profile="smoke")
    assert "\n" not in str(caught.value)


def test_all_problems_are_reported_together(tmp_path):
    with pytest.raises(InputError) as caught:
        load_patch_set(tmp_path, CLEAN.replace(",0,", ",x,"), fill_patch(HU, 0, 5))
    expected = ["row 1): label is 'x'", "row 3): label is 'x'", "row 0): its patch is a constant 5"]
    for problem, fragment in zip(caught.value.problems, expected, strict=True):
        assert fragment in problem


def test_truncated_npz_is_rejected(tmp_path):
    load_patch_set(tmp_path)
    array = tmp_path / "patches.npz"
    array.write_bytes(array.read_bytes()[:-200])
    with pytest.raises(InputError, match="cut off"):
        load_nodules(tmp_path)


def test_patch_count_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(patch_array, "MAX_PATCHES", 3)
    with pytest.raises(InputError, match="over the limit"):
        load_patch_set(tmp_path)


def test_uint8_patches_are_converted_from_the_window(tmp_path):
    pixels = np.zeros((4, 8, 8), np.uint8)
    pixels[:, 0, 0] = 255, 51, 102, 153
    assert list(load_patch_set(tmp_path, hu=pixels).hu[:, 0, :2].ravel()[:4]) == [
        400,
        -1000,
        -720,
        -1000,
    ]


def test_format_1_loads_and_a_newer_format_is_rejected(tmp_path):
    metadata = {"format": 1, "name": "x", "synthetic": True, "credit": "c", "classes": ["a", "b"]}
    (tmp_path / "about.json").write_text(json.dumps(metadata))
    origin = load_patch_set(tmp_path).origin
    assert (origin.name, origin.synthetic, origin.classes) == ("x", True, ("a", "b"))
    (tmp_path / "about.json").write_text(json.dumps(metadata | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        load_nodules(tmp_path)


@pytest.mark.parametrize(("value", "kind"), [("false", "your own data"), ("Yes", "synthetic")])
def test_synthetic_flag_is_parsed_as_a_boolean(tmp_path, value, kind):
    (tmp_path / "about.json").write_text(json.dumps({"synthetic": value}))
    assert load_patch_set(tmp_path).origin.kind == kind
    (tmp_path / "about.json").write_text(json.dumps({"synthetic": "partly"}))
    with pytest.raises(InputError, match="synthetic is 'partly'"):
        load_patch_set(tmp_path)


def test_public_origin_depends_only_on_the_content_hash(tmp_path, monkeypatch):
    directory = tmp_path / "luna16-slices"
    directory.mkdir()
    origin = load_patch_set(directory).origin
    assert (origin.name, origin.kind, origin.credit) == ("your data", "your own data", "")
    (directory / "about.json").write_text(json.dumps({"credit": "Our ward", "public": True}))
    assert load_patch_set(directory).origin.kind == "your own data"

    manifest = replace(
        load_manifest("luna16-slices"),
        settings={"content": hash_patch_set(load_patch_set(directory))},
    )
    monkeypatch.setattr(registry, "load_manifests", lambda: {manifest.name: manifest})
    assert load_patch_set(tmp_path).origin == manifest.origin
    assert not load_patch_set(tmp_path, CLEAN.replace("007,1", "007,0")).origin.public


def test_write_expands_the_home_directory_and_rejects_an_empty_set(tmp_path, discs, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_patch_set(discs, "~/mine")
    with pytest.raises(InputError, match="no patches"):
        write_patch_set(discs[:0], "empty")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")] == ["home/mine"]


def test_written_set_round_trips_and_is_never_overwritten(tmp_path, discs):
    discs.index["patient"] = "=" + discs.index["patient"]
    discs.index["note"] = "<b>"
    write_patch_set(discs, tmp_path / "set")
    loaded = load_nodules(tmp_path / "set")
    assert np.array_equal(loaded.hu, discs.hu)
    assert loaded.index.to_dict() == discs.index.to_dict()
    assert loaded.origin == discs.origin
    assert "\n'=p0," in (tmp_path / "set" / "index.csv").read_text()
    with pytest.raises(InputError, match="already exists"):
        write_patch_set(discs[:2], tmp_path / "set")


@given(st.lists(st.text("=+-@',;\"a1é", min_size=1), min_size=1))
def test_exported_ids_round_trip_without_formula_injection(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    write_table(pd.DataFrame({"patient": ids, "label": -1.5}), path)
    assert list(Table(path, ["patient", "label"]).cells["patient"]) == ids
    for cell in pd.read_csv(path, dtype=str)["patient"]:
        assert cell[0] not in "=+-@" or float(cell) < 0
