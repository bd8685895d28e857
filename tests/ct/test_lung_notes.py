"""Lung mask warnings and external masks, through the public entry points."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import write_volume

import lungbook
from lungbook import cli
from lungbook.ct.lungs.mask import find_lungs
from lungbook.ct.scan import Scan
from lungbook.datasets.synthetic.chest import make_phantom_chest

MODEL = Path(__file__).parents[1] / "model-format-1.safetensors"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lungs")
    scan = make_phantom_chest()[0]
    lungs = find_lungs(scan)
    right = lungs.mask.copy()
    right[..., right.shape[2] // 2 :] = False
    write_volume(scan, directory / "whole.nii")
    write_volume(Scan(scan.hu[: len(scan.hu) // 2], scan.affine), directory / "half.nii")
    write_volume(Scan(right, lungs.grid.affine), directory / "right.nii")
    bone = scan.hu.copy()
    bone[:, 140:150, 125:135] = 600
    bone[::4, 144, 128] = 1000
    write_volume(Scan((bone - 1024).clip(-1024), scan.affine), directory / "twice.nii")
    return directory


def test_data_check_prints_notes_and_uses_external_mask(directory, capsys):
    (directory / "scans.csv").write_text(
        "image,lungs\nhalf.nii,\nwhole.nii,right.nii\nwhole.nii,\n"
    )
    cli.main(["data", "check", str(directory / "scans.csv")])
    half, right, whole = capsys.readouterr().out.split(str(directory))[1:4]
    assert "cut by the top of the scan" in half
    assert "only one lung" in right
    assert "Note" not in whole


def test_find_nodules_warns_and_searches_only_external_mask(directory):
    model, mask = lungbook.load_model(MODEL), directory / "right.nii"
    with pytest.warns(UserWarning, match="lung mask holds"):
        findings = lungbook.find_nodules(
            model, directory / "whole.nii", lungs=mask, allow_synthetic=True
        )
    assert "The lung mask holds only one lung." in findings.attrs["notes"]
    assert len(findings) > 0
    assert np.all(findings["x"] < 0)


def test_chapter_writes_notes_by_row(tmp_path):
    run = lungbook.Chapter("mine", {"out": str(tmp_path)})
    run.lung_notes(pd.Series({0: "", 3: "The lungs are cut."}))
    table = pd.read_csv(tmp_path / "cases" / "mine_lung_notes.csv")
    assert table.to_dict("records") == [{"row": 3, "notes": "The lungs are cut."}]


def test_clipped_double_intercept_is_rejected(directory):
    with pytest.raises(lungbook.InputError, match="Hounsfield"):
        lungbook.read_ct(directory / "twice.nii")
