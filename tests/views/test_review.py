"""The review widget: first its kernel side alone, then end to end in JupyterLab."""

import json
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from conftest import make_discs
from live_lab import jupyter_lab, run_all

from lungbook import Review, with_answers, write_patch_set
from lungbook.data.answers import AnswerLog, read_answers
from lungbook.data.origin import Origin

CASES = make_discs(2, 3, dims=3)
CELLS = [
    """
import time, lungbook
from IPython.display import HTML
from lungbook.data.answers import AnswerLog
from lungbook.views import viewer

add = AnswerLog.add
def add_with_delay(log, *answer):
    time.sleep(1 if log.reviewer == "slow" else 0)
    return add(log, *answer)
AnswerLog.add = add_with_delay
patches = lungbook.load_nodules("set")
lungbook.Review(patches)""",
    "viewer.make_patch_browser(patches)",
    "HTML(viewer.render_stacks(viewer.make_plane_stacks(patches.hu[0], patches.spacing[0])))",
]


def send_actions(review, *actions, reason=""):
    for action in actions:
        review._handle_action(
            {"action": action, "version": review.page["version"], "reason": reason}
        )


def select_element(review, selector):
    return BeautifulSoup(review.page["html"], "html.parser").select_one(selector)


def test_browser_state_is_independent_of_labels_and_input_order(tmp_path):
    index = CASES.index.assign(label=1 - CASES.label, score=0.5, why="control")
    first = Review(CASES, "A", tmp_path / "one")
    second = Review(replace(CASES, index=index)[::-1], "A", tmp_path / "two")
    for _ in range(len(CASES)):
        assert first.get_state() | {"layout": ""} == second.get_state() | {"layout": ""}
        send_actions(first, "unsure")
        send_actions(second, "unsure")
    assert select_element(first, "[role=status]").text == "All 6 cases are saved."
    order = list(AnswerLog("A", tmp_path / "one").read())
    assert sorted(order) == sorted(CASES.digests)
    assert order != list(CASES.digests)


def test_review_resumes_after_a_partial_write_and_can_go_back(tmp_path):
    send_actions(Review(CASES, "Ann", tmp_path), "nodule", "nodule")
    with AnswerLog("Ann", tmp_path).path.open("a") as file:
        file.write('\n{"format": 1, "reviewer": "Ann", "ca')
    review = Review(CASES, "ann", tmp_path)
    send_actions(review, "next")
    assert select_element(review, "[role=status]").text == "Case 3 of 6"
    send_actions(review, "back")
    assert select_element(review, "[aria-pressed=true]")["value"] == "nodule"
    send_actions(review, "non-nodule", reason="vessel")
    assert select_element(review, "[role=status]").text == "Case 3 of 6"
    assert select_element(review, "[name=reason][checked]")["value"] == ""
    saved = read_answers(tmp_path, CASES)
    assert sorted(saved["answer"] + saved["reason"]) == ["nodule", "non-nodulevessel"]


@pytest.mark.parametrize("row", range(3))
def test_out_of_order_answers_are_counted_and_reachable(tmp_path, row):
    AnswerLog("A", tmp_path).add(str(CASES.digests[row]), "unsure")
    review = Review(CASES, "A", tmp_path)
    assert select_element(review, "[role=status]").text == "Case 2 of 6"
    send_actions(review, "back", "nodule")
    assert list(with_answers(CASES, tmp_path).rows) == [row]


def test_stale_answer_is_not_applied_to_the_next_case(tmp_path):
    review = Review(CASES, "A", tmp_path)
    click = {"action": "nodule", "version": review.page["version"], "reason": ""}
    review._handle_action(click)
    review._handle_action(click)
    assert read_answers(tmp_path, CASES)["answer"].tolist() == ["nodule"]
    assert select_element(review, "[role=status]").text == "Case 2 of 6"


def test_failed_save_does_not_advance(tmp_path):
    review = Review(CASES, "A", tmp_path / "directory")
    image = select_element(review, "img")
    (tmp_path / "directory").write_text("not a directory")
    for attempt in (1, 2):
        send_actions(review, "nodule")
        assert f"Not saved, at attempt {attempt}" in select_element(review, "[role=alert]").text
        assert select_element(review, "img") == image


def test_question_uses_the_class_names_and_escapes_html(tmp_path):
    assert "a lung nodule?" in Review(CASES, "A", tmp_path).page["html"]
    patches = replace(CASES, origin=Origin("set", classes=("benign", "<b>malignant")))
    review = Review(patches, '"><b>A', tmp_path)
    assert select_element(review, ".lungbook-question").text.endswith("<b>malignant or benign?")
    assert select_element(review, "b") is None
    assert select_element(review, "[value=nodule]").text.startswith("<b>malignant")


@pytest.fixture(scope="module")
def lab(tmp_path_factory, browser):
    """Yield the browser page, its working directory and every WebSocket frame it receives."""
    directory, received = tmp_path_factory.mktemp("lab"), []
    index = CASES.index.assign(patient="HIDDEN", score=0.98765)
    write_patch_set(replace(CASES, index=index), directory / "set")
    with pytest.MonkeyPatch.context() as patch, jupyter_lab(directory, patch, CELLS) as url:
        page = browser.new_page(viewport={"width": 1300, "height": 2000})
        page.on("websocket", lambda s: s.on("framereceived", lambda f: received.append(str(f))))
        run_all(page, url)
        page.locator("lungbook-viewer").nth(2).wait_for()
        yield page, directory, received
        page.close()


def start_review(page, name):
    """Enter a reviewer's name, and wait until its first case can be answered."""
    page.get_by_label("reviewer").fill("")
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    wait_for_case(page, 1)


def wait_for_case(page, case):
    page.get_by_text(f"Case {case} of 6").wait_for()
    page.locator("[value=nodule]:enabled").wait_for()


def read_log(directory, name):
    texts = AnswerLog(name, directory / "reviews").path.read_text().split("\n")[1:]
    return [(line["answer"], line["reason"]) for line in map(json.loads, texts)]


def get_notebook_state(page):
    """Return each cell's type and source, and the index of the active cell."""
    return page.evaluate("""() => {
        const notebook = jupyterapp.shell.currentWidget.content;
        const cells = notebook.widgets.map(c => [c.model.type, c.model.sharedModel.source]);
        return [cells, notebook.activeCellIndex];
    }""")


def test_keyboard_review_is_blinded_and_does_not_edit_the_notebook(lab):
    page, directory, received = lab
    start_review(page, "first")
    before = get_notebook_state(page)
    start_review(page, "b1 w2")
    for key in [*"abddx456", "Shift+M", "ArrowDown", "ArrowDown", "ArrowUp"]:
        page.keyboard.press(key)
    review = page.locator("lungbook-viewer").first
    assert review.get_by_label("lung", exact=True).is_checked()
    assert review.get_by_text("axial 10 of 16").is_visible()
    for key in "wr2":
        page.keyboard.press(key)
    wait_for_case(page, 2)
    assert review.get_by_label("soft tissue").is_checked()
    assert review.get_by_text("axial 9 of 16").is_visible()
    page.keyboard.press("1")
    wait_for_case(page, 3)
    assert read_log(directory, "b1 w2") == [("non-nodule", "infection"), ("nodule", "")]
    assert get_notebook_state(page) == before
    traffic = "".join(received)
    assert "lungbook-stack" in traffic
    assert not any(secret in traffic for secret in ("HIDDEN", "0.98765", *CASES.digests))


@pytest.mark.parametrize("name", ["quick", "slow"])
def test_repeated_click_or_key_press_gives_one_answer(lab, name):
    page, directory, _ = lab
    start_review(page, name)
    page.get_by_role("button", name="unsure").dblclick(delay=150)
    wait_for_case(page, 2)
    page.keyboard.down("1")
    page.keyboard.down("1")
    wait_for_case(page, 3)
    page.keyboard.down("1")
    page.keyboard.up("1")
    # The second key press arrives just as the next case is displayed.
    page.locator("lungbook-viewer form").first.evaluate("""form => {
        const key = {key: "2", bubbles: true};
        const tap = () => form.dispatchEvent(new KeyboardEvent("keydown", key));
        new MutationObserver((_, self) => { self.disconnect(); tap(); })
            .observe(form, {childList: true});
        tap();
    }""")
    wait_for_case(page, 4)
    assert read_log(directory, name) == [("unsure", ""), ("nodule", ""), ("non-nodule", "")]


def test_changing_only_the_reason_is_saved(lab):
    page, directory, _ = lab
    start_review(page, "careful")
    page.get_by_label("scar").check()
    page.get_by_role("button", name="non-nodule").click()
    wait_for_case(page, 2)
    page.keyboard.press("b")
    wait_for_case(page, 1)
    assert page.get_by_label("scar").is_checked()
    page.keyboard.press("ArrowRight")
    page.get_by_label("vessel").check()
    page.get_by_text("The reason is saved.").wait_for()
    assert page.locator("lungbook-viewer").first.get_by_text("axial 10 of 16").is_visible()
    page.get_by_role("button", name="next", exact=True).click()
    wait_for_case(page, 2)
    assert read_log(directory, "careful") == [("non-nodule", "scar"), ("non-nodule", "vessel")]


@pytest.mark.parametrize("number", [1, 2], ids=["widget", "plain HTML"])
def test_viewer_keeps_its_slice_when_the_window_changes(lab, number):
    page, *_ = lab
    viewer = page.locator("lungbook-viewer").nth(number)
    viewer.get_by_role("img").nth(1).click()
    before = get_notebook_state(page)
    page.keyboard.press("ArrowUp")
    page.mouse.wheel(0, -100)
    image = viewer.get_by_alt_text("coronal 7 of 16")
    in_lung_window = image.get_attribute("src")
    viewer.get_by_label("soft tissue").click()
    assert image.get_attribute("src") != in_lung_window
    assert get_notebook_state(page) == before
