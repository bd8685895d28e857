"""The studies of a default build, which are rendered from their records without training."""

import json
import re
import runpy

import nbformat
import pandas as pd
import pytest
from book_checks import check_links_of_claims, check_opening, parse_html

from lungbook import cli
from lungbook.book import execution, pages, recorded
from lungbook.book.scheduling import RECORDS
from lungbook.utils.files import PACKAGE
from lungbook.utils.outputs import Output


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    out = tmp_path_factory.mktemp("drawn") / "out"
    Output(out).write({"cases/comparison.csv": b"of an earlier run"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUNGBOOK_HOME", str(out.with_name("home")))
        assert cli.main(["build", *RECORDS, "findings", "--out", str(out)]) == 0
    return out


def test_default_build_trains_and_downloads_nothing_and_removes_old_cases(book):
    assert not list(book.with_name("home").glob("cache/networks/*"))
    assert not list(book.with_name("home").glob("downloads/*"))
    assert not list(book.glob("cases/*"))


@pytest.mark.parametrize("chapter", RECORDS)
def test_study_results_equal_its_record(book, chapter):
    record = recorded.load_record(RECORDS[chapter])
    written = recorded.read_results(book / "results" / f"{chapter}.csv")
    pd.testing.assert_frame_equal(written, record.results, check_dtype=False)
    page = parse_html(book / "html" / f"{chapter}.html")
    assert record.metadata["commit"] in page.select_one(".tag_foot").text
    assert page.article.text.count(record.metadata["commit"]) == page.select_one(
        ".tag_foot"
    ).text.count(record.metadata["commit"])
    assert "shows your own data" not in "".join(quote.text for quote in page("blockquote"))


@pytest.mark.parametrize("chapter", [*RECORDS, "findings"])
def test_each_page_opens_with_its_answer_and_is_short(book, browser, chapter):
    for name in pages.split_pages(
        chapter, nbformat.read(execution.get_notebook_path(chapter), 4).cells
    ):
        check_opening(browser, book / "html" / f"{name}.html")


def test_each_claim_links_to_its_estimate(book):
    check_links_of_claims(book)


def test_each_figure_has_its_own_caption_as_alt_text(book):
    figures = parse_html(book / "html" / "radiologists_chance.html").select(".lungbook-figure")
    assert len(figures) == 4
    for figure in figures:
        assert figure.img["alt"] == figure.find_next("em").text


def test_phone_layout_has_narrow_charts_that_enlarge_on_tap(book, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((book / "html" / "adaptation.html").as_uri())
    image = page.locator(".tag_answer img")
    assert image.evaluate("image => image.currentSrc != image.src")
    before = image.bounding_box()["width"]
    image.click()
    assert image.bounding_box()["width"] > 1.5 * before
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_offline_download_is_the_whole_notebook(book, browser):
    page = browser.new_page()
    page.goto((book / "html" / "adaptation_better.html").as_uri())
    with page.expect_download() as download:
        page.locator('a[href$=".ipynb"]').dispatch_event("click")
    assert download.value.suggested_filename == "adaptation.ipynb"
    saved = json.loads(download.value.path().read_bytes())
    assert saved == json.loads(execution.get_notebook_path("adaptation").read_bytes())


def test_terms_link_to_glossary_and_references_have_urls(book):
    links = {a["href"] for a in parse_html(book / "html" / "data.html").select("article a")}
    assert {"glossary.html#term-nodule", "glossary.html#term-voxel"} <= links
    entries = parse_html(book / "html" / "references.html").select("article li")
    assert len(entries) > 30
    assert all(entry.find("a", href=re.compile("^https://")) for entry in entries)


def test_front_pages_match_the_records():
    script = runpy.run_path(str(PACKAGE.parent / "scripts" / "front_page.py"))
    error = recorded.load_record(RECORDS["comparison"]).get_estimate(
        "recommended", "balanced_error"
    )
    for page in script["PAGES"]:
        assert page.read_text("utf-8") == script["with_headlines"](page)
        assert f"{error:.1%}" in page.read_text("utf-8")
