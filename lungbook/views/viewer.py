"""The image stack viewer: a widget in JupyterLab, and self-contained HTML in the book."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import traitlets
from anywidget import AnyWidget
from PIL import Image
from scipy.ndimage import binary_erosion

from lungbook.ct.hounsfield import DISPLAY_WINDOWS, to_8_bit
from lungbook.data.patch_set import PLANES, PatchSet
from lungbook.views.stacks import PANEL_PIXELS, Stack, render_viewer

SCRIPT = Path(__file__).with_suffix(".js").read_text("utf-8")
STYLESHEET = Path(__file__).with_suffix(".css").read_text("utf-8")
ORIENTATIONS = {"axial": "ALPR", "coronal": "HLFR", "sagittal": "HPFA"}
"""Directions clockwise from the top: Anterior, Posterior, Head, Feet, patient's Left, Right."""
UPSAMPLED_PIXELS = 100


def _upsample_slices(slices: np.ndarray) -> np.ndarray:
    """Upsample small slices in HU, since interpolating after a narrow window leaves aliased edges.

    The interpolation is bilinear: cubic overshoot adds a bright rim that resembles calcification.
    """
    height, width = slices.shape[1:]
    factor = max(1, UPSAMPLED_PIXELS // max(height, width))
    size = (factor * width, factor * height)
    images = map(Image.fromarray, slices.astype(np.float32))
    return np.array([image.resize(size, Image.Resampling.BILINEAR) for image in images])


def overlay_contours(
    slices: np.ndarray, masks: Mapping[tuple[int, int, int], np.ndarray]
) -> np.ndarray:
    """Draw the inner boundaries of masks on greyscale slices.

    Args:
        slices: uint8 images of shape (slices, height, width).
        masks: boolean arrays of the same shape by RGB colour, drawn in order.

    Returns:
        uint8 RGB images of shape (slices, height, width, 3).
    """
    frames = slices[..., None].repeat(3, -1)
    for colour, mask in masks.items():
        frames[mask & ~binary_erosion(mask, np.ones((1, 3, 3)))] = colour
    return frames


def tile_images(images: np.ndarray) -> np.ndarray:
    """Concatenate each frame's images horizontally, with a one-pixel gap after each.

    Args:
        images: RGB images of shape (frames, count, height, width, 3).

    Returns:
        RGB images of shape (frames, height, count * (width + 1), 3).
    """
    padded = np.pad(images, [(0, 0), (0, 0), (0, 0), (0, 1), (0, 0)])
    return np.concatenate(list(padded.swapaxes(0, 1)), axis=2)


def make_plane_stacks(hu: np.ndarray, spacing: np.ndarray) -> list[Stack]:
    """Build the stacks that show one patch.

    Only a 3D patch with a spacing gets orientation labels. A 2D patch may lie in any plane, and a
    patch without a spacing has lost its scan's geometry.

    Args:
        hu: a patch in HU, of shape (z, y, x) or (y, x).
        spacing: the voxel size along each axis in mm; NaN if unknown.

    Returns:
        Axial, coronal and sagittal stacks, head up; or a single stack for a 2D patch.
    """
    if hu.ndim == 2:
        return [_make_patch_stack(hu[None], spacing, ["the only slice"], orientation="")]
    stacks = []
    for axis, plane in enumerate(PLANES):
        slices = np.moveaxis(hu, axis, 0)
        if plane != "axial":
            slices = slices[:, ::-1]
        captions = [f"{plane} {index + 1} of {len(slices)}" for index in range(len(slices))]
        orientation = "" if np.isnan(spacing).any() else ORIENTATIONS[plane]
        stacks.append(_make_patch_stack(slices, np.delete(spacing, axis), captions, orientation))
    return stacks


def _make_patch_stack(
    slices: np.ndarray, spacing: np.ndarray, captions: list[str], orientation: str
) -> Stack:
    height, width = np.nan_to_num(spacing, nan=1.0) * slices.shape[1:]
    upsampled = _upsample_slices(slices)
    return Stack(
        {name: to_8_bit(upsampled, window) for name, window in DISPLAY_WINDOWS.items()},
        captions,
        start=len(slices) // 2,
        aspect=width / height,
        width=round(PANEL_PIXELS * min(1, width / height)),
        orientation=orientation,
        width_mm=spacing[1] * slices.shape[2],
        centred=True,
    )


def render_stacks(stacks: Sequence[Stack]) -> str:
    """Render a viewer that needs no kernel and no external file.

    Args:
        stacks: stacks with the same display windows.

    Returns:
        HTML with the stylesheet, the script and the images inline.
    """
    form = f'<form autocomplete="off">{render_viewer(stacks)}</form>'
    return (
        f'<style>{STYLESHEET}</style><script type="module">{SCRIPT}</script>'
        f"<lungbook-viewer>{form}</lungbook-viewer>"
    )


class ViewerWidget(AnyWidget):
    """A viewer whose content the kernel replaces. Its display settings persist.

    Attributes:
        page: the form's `html` and its `version`. A new version resets the slice positions.
    """

    _esm, _css = SCRIPT, STYLESHEET
    page = traitlets.Dict({"html": "", "version": 0}).tag(sync=True)


def make_browser(
    selector: widgets.ValueWidget, make_stacks: Callable[[Any], Sequence[Stack]]
) -> widgets.VBox:
    """Build a viewer that is rendered again whenever a control changes.

    Args:
        selector: the control, which is shown above the viewer.
        make_stacks: maps the control's value to the stacks to show.

    Returns:
        A widget that needs a running kernel.
    """
    viewer, versions = ViewerWidget(), itertools.count(1)

    def update_page(_: object = None) -> None:
        html = render_viewer(make_stacks(selector.value))
        viewer.page = {"html": html, "version": next(versions)}

    selector.observe(update_page, "value")
    update_page()
    return widgets.VBox([selector, viewer])


def make_patch_browser(patches: PatchSet) -> widgets.VBox:
    """Build a widget that shows a selected patch.

    Args:
        patches: the patches to select from.

    Returns:
        A widget that needs a running kernel.
    """

    def make_stacks(index: int) -> list[Stack]:
        row = patches.rows[index]
        return make_plane_stacks(patches.pixels[row], patches.voxel_mm[row])

    selector = widgets.BoundedIntText(min=0, max=len(patches) - 1, description="patch")
    return make_browser(selector, make_stacks)
