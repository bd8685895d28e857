import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from lungbook.book.results import select_results
from lungbook.metrics import Estimate, Scores
from lungbook.views import plots, points, style, tables, viewer
from lungbook.views.names import get_display_name

ESTIMATES = [
    Estimate(1.0, 0.54, 1.0, 6),
    Estimate(0.8, n=3),
    Estimate(np.nan),
    Estimate(np.inf, 2.2, np.inf, 40),
]
TABLE = pd.DataFrame(
    estimate.row(model="dcba"[index], metric="ratio", condition="given", x=index + 1)
    for index, estimate in enumerate(ESTIMATES)
)


def render_texts(figure):
    style.render_figure(figure, "synthetic")
    return [text.get_text() for text in figure.axes[0].texts]


def test_missing_and_infinite_intervals_are_printed():
    assert render_texts(plots.intervals(TABLE)) == [
        "0.8 (no interval)",
        "undefined",
        "inf (2.2 to inf)",
    ]


def test_curve_marks_points_without_an_interval():
    figure = plots.plot_curves(TABLE, "x", "y", hue="metric")
    [hollow] = [line for line in figure.axes[0].lines if line.get_label() == "no interval"]
    assert hollow.get_xydata()[0].tolist() == [2, 0.8]


def test_heatmap_margin_covers_an_asymmetric_interval():
    assert tables.make_heatmap_table(TABLE[:2]).data.values.tolist() == [["100 ±46", "80 ±?"]]


def test_pivot_preserves_the_requested_order():
    table = tables.pivot_estimates(select_results(TABLE, model=["c", "nobody", "d", "b"]), ".1f")[
        "ratio"
    ]
    assert list(table.index) == ["c", "d", "b"]
    assert list(table) == ["0.8 (no interval)", "1.0 (0.5 to 1.0)", "undefined"]


def test_display_name_translates_each_key():
    assert (
        get_display_name("recommended minus laa950", "emphysema") == "density profile minus LAA-950"
    )


def test_downsampled_roc_curve_preserves_its_area():
    label = np.arange(4000) % 2
    score = np.random.default_rng(0).beta(2 + 3 * label, 3)
    cases = pd.DataFrame({"patient": np.arange(4000), "label": label})
    roc = points.tabulate_roc_and_calibration(Scores(cases, pd.DataFrame({"a": score})))
    roc = roc.query("condition == 'roc'")
    assert len(roc) <= points.MAX_POINTS
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(roc_auc_score(label, score), abs=2e-3)


def test_phone_layout_stacks_panels_and_keeps_text_legible():
    table = pd.concat([TABLE[:1], TABLE[:1].assign(metric="other")])
    with style.use_phone_layout():
        figure = plots.intervals(table)
    assert [axes.get_subplotspec().rowspan.start for axes in figure.axes] == [0, 1]
    pixels_per_point = 358 / figure.get_figwidth() / 72
    assert figure.axes[0].get_yticklabels()[0].get_fontsize() * pixels_per_point > 10


def test_bland_altman_table_has_the_errors_and_their_bias():
    table = pd.DataFrame({"diameter_mm": [4.0, 10.0], "measured_mm": [6.0, 9.6]})
    series = points.tabulate_bland_altman({"unet": table}).set_index("condition")
    assert series.loc["error", ["x", "y"]].values.tolist() == [[5, 2], [9.8, -0.4]]
    assert series.loc["bias", "y"] == 0.8
    assert series.loc["limit", "y"].tolist() == [-0.34, 1.94]


def test_layer_table_has_output_shapes_and_parameter_counts():
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten())
    table = tables.tabulate_layer_shapes(network, torch.zeros(2, 1, 8, 8))
    expected = [["(2, 1, 8, 8)", ""], ["(2, 4, 6, 6)", "40"], ["(2, 144)", "0"]]
    assert table.values.tolist() == expected


def test_contour_overlay_colours_only_the_boundary():
    mask = np.pad(np.ones((1, 3, 3), bool), [(0, 0), (1, 1), (1, 1)])
    [frame] = viewer.overlay_contours(np.full((1, 5, 5), 7, np.uint8), {(255, 0, 0): mask})
    expected = np.full((5, 5, 3), 7)
    expected[1:4, 1:4] = (255, 0, 0)
    expected[2, 2] = 7
    np.testing.assert_array_equal(frame, expected)
