"""Assertions on a built book, whether its studies were run or rendered from records."""

from bs4 import BeautifulSoup

from lungbook.book.claims import CLAIMS

MAX_PAGE_HEIGHT = 6600


def parse_html(path):
    return BeautifulSoup(path.read_text("utf-8"), "html.parser")


def check_opening(browser, path):
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.goto(path.as_uri())
    assert page.locator("article h1 + .tag_answer blockquote").first.inner_text().count(" ") > 8
    assert page.locator(".tag_answer img").first.bounding_box()["y"] < 600, path
    assert page.evaluate("document.documentElement.scrollHeight") < MAX_PAGE_HEIGHT, path
    page.close()


def check_links_of_claims(book):
    rows = parse_html(book / "html" / "findings.html").select(".lungbook-prose tbody tr")
    assert len(rows) == len(CLAIMS)
    targets = {}
    for row in rows:
        name, anchor = row.a["href"].split("#")
        if name not in targets:
            targets[name] = parse_html(book / "html" / name)
        [paragraph] = [p.text for p in targets[name].find(id=anchor)("p") if row.a.text in p.text]
        for heading in ("ours", "verdict"):
            cell = row.select_one(f"[data-heading={heading}]")
            assert next(cell.strings, "") in paragraph, (row.a.text, heading)
