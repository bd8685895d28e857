"""Train the nodule segmenter on real nodules and on synthetic lesions."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lungbook.ct.outline import compute_sphere_diameter
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.sources.luna16_cubes import CUBE_SIZE
from lungbook.training.segmentation import Outliner, fit_outliner
from shipped_weights.crops import Crop, View, make_offsets
from shipped_weights.lesions import TEXTURES, insert_lesion, sample_lesion

STEPS = 10_000
SYNTHETIC_FRACTION = 0.3
"""The number of synthetic lesions for each real nodule."""
LESION_DIAMETERS_MM = (6.0, 45.0)
MIN_OCCUPANCY = 0.2
"""Below one half, because the real masks are 1 mm wider than the radiologists' diameters too."""


def fit_segmenter(cubes: PatchSet, crops: list[Crop]) -> Outliner:
    """Train the segmenter without malignancy ratings, since a report must not estimate risk.

    Args:
        cubes: the training set of `luna16-cubes`.
        crops: the backgrounds of the synthetic lesions.

    Returns:
        The trained model.
    """
    rng = np.random.default_rng(0)
    count = round(SYNTHETIC_FRACTION * len(cubes))
    images, masks, rows = zip(*[_make_cube(crops, rng) for _ in range(count)], strict=True)
    numbers = ("diameter_mm", "texture", "spacing_xy", "spacing_z")
    real_rows = cubes.index[["patient"]].assign(**{n: cubes.get_numbers(n) for n in numbers})
    patches = PatchSet.of(
        np.concatenate([cubes.hu, images]),
        pd.concat([real_rows, pd.DataFrame(rows)]).assign(label=1),
        replace(cubes.origin, name=f"{cubes.origin.name} and synthetic lesions"),
        np.concatenate([cubes.mask, masks]),
    )
    return fit_outliner(patches, steps=STEPS)


def _make_cube(crops: list[Crop], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, dict]:
    """Return a synthetic lesion's image, mask and row of the index."""
    crop, position, lesion = sample_lesion(crops, LESION_DIAMETERS_MM, rng)
    voxel_mm = max(1.0, 1.8 * lesion.diameter_mm / CUBE_SIZE)
    offsets = make_offsets(CUBE_SIZE) * voxel_mm
    hu = View(position, np.eye(3)).sample_image(crop.scan, offsets, crop.bounds)
    hu, occupancy = insert_lesion(hu, offsets, lesion, rng)
    row = {
        "patient": crop.row["patient"],
        "diameter_mm": compute_sphere_diameter(int((occupancy > 0.5).sum()) * voxel_mm**3),
        "texture": TEXTURES[lesion.kind],
        "spacing_xy": voxel_mm,
        "spacing_z": voxel_mm,
    }
    return hu.round().short().numpy(), (occupancy > MIN_OCCUPANCY).numpy(), row
