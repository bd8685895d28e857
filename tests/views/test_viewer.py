"""The viewer's geometry, and its behaviour in a static page without a kernel."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lungbook.ct.outline import Outline
from lungbook.ct.scan import Scan
from lungbook.screening.detection import BRIEF_COLUMNS, Findings
from lungbook.views.scans import make_finding_stack
from lungbook.views.stacks import Stack, render_viewer
from lungbook.views.viewer import make_patch_browser, make_plane_stacks, render_stacks

SPACING = np.array([2.0, 1.0, 1.0])
BLANK = np.full((12, 32, 32), -900, np.int16)
BRIGHT, HALF_BRIGHT = 246, 162  # 100 HU in the lung window, and half way to the background.
DIRECTIONS = {
    "H": np.s_[-2:],
    "F": np.s_[:2],
    "P": np.s_[:, -2:],
    "A": np.s_[:, :2],
    "L": np.s_[:, :, -2:],
    "R": np.s_[:, :, :2],
}


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 600})
    page.set_default_timeout(10_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: errors.append(request.url))
    yield page
    page.close()
    assert errors == []


def load_viewer(page, stacks, margin=0):
    spacer = f'<div style="height:{margin}px"></div>'
    theme = "<style>img { padding: 9px; box-sizing: border-box; filter: brightness(0.8) }</style>"
    page.set_content(f"<!doctype html>{theme}{spacer}{render_stacks(stacks)}{spacer}")


def scroll_wheel(page, pixels, times=1):
    for _ in range(times):
        page.mouse.wheel(0, pixels)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 30)))")


def take_screenshot(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).astype(int)


@pytest.mark.parametrize("letter", DIRECTIONS)
def test_orientation_label_is_on_the_matching_anatomical_side(page, letter):
    hu = BLANK.copy()
    hu[DIRECTIONS[letter]] = 100
    load_viewer(page, make_plane_stacks(hu, SPACING))
    panels = page.locator(".lungbook-panel", has=page.get_by_text(letter, exact=True))
    assert panels.count() == 2
    for panel in panels.all():
        frame, label_box = (
            panel.bounding_box(),
            panel.get_by_text(letter, exact=True).bounding_box(),
        )
        rows, columns = np.nonzero((take_screenshot(panel) == BRIGHT).all(-1))
        bright = np.array([columns.mean() + frame["x"], rows.mean() + frame["y"]])
        assert np.linalg.norm(bright - [label_box["x"] + 9, label_box["y"] + 9]) < 50


def test_unknown_geometry_has_no_orientation_labels_or_scale_bar():
    unknown = make_plane_stacks(BLANK, np.full(3, np.nan))
    assert [stack.orientation for stack in unknown] == ["", "", ""]
    assert " mm<" not in render_stacks(unknown)
    [flat] = make_plane_stacks(BLANK[0], np.array([0.5, 0.5]))
    assert (flat.orientation, flat.width_mm) == ("", 16)


def test_scale_bar_is_accurate_at_each_zoom_and_crosshair_avoids_the_lesion(page):
    hu = BLANK.copy()
    hu[4:8, 11:21, 11:21] = 100  # 8 mm tall and 10 mm wide.
    load_viewer(page, make_plane_stacks(hu, SPACING))
    coronal = page.locator(".lungbook-viewport").nth(1)
    coronal.click()
    for _ in ("zoom 1", "zoom 2"):
        pixels_per_mm = coronal.get_by_text("5 mm").bounding_box()["width"] / 5
        lesion = take_screenshot(coronal)[..., 0] > HALF_BRIGHT
        height, width = (
            lesion[:, lesion.shape[1] // 2 + 9].sum(),
            lesion[len(lesion) // 2 + 9].sum(),
        )
        assert np.array([height, width]) / pixels_per_mm == pytest.approx([8, 10], abs=0.3)
        page.keyboard.press("z")
    page.get_by_label("1", exact=True).check()
    marked = take_screenshot(coronal)
    page.keyboard.press("m")
    plain = take_screenshot(coronal)
    changed = (marked != plain).any(-1)
    assert changed.any()
    assert plain[changed].max() < HALF_BRIGHT


def test_keys_and_wheel_step_and_window_change_keeps_the_frame(page):
    scan = Scan(np.random.default_rng(0).uniform(-200, 200, (40, 40, 40)), np.eye(4))
    table = pd.DataFrame(1.0, range(4), BRIEF_COLUMNS).assign(finding=[1, 2, 3, 4])
    outline = Outline.of(Scan(np.pad(np.ones((4, 4, 4)), 18, constant_values=-1), np.eye(4)))
    load_viewer(page, [make_finding_stack(scan, Findings(table, [outline] * 4, table, 0))])
    image = page.get_by_role("img")
    image.hover()
    scroll_wheel(page, 100, times=2)
    assert page.get_by_text("finding 3:").is_visible()
    before = take_screenshot(image)
    page.get_by_label("soft tissue").click()
    assert page.get_by_text("finding 3:").is_visible()
    assert (take_screenshot(image) != before).any()
    page.keyboard.press("ArrowLeft")
    assert page.get_by_text("finding 2:").is_visible()
    assert page.get_by_label("soft tissue").is_checked()


def test_wheel_does_not_block_page_scrolling(page):
    captions = ["one", "two", '"<b>three']
    load_viewer(page, [Stack({"": np.zeros((3, 8, 8), np.uint8)}, captions)], margin=600)
    page.mouse.move(100, 300)
    scroll_wheel(page, 100, times=5)  # The image scrolls under the pointer.
    page.wait_for_function("scrollY === 500")
    assert page.get_by_text("one", exact=True).is_visible()
    page.get_by_role("img").click()
    scroll_wheel(page, 100, times=3)  # Two steps, and then the page scrolls.
    page.wait_for_function("scrollY === 600")
    assert page.get_by_text('"<b>three').is_visible()


def test_patch_browser_renders_the_selected_patch(discs):
    selector, viewer = make_patch_browser(discs[2:]).children
    selector.value = 1
    expected = render_viewer(make_plane_stacks(discs.hu[3], discs.spacing[3]))
    assert viewer.page == {"html": expected, "version": 2}
