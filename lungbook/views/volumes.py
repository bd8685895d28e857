"""Plots of whole-scan cohorts and of per-slice evidence."""

from collections.abc import Mapping

import ipywidgets as widgets
import numpy as np
from matplotlib.figure import Figure

from lungbook.ct.hounsfield import to_8_bit
from lungbook.data.cohort import Cohort
from lungbook.screening.report import CONTOUR_COLOUR
from lungbook.views import galleries, style, viewer
from lungbook.views.names import get_display_name
from lungbook.views.stacks import Stack

EMPHYSEMA_WINDOW = (-1050, -500)
"""In HU. The standard lung window has too little contrast between parenchyma and air."""
DISEASE_COLOUR = (86, 180, 233)


def _select_slice(label_map: np.ndarray) -> int:
    """Return the index of the slice with the most disease or, if there is none, the most lung."""
    return int((label_map == label_map.max()).sum((1, 2)).argmax())


def plot_scan_gallery(cohort: Cohort) -> Figure:
    """Plot one axial slice from each of the first six scans of every group.

    Args:
        cohort: grouped by the column `kind` if it has per-slice ground truth, or else by label.

    Returns:
        An image grid with a row for each group.
    """
    group_keys = cohort.index["kind"] if cohort.truth is not None else cohort.label
    rows: dict[str, list[np.ndarray]] = {}
    for key, group in cohort.index.groupby(group_keys):
        title = key if isinstance(key, str) else cohort.origin.classes[key]
        for row in group.index[:6]:
            hu, label_map = cohort.load_volume(row)
            rows.setdefault(title, []).append(hu[_select_slice(label_map)])
    return galleries.plot_image_grid(rows, window=EMPHYSEMA_WINDOW)


def make_scan_stack(cohort: Cohort, row: int, evidence: Mapping[str, np.ndarray]) -> Stack:
    """Build a scan's axial stack, with the lung contour in orange and any known disease in blue.

    Args:
        cohort: the cohort that holds the scan.
        row: the scan's entry in `cohort.rows`.
        evidence: each model's scores for this scan, of shape (slices,).

    Returns:
        A stack whose captions give each slice's rank under each model.
    """
    hu, label_map = cohort.load_volume(row)
    masks = {CONTOUR_COLOUR: label_map > 0, DISEASE_COLOUR: label_map > 1}
    frames = viewer.overlay_contours(to_8_bit(hu, EMPHYSEMA_WINDOW), masks)
    captions = []
    for index in range(len(hu)):
        ranks = "; ".join(
            f"{get_display_name(name)} {np.sum(scores > scores[index]) + 1}"
            for name, scores in evidence.items()
        )
        captions.append(f"slice {index + 1} of {len(hu)}, from the feet. Rank by evidence: {ranks}")
    start, orientation = _select_slice(label_map), viewer.ORIENTATIONS["axial"]
    return Stack({"": frames}, captions, start, width=420, orientation=orientation)


def make_evidence_browser(cohort: Cohort, evidence: Mapping[str, np.ndarray]) -> widgets.VBox:
    """Build a widget that shows `make_scan_stack` for a selected scan.

    Args:
        cohort: the scans to select from.
        evidence: each model's scores, of shape (scans, slices).

    Returns:
        A widget that needs a running kernel.
    """

    def make_stacks(index: int) -> list[Stack]:
        scan_evidence = {name: scores[index] for name, scores in evidence.items()}
        return [make_scan_stack(cohort, cohort.rows[index], scan_evidence)]

    slider = widgets.IntSlider(max=len(cohort) - 1, description="scan")
    return viewer.make_browser(slider, make_stacks)


def plot_slice_evidence(cohort: Cohort, evidence: Mapping[str, np.ndarray]) -> Figure:
    """Plot a coronal slice of each scan beside a heatmap of min-max scaled per-slice scores.

    Args:
        cohort: the scans, of which the first four are shown.
        evidence: each model's scores, of shape (scans, slices).

    Returns:
        The figure. It includes the per-slice ground truth if the cohort has one.
    """
    if cohort.truth is not None:
        evidence = {"true disease": cohort.truth, **evidence}
    labels = list(map(get_display_name, evidence))
    count = min(4, len(cohort))
    row_count = (count + 1) // 2
    figure = style.create_figure(1.0 + 2.0 * row_count)
    panels = figure.subplots(row_count, 4, squeeze=False).reshape(-1, 2)
    for axes in panels[count:].flat:
        axes.set_axis_off()
    for index, (image_axes, heatmap_axes) in enumerate(panels[:count]):
        hu, label_map = cohort.load_volume(cohort.rows[index])
        depth = _select_slice(label_map.swapaxes(0, 1))
        galleries.draw_hu(image_axes, hu[:, depth], EMPHYSEMA_WINDOW)
        image_axes.set(aspect="auto", ylim=(-0.5, len(hu) - 0.5))
        columns = [scores[index] for scores in evidence.values()]
        scaled = [(column - column.min()) / (np.ptp(column) or 1) for column in columns]
        heatmap_axes.imshow(np.transpose(scaled), cmap="Blues", aspect="auto", origin="lower")
        heatmap_axes.set(yticks=[], frame_on=False)
        heatmap_axes.set_xticks(range(len(labels)), labels, rotation=90, size=7)
    return figure
