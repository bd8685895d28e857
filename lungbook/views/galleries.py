"""Image grids of patches."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from monai.transforms import Compose

from lungbook.ct.hounsfield import DISPLAY_WINDOWS, WINDOW
from lungbook.data.patch_set import PatchSet
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.recipe import Recipe
from lungbook.views import style
from lungbook.views.names import get_display_name

COLUMN_COUNT = 8


def draw_hu(axes: Axes, hu: np.ndarray, window: tuple[float, float] = WINDOW) -> None:
    """Draw a CT slice in greyscale, without ticks or interpolation.

    Args:
        axes: the target axes.
        hu: an image in HU, of shape (height, width).
        window: the values that map to black and white.
    """
    axes.imshow(hu, cmap="gray", vmin=window[0], vmax=window[1], interpolation="nearest")
    axes.set(xticks=[], yticks=[], frame_on=False)


def plot_image_grid(
    rows: Mapping[str, Sequence[np.ndarray] | np.ndarray],
    titles: Mapping[str, Sequence[str]] | None = None,
    *,
    window: tuple[float, float] = WINDOW,
) -> Figure:
    """Plot labelled rows of images.

    Args:
        rows: greyscale (height, width) or RGB (height, width, 3) images, by row label.
        titles: a title for each image, by row label. Rows may be omitted.
        window: the greyscale values that map to black and white.

    Returns:
        A figure of at least six columns, whose `axes` are in row-major order.
    """
    titles = titles or {}
    column_count = max(6, *map(len, rows.values()))
    image_inches = (style.WIDTH - 1.2) / column_count
    title_lines = sum(1 + max(t.count("\n") for t in row) for row in titles.values() if len(row))
    figure = style.create_figure(len(rows) * (image_inches + 0.02) + 0.18 * title_lines)
    grid = figure.subplots(len(rows), column_count, squeeze=False)
    for panels, (name, images) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(name, rotation=0, ha="right", va="center")
        for index, axes in enumerate(panels):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if index < len(images):
                draw_hu(axes, images[index], window)
                if name in titles:
                    axes.set_title(titles[name][index], size=8, pad=2)
    return figure


def plot_gallery(patches: PatchSet, by: str = "label") -> Figure:
    """Plot the central axial slices of randomly sampled patches.

    Args:
        patches: the patches to sample from, with a fixed seed.
        by: the column of `patches.index` to group by.

    Returns:
        An image grid with a row for each label and value of `by`.
    """
    slices, rows = patches.plane("axial"), {}
    for (label, value), group in patches.index.groupby(["label", patches.index[by]]):
        name = patches.origin.classes[label]
        sample = group.sample(min(COLUMN_COUNT, len(group)), random_state=0).index
        rows[name if by == "label" else f"{value}\n({name})"] = slices.at_rows(sample).hu
    return plot_image_grid(rows)


def plot_augmentations(patches: PatchSet, recipes: Mapping[str, Recipe]) -> Figure:
    """Plot random augmentations of one patch.

    Args:
        patches: a patch set, whose first positive patch is used.
        recipes: the recipes whose training transforms are applied, by name.

    Returns:
        An image grid with a row for each recipe. A 3D patch shows its central slice.
    """
    repeated, rows = patches[np.flatnonzero(patches.label)[[0] * COLUMN_COUNT]], {}
    for name, recipe in recipes.items():
        transforms = Compose([recipe.preprocess, recipe.augment])
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            batches = BatchLoader(recipe.prepare_cases(repeated), recipe.frame, transforms)
            images = torch.cat(list(batches))[:, 0].numpy()
        if recipe.dims == 3:
            images = images[:, images.shape[1] // 2]
        rows[get_display_name(name)] = images
    return plot_image_grid(rows, window=(0, 1))


def plot_failures(patches: PatchSet, score: np.ndarray) -> Figure:
    """Plot the patches with the largest prediction errors.

    Args:
        patches: the scored patches.
        score: the predicted probabilities of label 1, of shape (patches,).

    Returns:
        An image grid with a row for each label.
    """
    titles = [f"score {value:.2f}" for value in score]
    return _plot_top_patches(patches, np.abs(patches.label - score), titles)


def plot_label_issues(patches: PatchSet, error_probability: np.ndarray) -> Figure:
    """Plot the patches that are most likely mislabelled.

    Args:
        patches: the scored patches.
        error_probability: the probability that each label is wrong, of shape (patches,).

    Returns:
        An image grid with a row for each label.
    """
    titles = [f"row {row}\n{p:.0%}" for row, p in zip(patches.rows, error_probability, strict=True)]
    return _plot_top_patches(patches, error_probability, titles)


def _plot_top_patches(patches: PatchSet, sort_key: np.ndarray, titles: Sequence[str]) -> Figure:
    rows, row_titles, order = {}, {}, np.argsort(-sort_key)
    for label in (1, 0):
        indices = order[patches.label[order] == label][:COLUMN_COUNT]
        name = f"labelled\n{patches.origin.classes[label]}"
        rows[name] = patches[indices].plane("axial").hu
        row_titles[name] = [titles[index] for index in indices]
    return plot_image_grid(rows, row_titles)


def plot_ct_values(patches: PatchSet) -> Figure:
    """Plot one positive patch in each display window, beside a histogram of HU.

    Args:
        patches: a patch set, of which up to 400 central axial slices are sampled.

    Returns:
        The figure.
    """
    slices = patches.sample(400).plane("axial")
    positives = slices[slices.label == 1].hu
    example = positives[np.argsort(positives.mean((1, 2)))[len(positives) * 4 // 5]]
    figure = style.create_figure(2.3)
    *panels, histogram = figure.subplots(1, 3, width_ratios=[1, 1, 2.2])
    for axes, (name, window) in zip(panels, DISPLAY_WINDOWS.items(), strict=True):
        draw_hu(axes, example, window)
        axes.set_title(f"{name} window\n{window[0]} to {window[1]} HU")
    histogram.hist(slices.hu.ravel(), bins=np.arange(-1105, 500, 22), color=style.BLUE, linewidth=0)
    for name, hu in {"air": -1000, "lung": -830, "fat": -100, "tissue": 40, "bone": 400}.items():
        alignment = {"air": "right", "fat": "right", "tissue": "left"}.get(name, "center")
        histogram.text(hu, 1.02, name, ha=alignment, transform=histogram.get_xaxis_transform())
        histogram.axvline(hu, color="0.6", linewidth=0.6, linestyle=":")
    histogram.set(xlabel="CT value (HU)", ylabel="pixels", yticks=[], xticks=[-1000, -500, 0, 400])
    return figure
