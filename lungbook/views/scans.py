"""Plots and image stacks of a whole scan and its findings."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lungbook.ct.hounsfield import DISPLAY_WINDOWS, to_8_bit
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.scan import Scan
from lungbook.screening import report
from lungbook.screening.detection import Findings
from lungbook.views import plots, style, viewer
from lungbook.views.stacks import Stack

SLICE_COUNT = 12
MAX_FINDINGS = 10


def make_lung_stack(lungs: Lungs) -> Stack:
    """Build a stack of coronal slices with the lung mask's contour in orange.

    Args:
        lungs: a lung segmentation.

    Returns:
        `SLICE_COUNT` slices from anterior to posterior, head up.
    """
    rows = np.flatnonzero(lungs.mask.any((0, 2)))
    rows = np.linspace(rows[0], rows[-1], SLICE_COUNT + 2)[1:-1].astype(int)
    hu, mask = (np.moveaxis(v[::-1, rows], 1, 0) for v in (lungs.grid.hu, lungs.mask))
    slices = to_8_bit(hu, DISPLAY_WINDOWS["lung"])
    depths = lungs.grid.voxel_to_world(np.outer(rows, [0, 1, 0]))[:, 1]
    height_mm, width_mm = lungs.grid.spacing[[0, 2]] * hu.shape[1:]
    return Stack(
        {"": viewer.overlay_contours(slices, {report.CONTOUR_COLOUR: mask})},
        [f"coronal slice at y = {y:.0f} mm" for y in depths],
        start=len(hu) // 2,
        aspect=width_mm / height_mm,
        width=460,
        orientation=viewer.ORIENTATIONS["coronal"],
        width_mm=width_mm,
    )


def plot_candidates(grid: Scan, methods: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot candidates on a coronal mean intensity projection.

    Args:
        grid: the scan, in LPS orientation.
        methods: for each method, a table with `x`, `z` and `diameter_mm`, in mm.

    Returns:
        A figure with a panel for each method.
    """
    figure = style.create_figure(3.4)
    panels = figure.subplots(1, len(methods), sharey=True)
    (left, _, bottom), (right, _, top) = grid.get_bounds()
    projection = grid.hu.clip(-1000, 300).mean(1)
    for axes, (name, table) in zip(panels, methods.items(), strict=True):
        axes.imshow(projection, cmap="gray", origin="lower", extent=(left, right, bottom, top))
        size = table["diameter_mm"].clip(3, 30) ** 1.5
        axes.scatter(table["x"], table["z"], size, "none", edgecolors=style.ORANGE, linewidths=0.9)
        axes.set_title(f"{name}: {len(table)}")
    panels[len(panels) // 2].set_xlabel("x (mm, towards the patient's left)")
    panels[0].set_ylabel("z (mm, towards the head)")
    return figure


def make_finding_stack(scan: Scan, findings: Findings) -> Stack:
    """Build a stack that shows each finding's contour in three orthogonal planes.

    Args:
        scan: the scan in which the findings were detected.
        findings: the detector's output.

    Returns:
        A frame for each of the first `MAX_FINDINGS` findings, in each display window.
    """
    outlines = findings.outlines[:MAX_FINDINGS]
    frames = {}
    for name, window in DISPLAY_WINDOWS.items():
        images = [report.render_planes(scan, outline, window)[0] for outline in outlines]
        frames[name] = viewer.tile_images(np.array(images))
    captions = [
        f"finding {row['finding']}: score {row['score']:.2f}, {row['diameter_mm']:.1f} mm, at "
        f"({row['x']:.0f}, {row['y']:.0f}, {row['z']:.0f}). Axial, coronal, sagittal."
        for row in findings.table[:MAX_FINDINGS].to_dict("records")
    ]
    height, width = frames["lung"].shape[1:3]
    return Stack(frames, captions, aspect=width / height, width=640)


def plot_froc_curves(results: pd.DataFrame) -> Figure:
    """Plot sensitivity against false positives per scan.

    Args:
        results: a results table. Only rows with the metric `found_at_RATE` are used.

    Returns:
        A figure with a line for each of up to four models.
    """
    rates = pd.to_numeric(results["metric"].str.removeprefix("found_at_"), errors="coerce")
    results = results.assign(rate=rates).dropna(subset="rate").sort_values("rate", kind="stable")
    figure, [axes] = style.create_panels(1, 2.4)
    colours = style.assign_colours(results["model"].unique())
    lines = results.groupby("model", sort=False)
    for (name, line), fmt in zip(lines, ("o-", "s--", "^-.", "v:"), strict=False):
        axes.plot(line["rate"], line["value"], fmt, color=colours[name], label=name, markersize=4)
    axes.set(xscale="log", ylim=(0, 1.03))
    ticks = rates.dropna().unique()
    axes.set_xticks(ticks, [str(Fraction(rate)) for rate in ticks])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="false positives per scan", ylabel="sensitivity")
    return plots.add_legend(figure)
