"""Plots of segmentation masks and of measurement agreement."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lungbook.data.patch_set import PatchSet
from lungbook.views import galleries, style
from lungbook.views.names import get_display_name

CROP_MM = 30


def plot_overlays(cubes: PatchSet, predictions: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """Plot predicted (orange) and ground-truth (blue) contours on central axial slices.

    Args:
        cubes: 3D patches with ground-truth masks.
        predictions: for each method, a mask of shape (z, y, x) for each cube.

    Returns:
        An image grid with a row for each method, cropped to `CROP_MM`.
    """
    centre = np.array(cubes.shape) // 2
    radius = np.minimum(CROP_MM / 2 / cubes.spacing[0], centre).astype(int)
    crop = (centre[0], *map(slice, (centre - radius)[1:], (centre + radius)[1:]))
    slices = [hu[crop] for hu in cubes.hu]
    figure = galleries.plot_image_grid({get_display_name(name): slices for name in predictions})
    grid = np.array(figure.axes).reshape(len(predictions), -1)
    for panels, masks in zip(grid, predictions.values(), strict=True):
        for axes, truth, predicted in zip(panels, cubes.mask, masks, strict=False):
            for mask, colour in ((truth, style.SKY), (predicted, style.ORANGE)):
                if 0 < mask[crop].mean() < 1:
                    axes.contour(mask[crop], [0.5], colors=[colour], linewidths=1.1)
    return figure


def plot_bland_altman(points: pd.DataFrame) -> Figure:
    """Plot diameter errors with their bias and limits of agreement.

    Args:
        points: the output of `tabulate_bland_altman`.

    Returns:
        A figure with a panel for each method. Outliers are clipped to the axes.
    """
    figure, panels = style.create_panels(points["model"].nunique(), 2.5, sharex=True, sharey=True)
    for axes, (name, rows) in zip(panels, points.groupby("model", sort=False), strict=True):
        series = dict(list(rows.groupby("condition")))
        size, error = series["error"]["x"].clip(2, 40), series["error"]["y"].clip(-7.8, 7.8)
        axes.scatter(size, error, 5, [style.BLUE], alpha=0.6, lw=0)
        axes.axhline(series["bias"]["y"].item(), color=style.ORANGE)
        for limit in series["limit"]["y"]:
            axes.axhline(limit, color=style.ORANGE, linestyle="--", linewidth=0.8)
        axes.set(title=get_display_name(name), xscale="log", xlim=(1.9, 42), ylim=(-8, 8))
        axes.set_xticks([3, 6, 15, 30], ["3", "6", "15", "30"])
        axes.set_xticks([], minor=True)
    panels[0].set_ylabel("measured minus given (mm)")
    figure.supxlabel("mean of the two diameters (mm)", size="medium")
    return figure
