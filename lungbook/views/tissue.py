"""Plots of emphysema subtypes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from seaborn import color_palette

from lungbook.emphysema.tissue import MAP_STEP, TissueMap
from lungbook.views import galleries, style
from lungbook.views.volumes import EMPHYSEMA_WINDOW

COLOURS = ("#f0e442", style.ORANGE, style.RED, style.PURPLE, style.SKY)


def plot_tissue_maps(maps: Mapping[str, TissueMap], classes: Sequence[str]) -> Figure:
    """Overlay predicted tissue classes on three axial slices, from superior to inferior.

    Args:
        maps: tissue maps by row label.
        classes: the class names. Class 0 is normal tissue, which is not coloured.

    Returns:
        A figure with a row for each map.
    """
    figure = style.create_figure(0.4 + 2.0 * len(maps))
    disease_count = len(classes) - 1
    palette = COLOURS if disease_count <= len(COLOURS) else color_palette("husl", disease_count)
    colormap = ListedColormap(["none", *palette[:disease_count]])
    grid = figure.subplots(len(maps), 3, squeeze=False)
    for panels, (name, tissue_map) in zip(grid, maps.items(), strict=True):
        panels[0].set_ylabel(name)
        indices = np.linspace(len(tissue_map.hu) - 1, 0, 5)[1:-1].round().astype(int)
        height, width = np.array(tissue_map.classes.shape[1:]) * MAP_STEP
        limits = {"vmin": -0.5, "vmax": len(classes) - 0.5, "extent": (0, width, height, 0)}
        for axes, index in zip(panels, indices, strict=True):
            galleries.draw_hu(axes, tissue_map.hu[index], EMPHYSEMA_WINDOW)
            diseased = np.ma.masked_less(tissue_map.classes[index], 1)
            axes.imshow(diseased, colormap, alpha=0.45, interpolation="nearest", **limits)
    handles = [Patch(color=colormap(n), label=name) for n, name in enumerate(classes) if n]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    return figure
