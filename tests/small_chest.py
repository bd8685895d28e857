"""A small synthetic chest with spherical nodules, which `scan` processes quickly."""

import numpy as np
from scipy.ndimage import gaussian_filter

from lungbook.ct.scan import Scan
from lungbook.screening import detection

SPACING_MM = np.array([2.0, 1.5, 1.5])


def make_chest(seed=0, nodules=((45, 0, 0, 11, 30),)):
    """Return the scan. Each nodule is (x, y, z, diameter_mm, HU), in LPS mm."""
    z, y, x = np.ogrid[-60:60:2.0, -69:69:1.5, -99:99:1.5]
    hu = np.where((x / 95) ** 2 + (y / 62) ** 2 + 0 * z < 1, 30.0, -1000)
    hu[((abs(x) - 45) / 35) ** 2 + (y / 44) ** 2 + (z / 54) ** 2 < 1] = -860
    for cx, cy, cz, diameter_mm, value in nodules:
        hu[(x - cx) ** 2 + (y - cy) ** 2 + (z - cz) ** 2 < diameter_mm**2 / 4] = value
    hu = gaussian_filter(hu, 0.5) + np.random.default_rng(seed).normal(0, 8, hu.shape)
    affine = np.diag([*SPACING_MM[::-1], 1])
    affine[:3, 3] = -99, -69, -60
    return Scan(hu.round().astype("f4"), affine)


def limit_candidates(monkeypatch):
    """Score and segment few candidates besides the nodules, since they dominate `scan`'s time."""
    monkeypatch.setattr(detection, "MIN_REJECTED", 4)
    monkeypatch.setattr(detection, "MIN_SEGMENTED", 2)
