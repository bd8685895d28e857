"""The whole book at the profile `smoke`, through papermill, and then in a browser."""

import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from book_checks import check_links_of_claims, check_opening
from conftest import make_discs, read_chapter_html, run_chapter
from dicom_files import BIRTH_DATE, write_series

from lungbook import cli, fit, load_nodules, load_volumes, recipe, save_model, write_patch_set
from lungbook.book import execution, pages, record, recorded
from lungbook.book.claims import CLAIMS, RELATED_TASK, SECOND_READERS
from lungbook.data.answers import AnswerLog
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.ratings import COLUMNS as RATING_COLUMNS
from lungbook.datasets.synthetic.chest import make_phantom_chest
from lungbook.training.density_profile import fit_profile
from lungbook.utils.files import get_home_directory, get_shipped_directory

LESSONS = [chapter for chapter in execution.CHAPTERS if chapter.startswith("lesson")]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    out = tmp_path_factory.mktemp("book") / "out"
    assert cli.main(["build", "--profile", "smoke", "--out", str(out)]) == 0
    return out


@pytest.mark.parametrize("chapter", execution.CHAPTERS)
def test_each_chapter_writes_results_and_labels_its_data(book, chapter):
    results = pd.read_csv(book / "results" / f"{chapter}.csv")
    assert " ".join(results) == "dataset model condition metric value low high n p_value"
    assert not results.duplicated(["dataset", "model", "condition", "metric"]).any()
    assert results["value"].notna().sum() >= (1 if chapter in LESSONS else 4)
    intervals = results.dropna(subset="low")
    assert (intervals["low"] < intervals["high"]).all()
    assert len(intervals) or chapter in ("lesson_unet", "lesson_detection")  # Too few patients.
    page = (book / "html" / f"{chapter}.html").read_text("utf-8")
    assert "Its figures mean nothing" in page
    assert "synthetic" in page


def test_comparison_scores_every_test_row_with_every_model(book):
    cases = pd.read_csv(book / "cases" / "comparison.csv")
    test_rows = list(load_nodules(profile="smoke").split().test.rows)
    assert cases["model"].nunique() == 9
    assert all(list(rows) == test_rows for _, rows in cases.groupby(["model", "condition"])["row"])
    assert cases["score"].between(0, 1).all()


def test_book_contains_no_local_path(book):
    directories = [
        str(path)
        for path in (book.parent, get_home_directory(), get_shipped_directory("book").parent)
    ]
    for file in (book / "html").rglob("*"):
        if file.suffix in (".html", ".ipynb", ".js"):
            assert not any(
                directory + "/" in file.read_text("utf-8") for directory in directories
            ), file


def test_plain_papermill_on_user_2d_patches_is_reproducible(tmp_path, monkeypatch):
    discs = make_discs()
    index = discs.index.assign(split=np.where(discs.rows < 60, "train", "test"))
    write_patch_set(PatchSet.of(discs.hu, index, Origin("<b>$x$")), tmp_path / "set")
    for out in "ab":
        monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / f"home-{out}"))
        values = {"profile": "smoke", "nodules": str(tmp_path / "set"), "out": str(tmp_path / out)}
        papermill.execute_notebook(
            execution.get_notebook_path("comparison"), tmp_path / "run.ipynb", values
        )
    for kind in ("results", "cases"):
        first, second = (tmp_path / out / kind / "comparison.csv" for out in "ab")
        assert first.read_bytes() == second.read_bytes()
    assert set(pd.read_csv(first)["row"]) == set(range(60, 80))
    assert "resnet_3d" not in first.read_text("utf-8")
    page = (tmp_path / "run.ipynb").read_text("utf-8")
    assert "<b>$x" not in page
    assert "shows your own data" in page


def test_user_scan_gives_findings_without_patient_name(book, tmp_path):
    """The DICOM copy of the phantom must give the same findings as the `book` fixture."""
    write_series(make_phantom_chest()[0], tmp_path / "scan")
    (tmp_path / "scans.csv").write_text("image;patient\nscan;=1+1\n")
    values = {"profile": "smoke", "scan": str(tmp_path / "scans.csv")}
    run_chapter("your_scan", values, tmp_path / "out")
    actual, expected = (
        pd.read_csv(out / "cases" / "your_scan.csv") for out in (tmp_path / "out", book)
    )
    assert list(expected) == ["x", "y", "z", "diameter_mm", "score"]
    assert expected["score"].is_monotonic_decreasing
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=1e-3)
    assert set(actual["patient"]) == {"'=1+1"}
    written = "".join(path.read_text("utf-8") for path in (tmp_path / "out").glob("[!.]*/*"))
    assert "Zzyzx" not in written
    assert BIRTH_DATE not in written


def test_real_answers_replace_the_simulated_reader(book, tmp_path):
    patches = load_nodules(profile="smoke")
    for digest, label in zip(patches.digests, patches.label, strict=True):
        AnswerLog("A", tmp_path / "reviews").add(str(digest), "non-nodule" if label else "nodule")
    run_chapter(
        "radiologists", {"profile": "smoke", "answers": str(tmp_path / "reviews")}, tmp_path
    )
    results = pd.read_csv(tmp_path / "results" / "radiologists.csv")
    assert "simulated reader" not in set(results["condition"])
    reviewer_rows = results.query("condition == 'your reviewers' and metric == 'mismatch_rate'")
    assert reviewer_rows["value"].dropna().tolist()[:2] == [1, 1]
    assert not find_missing_keys(results, "radiologists", "your reviewers")


def find_missing_keys(results, chapter, reader=""):
    """Return the result keys that claims need and `results` lacks, for one `reader` or none."""
    written = set(zip(results["model"], results["metric"], results["condition"], strict=True))
    claims = [claim for claim in CLAIMS if claim.chapter == chapter]
    keys = {key for claim in claims for key in (*claim.evidence, claim.better) if key}
    readers = {*SECOND_READERS, *RELATED_TASK}
    return {
        key for key in keys if (key[2] == reader if reader else key[2] not in readers)
    } - written


@pytest.mark.parametrize(
    ("chapter", "reader"),
    [("radiologists", "LIDC's other readers"), ("noisy_labels", "one radiologist")],
)
def test_rated_cubes_give_real_second_readers(book, tmp_path, chapter, reader):
    cubes = make_discs(patients=20, dims=3)
    rating_noise = np.random.default_rng(0).integers(-1, 3, (len(cubes), 4))
    ratings = np.where(cubes.label[:, None], 5 - rating_noise - 1, 2 + rating_noise).clip(1, 5)
    index = cubes.index.assign(**dict(zip(RATING_COLUMNS, ratings.T, strict=True)))
    write_patch_set(PatchSet.of(cubes.hu, index, cubes.origin), tmp_path / "cubes")
    run_chapter(chapter, {"profile": "smoke", "cubes": str(tmp_path / "cubes")}, tmp_path)
    assert not find_missing_keys(
        pd.read_csv(tmp_path / "results" / f"{chapter}.csv"), chapter, reader
    )


@pytest.mark.parametrize("chapter", sorted({claim.chapter for claim in CLAIMS}))
def test_every_result_needed_by_a_claim_is_written(book, chapter):
    assert not find_missing_keys(pd.read_csv(book / "results" / f"{chapter}.csv"), chapter)


def test_recommended_emphysema_scores_equal_fit_profile(book):
    train, _, test = load_volumes(profile="smoke").split()
    cases = pd.read_csv(book / "cases" / "emphysema.csv").query("model == 'recommended'")
    assert list(cases["score"]) == pytest.approx(fit_profile(train)(test), abs=1e-6)


def test_leave_out_excludes_the_scanned_patient_from_training(tmp_path):
    write_series(make_phantom_chest()[0], tmp_path / "scan", "1.2.3.4.5")
    discs = make_discs()
    series = np.where(discs.patient == "p3", "1.2.3.4.5", "")
    index = discs.index.assign(series=series, split=np.where(discs.rows < 60, "train", "test"))
    write_patch_set(PatchSet.of(discs.hu, index, discs.origin), tmp_path / "set")
    values = {"profile": "smoke", "nodules": str(tmp_path / "set"), "scan": str(tmp_path / "scan")}
    for leave_out, trained_on in ((False, 1), (True, 0)):
        run_chapter("your_scan", values | {"leave_out": leave_out}, tmp_path)
        results = pd.read_csv(tmp_path / "results" / "your_scan.csv").set_index("metric")
        assert results.loc["scans_trained_on", "value"] == trained_on
    assert "never seen a real scan" in (tmp_path / "notebooks" / "your_scan.ipynb").read_text(
        "utf-8"
    )


def test_record_stores_results_and_command(book, tmp_path, monkeypatch):
    for module in (record, recorded):
        monkeypatch.setattr(module, "get_shipped_directory", lambda _: tmp_path)
    assert cli.main(["record", "mine", "data", "--profile", "smoke", "--commit", "abc"]) == 0
    recorded_run = recorded.load_record("mine")
    assert (recorded_run.metadata["command"], recorded_run.chapter) == (
        "lungbook record mine data --profile smoke",
        "data",
    )
    pd.testing.assert_frame_equal(recorded_run.results, pd.read_csv(book / "results" / "data.csv"))
    assert sorted(path.name for path in tmp_path.glob("*/*/*")) == ["results.csv", "run.json"]


def test_private_page_is_announced_and_contains_no_directory_name(tmp_path, capsys):
    discs, directory, out = make_discs(), tmp_path / "ward" / "SMITH_JOHN", tmp_path / "JONES"
    write_patch_set(discs, directory)
    (directory / "about.json").unlink()
    options = ["--profile", "smoke", "--out", str(out)]
    assert cli.main(["build", "data", "--nodules", str(directory), *options]) == 0
    capsys.readouterr()
    assert cli.main(["build", "findings", *options]) == 0
    assert "These pages show your own data: data." in capsys.readouterr().out
    front_page = (out / "html" / "index.html").read_text("utf-8")
    assert re.search(r'show your own data: <a [^>]*href="data.html"', front_page)
    save_model(fit(recipe("resnet_2d", discs, "smoke"), load_nodules(directory)), out / "model")
    for file in filter(Path.is_file, out.rglob("*")):
        assert not re.search(b"SMITH|JONES", file.read_bytes()), file


@pytest.mark.parametrize("chapter", execution.CHAPTERS)
def test_each_page_has_solutions_download_and_footer(book, chapter):
    page = read_chapter_html(book, chapter)
    assert page.count("Show the solution") >= 2
    assert page.index("Show the solution to 1") < page.index("<strong>2.</strong>")
    assert f'href="_sources/{chapter}.ipynb"' in page
    assert "This run." in page


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_shows_the_source_and_its_solutions_pass_their_checks(book, lesson):
    page = read_chapter_html(book, lesson)
    assert re.search(
        r"From <code.*>lungbook\.(models|label_noise|interpretability|screening)\.", page
    )
    assert page.count("</strong> Right.") == page.count("Not written yet") >= 1


def test_rebuilding_one_chapter_repeats_its_results_and_keeps_the_others(book, capsys):
    paths = [book / "results" / f"{chapter}.csv" for chapter in execution.CHAPTERS]
    expected = [path.read_bytes() for path in paths]
    assert cli.main(["build", "data", "--profile", "smoke", "--out", str(book)]) == 0
    assert re.findall(r"(\w+): running", capsys.readouterr().out) == ["data"]
    assert [path.read_bytes() for path in paths] == expected
    assert "This run." in read_chapter_html(book, "comparison")


def test_findings_ignores_smoke_runs(book):
    page = (book / "html" / "findings.html").read_text("utf-8")
    assert "(recorded, profile quick" in page
    assert "(this build" not in page


def test_user_target_site_and_labels_are_all_scored(tmp_path):
    discs = make_discs(patients=30)
    write_patch_set(discs, tmp_path / "source")
    label = np.where(discs.rows < 8, "yes", np.where(discs.rows < 60, discs.label, ""))
    index = discs.index.assign(label=label, split=np.where(discs.rows < 8, "train", "test"))
    write_patch_set(PatchSet.of(discs.hu + 90, index, Origin("site")), tmp_path / "site")
    values = {"profile": "smoke", "nodules": str(tmp_path / "source")}
    run_chapter(
        "adaptation", values | {"target": str(tmp_path / "site"), "shifts": "none"}, tmp_path
    )
    cases = pd.read_csv(tmp_path / "cases" / "adaptation.csv").query("condition == 'target'")
    assert {"frozen", "recommended"} <= set(cases["model"])
    assert all(list(rows) == list(range(8, 120)) for _, rows in cases.groupby("model")["row"])
    assert cases["score"].between(0, 1).all()
    results = pd.read_csv(tmp_path / "results" / "adaptation.csv").query("condition == 'target'")
    assert set(results["n"]) == {52}

    before = (tmp_path / "source" / "index.csv").read_bytes()
    answers = AnswerLog("A", tmp_path / "reviews")
    for digest, label in zip(discs.digests[:9], discs.label, strict=False):
        answers.add(str(digest), "nodule" if label else "non-nodule")
    options = {"experiments": False, "pretrained": False, "answers": str(tmp_path / "reviews")}
    run_chapter("noisy_labels", values | options, tmp_path)
    results = pd.read_csv(tmp_path / "results" / "noisy_labels.csv")
    assert "changed_among" in set(results.query("condition == 'reviewed'")["metric"])
    cases = pd.read_csv(tmp_path / "cases" / "noisy_labels.csv").query("model == 'recommended'")
    assert list(cases["row"]) == list(range(120))
    corrected = pd.read_csv(tmp_path / "cases" / "noisy_labels_corrected_index.csv")
    assert list(corrected["label_given"]) == list(discs.label)
    assert (tmp_path / "source" / "index.csv").read_bytes() == before


@pytest.mark.parametrize("lesson", LESSONS)
def test_lesson_pages_open_with_their_answer_and_are_short(book, browser, lesson):
    for name in pages.split_pages(
        lesson, nbformat.read(execution.get_notebook_path(lesson), 4).cells
    ):
        check_opening(browser, book / "html" / f"{name}.html")


def test_each_claim_links_to_its_estimate_after_phantom_runs(book):
    check_links_of_claims(book)


def test_no_page_is_wider_than_a_phone(book, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    for path in sorted((book / "html").glob("*.html")):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path


def test_every_page_works_from_disk(book, browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("requestfailed", lambda request: errors.append(request.url))
    page.route(re.compile("^https?:"), lambda route: route.abort())
    for path in sorted((book / "html").glob("*.html")):
        page.goto(path.as_uri())
        assert not errors, path
        assert page.evaluate(
            "[...document.querySelectorAll('article img')].every(i => i.naturalWidth && i.alt)"
        )
        for link in page.evaluate("[...document.links].map(a => a.href)"):
            if link.startswith("file:"):
                assert Path(unquote(urlparse(link).path)).exists(), (path, link)


def test_equations_the_viewer_and_search_work(book, browser):
    page = browser.new_page()
    page.goto((book / "html" / "data.html").as_uri())
    page.wait_for_selector("mjx-container svg")
    stack = page.locator(".lungbook-stack").first
    before = stack.get_by_role("img").screenshot()
    stack.locator("input").fill("3")
    assert stack.locator(".lungbook-caption").inner_text() == "axial 4 of 32"
    assert stack.get_by_role("img").screenshot() != before
    page.goto((book / "html" / "search.html").as_uri() + "?q=Hounsfield")
    page.wait_for_selector("ul.search a[href^='data.html']")
