"""Visualizations of unit activations and receptive fields."""

from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lungbook.interpretability.receptive_fields import (
    Layer,
    compute_activation_regions,
    find_peak_activations,
)
from lungbook.views import galleries, style, viewer
from lungbook.views.names import get_display_name
from lungbook.views.stacks import Stack

TOP_K = 4


def render_top_images(layer: Layer, field: np.ndarray, image_sets: Sequence[Tensor]) -> np.ndarray:
    """Render each unit's `TOP_K` most activating images, dimmed outside the activation region.

    Args:
        layer: the layer whose units are shown.
        field: its empirical receptive field.
        image_sets: batches of shape (images, 1, *spatial) in [0, 1], each ranked separately.

    Returns:
        uint8 RGB images of shape (units, sets * TOP_K, height, width, 3). A 3D image is reduced
        to the slice along its last axis in which the activation region is largest.
    """
    rendered_sets = []
    for images in image_sets:
        ranking = np.argsort(-find_peak_activations(layer, images), axis=0, kind="stable")
        rendered_units = []
        for unit, indices in enumerate(ranking[:TOP_K].T):
            grey = images[indices, 0].numpy()
            region = compute_activation_regions(layer, images[indices], unit, field)
            if grey.ndim == 4:
                planes = np.s_[np.arange(len(grey)), :, :, region.sum((1, 2)).argmax(1)]
                grey, region = grey[planes], region[planes]
            dimmed = 0.45 * grey[..., None] + np.array([0.12, 0.2, 0.38])
            rendered_units.append(np.where(region[..., None], grey[..., None], dimmed))
        rendered_sets.append(rendered_units)
    return (np.concatenate(rendered_sets, axis=1).clip(0, 1) * 255).astype(np.uint8)


def plot_top_activations(rows: Mapping[str, np.ndarray], dataset_name: str) -> Figure:
    """Plot units' most activating images from a dataset and from synthetic shapes.

    Args:
        rows: one unit's output of `render_top_images` for those two sets, by row label.
        dataset_name: the title of the first set's columns.

    Returns:
        An image grid.
    """
    titles = {next(iter(rows)): [dataset_name] * TOP_K + ["synthetic"] * TOP_K}
    return galleries.plot_image_grid(rows, titles)


def make_unit_stack(name: str, images: np.ndarray) -> Stack:
    """Build a stack of a layer's most activating images.

    Args:
        name: the layer's name.
        images: the output of `render_top_images` for a dataset and for synthetic shapes.

    Returns:
        A frame for each unit.
    """
    frames = viewer.tile_images(images)
    captions = [
        f"{get_display_name(name)}, unit {unit}. Left: data. Right: synthetic."
        for unit in range(len(frames))
    ]
    return Stack({"": frames}, captions, aspect=frames.shape[2] / frames.shape[1], width=720)


def make_unit_browser(images: Mapping[str, np.ndarray]) -> widgets.VBox:
    """Build a widget that shows `make_unit_stack` for a selected layer.

    Args:
        images: the output of `render_top_images`, by layer name.

    Returns:
        A widget that needs a running kernel.
    """
    dropdown = widgets.Dropdown(options=list(images), description="layer")
    return viewer.make_browser(dropdown, lambda name: [make_unit_stack(name, images[name])])


def plot_receptive_fields(fields: Mapping[str, np.ndarray], voxel_mm: float = 1.0) -> Figure:
    """Plot empirical receptive fields.

    Args:
        fields: square or cubic arrays by name. A 3D field is summed along its last axis.
        voxel_mm: the voxel spacing.

    Returns:
        A figure with a panel for each field.
    """
    figure = style.create_figure(2.4)
    [panels] = figure.subplots(1, len(fields), squeeze=False)
    for axes, (name, field) in zip(panels, fields.items(), strict=True):
        radius_mm = voxel_mm * len(field) / 2
        image = field.sum(2) if field.ndim == 3 else field
        axes.imshow(image, "magma", extent=(-radius_mm, radius_mm) * 2)
        axes.set(title=get_display_name(name).replace(": ", "\n"), xlabel="mm from the centre")
    return figure
