"""NLST's cohort selection on IDC's real index, and its download from a loopback server."""

from dataclasses import replace
from importlib.metadata import version

import pandas as pd
import pytest
from conftest import serve_bucket, use_manifest
from dicom_files import write_series

from lungbook import InputError, cli
from lungbook.book import claims, verdicts
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import idc, nlst
from lungbook.datasets.synthetic.emphysema import SyntheticChest
from lungbook.utils.download import DownloadError


@pytest.fixture(scope="module")
def all_series():
    return idc.load_ct_series("nlst").assign(exclusion_reason="")


@pytest.fixture(scope="module")
def series(all_series):
    return nlst.select_diagnostic_series(all_series)


@pytest.fixture(scope="module")
def findings(series):
    """Synthetic reports: every third ID has emphysema in year 1, and all have another finding."""
    ids = series["PatientID"].unique().astype(int)
    emphysema = pd.DataFrame({"pid": ids[ids % 3 == 0], "study_yr": 1, "sct_ab_desc": 59})
    other = pd.DataFrame({"pid": ids, "study_yr": 0, "sct_ab_desc": 51})
    return pd.concat([emphysema, other]).astype(str)


def test_one_diagnostic_series_per_participant_and_year(series):
    assert not series.duplicated(["PatientID", "year"]).any()
    assert series["PatientID"].nunique() > 26_000
    assert series["instanceCount"].min() >= 60
    assert set(series["year"]) == {0, 1, 2}
    assert (series["SeriesDescription"].str[0].astype(int) == series["year"]).mean() > 0.99
    assert series["soft"].mean() > 0.85


def test_labels_and_splits_match_paper(series, findings):
    scans = nlst.select_cohort(series, findings, None)
    participants = scans.groupby("PatientID").agg({"label": "max", "split": "first"})
    assert participants["label"].value_counts().to_dict() == {0: 3859, 1: 2789}
    split_sizes = participants["split"].value_counts()[["train", "val", "test"]].tolist()
    assert split_sizes == pytest.approx([3166, 1319, 2163], abs=5)
    assert (scans["label"] == (scans["PatientID"].astype(int) % 3 == 0)).all()
    assert set(scans.query("label == 1")["year"]) == {1}
    assert scans.groupby("PatientID")["split"].nunique().max() == 1
    assert scans.query("split == 'test'")["PatientID"].is_unique
    subset = nlst.select_cohort(series, findings, 50)
    assert subset["PatientID"].nunique() == 50
    pd.testing.assert_frame_equal(subset, scans.loc[subset.index])


@pytest.fixture
def served_series(all_series, findings, server, monkeypatch, fresh_home):
    """Serve thirty participants of the real index, with two files for each series."""
    table = all_series[all_series["PatientID"].isin(sorted(all_series["PatientID"].unique())[:30])]
    table = table[table["instanceCount"] >= nlst.MIN_SLICES]
    table = table.assign(instanceCount=2, series_size_MB=1)
    monkeypatch.setattr(nlst, "MIN_SLICES", 2)
    monkeypatch.setattr(idc, "load_ct_series", lambda name: table.drop(columns="exclusion_reason"))
    for row in table.itertuples():
        serve_bucket(server, row.aws_bucket, f"{row.crdc_series_uuid}/", {"a": b"a", "b": b"b"})
    release = version("idc-index-data").split(".")[0]
    prefix = f"bigquery_export/idc_v{release}_clinical/nlst_ctab/"
    reports = findings[findings["pid"].isin(table["PatientID"])]
    serve_bucket(server, "idc-open-metadata", prefix, {"0.parquet": reports.to_parquet()})
    serve_geometry(server, table, irregular_uids=[])
    settings = {"bucket_url": server.url + "/{}/", "geometry_url": server.url + "/geometry"}
    use_manifest(monkeypatch, replace(load_manifest("nlst"), settings=settings))
    return table


def serve_geometry(server, series, irregular_uids):
    geometry = series[["SeriesInstanceUID"]].copy()
    geometry["regularly_spaced_3d_volume"] = ~geometry["SeriesInstanceUID"].isin(irregular_uids)
    server.files["/geometry"] = geometry.to_parquet()


def select_expected_scans(series, findings, participant_count):
    return nlst.select_cohort(nlst.select_diagnostic_series(series), findings, participant_count)


def test_download_checks_disk_space_and_writes_table(served_series, findings, server, capsys):
    served_series["series_size_MB"] = 1e12
    with pytest.raises(InputError, match="MB free"):
        download_dataset("nlst", participants=10)
    assert not any(path.endswith("/a") for path, _ in server.requests)

    served_series["series_size_MB"] = 1
    directory = download_dataset("nlst", participants=10)
    expected = select_expected_scans(served_series, findings, 10)
    assert f"To download: {len(expected)} series, {len(expected)} MB." in capsys.readouterr().err
    table = pd.read_csv(directory / "scans.csv")
    assert table[["label", "split"]].values.tolist() == expected[["label", "split"]].values.tolist()
    assert all((directory / image / "b").read_bytes() == b"b" for image in table["image"])
    server.requests.clear()
    download_dataset("nlst", participants=10)
    assert not server.requests


def test_unusable_series_are_replaced_or_reported_without_changing_splits(
    served_series, findings, server, capsys
):
    baseline = select_expected_scans(served_series, findings, 10)
    candidates = baseline[baseline["split"] != "test"].drop_duplicates("PatientID")
    uids = served_series["SeriesInstanceUID"]
    uids_with_alternative = uids[served_series.duplicated(["PatientID", "StudyDate"], keep=False)]
    candidates = candidates[candidates["SeriesInstanceUID"].isin(uids_with_alternative)]
    replaced, unusable, missing = candidates.head(3).itertuples()
    irregular_uids = uids[served_series["PatientID"] == unusable.PatientID].tolist()
    irregular_uids.append(replaced.SeriesInstanceUID)
    serve_geometry(server, served_series, irregular_uids)
    del server.files[f"/{missing.aws_bucket}/{missing.crdc_series_uuid}/b"]
    with pytest.raises(DownloadError, match=r"1 download\(s\) failed.*HTTP 404"):
        download_dataset("nlst", participants=10)

    manifest = load_manifest("nlst")
    table = pd.read_csv(manifest.directory / "scans.csv", dtype={"patient": str})
    excluded = pd.read_csv(manifest.directory / "left_out.csv", dtype=str)
    assert f"unusable series, of {unusable.PatientID}." in capsys.readouterr().err
    assert set(excluded["patient"]) == {unusable.PatientID, missing.PatientID}
    assert len(table) + len(excluded) == len(baseline)
    assert not any((manifest.scan_directory / uid).exists() for uid in irregular_uids)
    assert [replaced.PatientID, replaced.year] in table[["patient", "year"]].values.tolist()
    assert set(table["patient"] + table["split"]) <= set(baseline["PatientID"] + baseline["split"])


def test_failures_are_tolerated_up_to_the_given_fraction(served_series, findings, server, capsys):
    expected = select_expected_scans(served_series, findings, 10)
    missing = expected.iloc[0]
    del server.files[f"/{missing.aws_bucket}/{missing.crdc_series_uuid}/b"]
    with pytest.raises(DownloadError, match="incomplete"):
        download_dataset("nlst", participants=10, max_missing_fraction=0.9 / len(expected))
    directory = download_dataset("nlst", participants=10, max_missing_fraction=1.1 / len(expected))
    assert "Continuing without" in capsys.readouterr().err
    assert list(pd.read_csv(directory / "scans.csv")["series"]) == list(
        expected["SeriesInstanceUID"][1:]
    )


@pytest.mark.integration
def test_nlst_command_resumes_after_failures_and_judges_claims(
    served_series, findings, server, tmp_path, capsys
):
    scans = list(select_expected_scans(served_series, findings, 16).itertuples())
    irregular = next(scan for scan in scans[1::2][::-1] if not scan.label and scan.split != "test")
    for number, scan in enumerate(scans):
        chest = SyntheticChest(number, "panlobular" if scan.label else "none").read()
        write_series(chest, tmp_path / str(number), scan.SeriesInstanceUID)
        paths = sorted((tmp_path / str(number)).iterdir())
        if scan is irregular:  # It passes IDC's geometry check, but a slice is missing.
            del paths[9]
        files = {path.name: path.read_bytes() for path in paths}
        serve_bucket(server, scan.aws_bucket, f"{scan.crdc_series_uuid}/", files)
    all_files = dict(server.files)
    command = ["nlst", "--participants", "16", "--out", str(tmp_path / "out"), "--profile", "quick"]
    command += ["-p", "networks", "conv_lstm mil_max", "-p", "steps", "2"]

    def serve_all_except(missing_scans):
        server.files = {
            path: content
            for path, content in all_files.items()
            if not any(scan.crdc_series_uuid in path for scan in missing_scans)
        }

    # Half of the series are unavailable, which exceeds the tolerated fraction.
    serve_all_except(scans[::2])
    assert cli.main(command) == 1
    assert not (tmp_path / "out" / "html").exists()

    # The host recovers after one transient error, but one series remains unavailable.
    serve_all_except([next(s for s in scans[::2] if not s.label and s.split == "train")])
    downloaded_uids = {path.name for path in load_manifest("nlst").scan_directory.iterdir()}
    server.errors += [503]
    server.requests.clear()
    assert cli.main(command) == 0
    requested = [s for s in scans if any(s.crdc_series_uuid in path for path, _ in server.requests)]
    assert not downloaded_uids & {scan.SeriesInstanceUID for scan in requested}
    assert "Continuing without" in capsys.readouterr().err

    page = (tmp_path / "out" / "html" / "emphysema.html").read_text("utf-8")
    assert "Scans left out as unusable: 1" in page
    assert set(pd.read_csv(tmp_path / "out" / "results" / "emphysema.csv")["dataset"]) == {"nlst"}
    assert (tmp_path / "out" / "results" / "findings.csv").exists()

    # Two steps train nothing. With a baseline above chance, this run would decide the claim.
    [run] = [
        run for run in verdicts.load_runs(tmp_path / "out") if "nlst" in run.metadata["datasets"]
    ]
    run.results.loc[run.results.eval("metric == 'auc' and condition == 'given'"), "low"] = 0.6
    runs = [*verdicts.load_runs(tmp_path / "none"), run]
    verdict = verdicts.judge_claim(claims.EMPHYSEMA[0], runs)
    assert (verdict.dataset, verdict.kind) == ("nlst", "real CT")
