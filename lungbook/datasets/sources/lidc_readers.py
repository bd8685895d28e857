"""Inter-reader variability in LIDC-IDRI: each radiologist against the others, nodule by nodule."""

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from lungbook.ct.outline import compute_sphere_diameter
from lungbook.datasets.sources import lidc
from lungbook.utils.cache import cached

IMAGE_SIZE = 512
MAX_THICKNESS_MM = 2.5
"""LUNA16's inclusion criterion for scans."""


@cached
def compare_readers() -> pd.DataFrame:
    """Compare each annotation with the other radiologists' annotations of the same nodule.

    Only the nodules that meet LUNA16's inclusion criteria are used.

    Returns:
        One row for each annotation ID, with `patient` and `thickness_mm`. The reader's values have
        the names of a network's predictions: `measured_mm`, `rated_texture` and `suspicion`. The
        means of the other readers are the reference: `diameter_mm`, `texture` and `malignancy`.
        `dice` is the overlap with the other readers' majority mask.
    """
    thickness = lidc.load_scans()["spacing_z"].rename("thickness_mm")
    annotations = lidc.load_annotations().join(thickness, on="series")
    reader_counts = annotations.groupby("nodule")["nodule"].transform("size")
    is_thin = annotations["thickness_mm"] <= MAX_THICKNESS_MM + 0.01
    annotations = annotations[(reader_counts >= lidc.MIN_READER_COUNT) & is_thin]
    voxels = _rasterise_annotations(annotations.index)
    voxel_counts = np.array([len(voxels[annotation]) for annotation in annotations.index])
    volumes = voxel_counts * annotations["spacing_xy"] ** 2 * annotations["thickness_mm"]

    dice = {}
    for group in annotations.groupby("nodule").groups.values():
        for annotation in group:
            other_masks = [voxels[other] for other in group if other != annotation]
            union, votes = np.unique(np.concatenate(other_masks), return_counts=True)
            majority = union[2 * votes >= len(other_masks)]
            intersection = np.isin(voxels[annotation], majority).sum()
            dice[annotation] = 2 * intersection / max(len(voxels[annotation]) + len(majority), 1)
    annotations = annotations.assign(
        diameter_mm=compute_sphere_diameter(volumes), dice=pd.Series(dice)
    )

    names = {"diameter_mm": "measured_mm", "texture": "rated_texture", "malignancy": "suspicion"}
    table = annotations[["patient", "thickness_mm", "dice", *names]].rename(columns=names)
    for column in names:
        by_nodule = annotations.groupby("nodule")[column]
        sum_of_others = by_nodule.transform("sum") - annotations[column]
        table[column] = sum_of_others / (by_nodule.transform("size") - 1)
    return table


def _rasterise_annotations(annotation_ids: pd.Index) -> dict[int, np.ndarray]:
    """Return the flat voxel indices of each mask. A contour's own pixels are outside the nodule."""
    contours = lidc.query_database(
        "SELECT annotation_id, image_z_position, inclusion, coords FROM contours"
        " ORDER BY inclusion DESC"  # Fill the outer contours before subtracting their holes.
    )
    voxels = {annotation: np.array([], int) for annotation in annotation_ids}
    for annotation, z, is_inclusion, coordinates in contours.itertuples(index=False):
        vertices = lidc.parse_contour(coordinates)
        if annotation not in voxels or len(vertices) < 3:
            continue
        left, top = vertices.min(0)
        canvas = Image.new("L", tuple(np.ptp(vertices, axis=0) + 1))
        ImageDraw.Draw(canvas).polygon((vertices - [left, top]).ravel().tolist(), fill=1, outline=0)
        rows, columns = np.nonzero(np.asarray(canvas))
        indices = (round(100 * z) * IMAGE_SIZE + top + rows) * IMAGE_SIZE + left + columns
        combine = np.append if is_inclusion else np.setdiff1d
        voxels[annotation] = combine(voxels[annotation], indices)
    return voxels
