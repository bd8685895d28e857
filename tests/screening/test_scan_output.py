"""`scan`'s output directory across several commands, and the provenance of its files."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel
import pandas as pd
import pytest
from conftest import write_volume
from small_chest import limit_candidates, make_chest

import lungbook
from lungbook import InputError, cli
from lungbook.data.readers.scan_list import map_scans
from lungbook.screening import pipeline
from lungbook.utils.files import WEIGHTS
from lungbook.utils.outputs import Output


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    limit_candidates(monkeypatch)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for seed in range(3):
        write_volume(make_chest(seed), directory / f"{seed}.nii")
    return directory


@pytest.fixture(scope="module")
def custom_model(data):
    model = lungbook.load_model(WEIGHTS / "outliner.safetensors")
    model = replace(model, trained_on=model.trained_on | {"dataset": "site <B>"})
    lungbook.save_model(model, data / "SMITH.safetensors")
    return data / "SMITH.safetensors"


def write_batch(data, *rows, header="image,patient"):
    path = data / "batch.csv"
    path.write_text("\n".join([header, *rows]))
    return path


def read_table(directory, name="scans.csv"):
    return pd.read_csv(directory / name, dtype=str, keep_default_na=False)


def test_second_batch_keeps_the_rows_of_the_first(data, tmp_path):
    lungbook.scan(write_batch(data, "0.nii,007", "1.nii,=1+1"), tmp_path)
    first_scans, first_findings = read_table(tmp_path), read_table(tmp_path, "findings.csv")
    scans, findings = lungbook.scan(write_batch(data, "2.nii,NA"), tmp_path)
    assert set(scans["patient"]) == set(findings["patient"]) == {"NA"}
    all_scans, all_findings = read_table(tmp_path), read_table(tmp_path, "findings.csv")
    assert list(all_scans["patient"]) == ["007", "'=1+1", "NA"]
    assert list(all_scans) == list(scans)
    pd.testing.assert_frame_equal(all_scans[:2], first_scans)
    pd.testing.assert_frame_equal(all_findings[: len(first_findings)], first_findings)
    assert list(all_findings["x"][len(first_findings) :].astype(float)) == list(findings["x"])
    assert list(all_findings["folder"].unique()) == list(all_scans["folder"])


def test_repeated_scan_is_listed_once_in_its_old_position(data, tmp_path):
    names = [lungbook.scan(data / f"{n}.nii", tmp_path).scans["folder"][0] for n in (1, 0, 1)]
    assert list(read_table(tmp_path)["folder"]) == names[:2]
    assert not read_table(tmp_path, "findings.csv").duplicated(["folder", "finding"]).any()


def test_concurrent_calls_lose_no_row(data, tmp_path):
    paths = [data / f"{seed}.nii" for seed in range(3)]
    expected = {lungbook.scan(path, tmp_path / "serial").scans["folder"][0] for path in paths}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda path: lungbook.scan(path, tmp_path / "out"), paths * 2))
    assert sorted(read_table(tmp_path / "out")["folder"]) == sorted(expected)


def test_scans_that_differ_in_few_voxels_do_not_overwrite_each_other(data, tmp_path):
    original, edited = make_chest(), make_chest()
    edited.hu[31, 45, 36] = 0
    assert edited.compute_digest() == original.compute_digest()
    lungbook.scan(data / "0.nii", tmp_path / "out")
    lungbook.scan(write_volume(edited, tmp_path / "edited.nii"), tmp_path / "out")
    first, second = read_table(tmp_path / "out")["folder"]
    assert second == f"{first}-2"


def test_failure_row_stays_until_its_patient_is_scanned_again(data, tmp_path):
    lungbook.scan(write_batch(data, "0.nii,007", "missing.nii,B"), tmp_path)
    lungbook.scan(write_batch(data, "2.nii,NA"), tmp_path)
    assert list(read_table(tmp_path)["folder"] != "") == [True, False, True]
    lungbook.scan(write_batch(data, "1.nii,B"), tmp_path)
    assert list(read_table(tmp_path)["patient"]) == ["007", "NA", "B"]


def test_interrupted_batch_lists_its_finished_scans(data, tmp_path, monkeypatch):
    process = pipeline._process_cached

    def interrupt_second(source, **options):
        if source.path.name == "1.nii":
            raise KeyboardInterrupt
        return process(source, **options)

    monkeypatch.setattr(pipeline, "_process_cached", interrupt_second)
    with pytest.raises(KeyboardInterrupt):
        lungbook.scan(write_batch(data, "0.nii,007", "1.nii,B"), tmp_path)
    assert list(read_table(tmp_path)["patient"]) == ["007"]


def test_tables_follow_the_subdirectories(data, tmp_path):
    batch = write_batch(data, "0.nii,007", "1.nii,B", "2.nii,NA")
    edited, deleted, _ = lungbook.scan(batch, tmp_path).scans["folder"]
    expected = read_table(tmp_path, "findings.csv").query("patient != 'B'").reset_index(drop=True)
    (tmp_path / edited / "findings.csv").write_text("my;labels")
    shutil.rmtree(tmp_path / deleted)
    (tmp_path / "scans.csv").unlink()
    lungbook.scan(write_batch(data, "", "2.nii,NA"), tmp_path)
    assert set(read_table(tmp_path)["patient"]) == {"007", "NA"}
    actual = read_table(tmp_path, "findings.csv").sort_values("patient", kind="stable")
    pd.testing.assert_frame_equal(
        actual.drop(columns="row").reset_index(drop=True), expected.drop(columns="row")
    )
    assert (tmp_path / edited / "findings.csv").read_text() == "my;labels"


def test_output_of_release_0_7_is_extended_and_its_dropped_rows_are_recovered(data, tmp_path):
    old_files = {}
    for name, patient in {"A-0000000a": "A", "B-0000000b": "B"}.items():
        files = {
            "findings.csv": f"\ufeffpatient,finding,x,score\n{patient},1,-1.25,0.9\n".encode(),
            "findings.mrk.json": b"{}",
        }
        Output(tmp_path / name).write(files)
        old_files |= {tmp_path / name / file_name: data for file_name, data in files.items()}
    tables = {
        "scans.csv": "\ufeffpatient,row,folder,litres\nB,0,B-0000000b,5.12345\n",
        "findings.csv": "\ufeffpatient,row,finding,x,score\nB,0,1,-1.25,0.9\n",
    }
    Output(tmp_path).write({name: text.encode() for name, text in tables.items()})
    lungbook.scan(write_batch(data, "0.nii,007"), tmp_path)
    scans = read_table(tmp_path).set_index("patient")
    assert list(scans.index) == ["B", "007", "A"]
    assert (scans.loc["B", "litres"], scans.loc["A", "likely_findings"]) == ("5.12345", "1")
    old_findings = read_table(tmp_path, "findings.csv").query("patient != '007'")
    assert old_findings[["folder", "x"]].values.tolist() == [
        ["B-0000000b", "-1.25"],
        ["A-0000000a", "-1.25"],
    ]
    assert all(path.read_bytes() == content for path, content in old_files.items())


def test_one_image_under_two_patients_gets_two_rows(data, tmp_path):
    rows = "0.nii,007,", "0.nii,B,1.0", "0.nii,B,", "0.nii,007,"
    batch = write_batch(data, *rows, header="image,patient,expected_litres")
    scans, _ = lungbook.scan(batch, tmp_path)
    assert list(scans["patient"]) == ["007", "B"]
    assert list(scans["laa950_adjusted"].notna()) == [False, True]
    with pytest.raises(InputError, match=r"data row 1\): this scan is also in data row 0"):
        map_scans(batch, str)


def test_model_column_is_used_and_a_missing_file_is_named(data, custom_model, tmp_path, capsys):
    rows = "0.nii,007,", f"1.nii,B,{custom_model.name}", "2.nii,C,missing.safetensors"
    batch = write_batch(data, *rows, header="image,patient,model")
    assert cli.main(["scan", str(batch), "--out", str(tmp_path)]) == 2
    assert "missing.safetensors does not exist" in capsys.readouterr().err
    scans = read_table(tmp_path)
    assert list(scans["models"].str.count("custom")) == [0, 1, 0]
    assert list(scans["folder"] != "") == [True, True, False]


def test_every_output_names_the_models_by_checksum(data, custom_model, tmp_path):
    paths = [WEIGHTS / f"{role}.safetensors" for role in ("detector", "classifier", "masses")]
    paths.append(custom_model)
    checksums = [hashlib.sha256(path.read_bytes()).hexdigest()[:12] for path in paths]
    scans, _ = lungbook.scan(data / "0.nii", tmp_path, model=custom_model)
    directory = tmp_path / scans["folder"][0]
    report = (directory / "report.html").read_text("utf-8")
    [markup] = json.loads((directory / "findings.mrk.json").read_bytes())["markups"]
    texts = [
        report,
        markup["controlPoints"][0]["description"],
        str(nibabel.load(directory / "nodules.nii.gz").header["descrip"]),
        *(path.read_text("utf-8") for path in tmp_path.rglob("*.csv")),
    ]
    assert all(checksum in text for checksum in checksums for text in texts)
    assert not any("SMITH" in text for text in texts)
    assert "Outliner: a custom model, trained on site &lt;B&gt;" in report

    with pytest.warns(UserWarning, match="lung mask"):
        in_memory = lungbook.find_nodules(lungbook.load_model(custom_model), data / "0.nii")
    assert in_memory.attrs["models"] == scans["models"][0]
