"""Synthetic chests with and without emphysema.

They include the confounders of densitometry: inspiration level, kernel, noise and cysts.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike

from lungbook.ct.blobness import apply_gaussian_blur
from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.mask import Lungs, find_lungs
from lungbook.ct.scan import Scan

SHAPE = (48, 160, 160)
VOXEL_MM = np.array([5.0, 2.0, 2.0])
EMPHYSEMA_SUBTYPES = ("centrilobular", "paraseptal", "panlobular")
"""The subtypes of emphysema."""
Z, Y, X = (
    ((indices - (size - 1) / 2) * spacing).astype("f4")
    for indices, size, spacing in zip(np.indices(SHAPE, sparse=True), SHAPE, VOXEL_MM, strict=True)
)
"""Broadcastable coordinates in mm from the centre: superior, posterior and left are positive."""


@dataclass(frozen=True, eq=False)
class AnnotatedScan(Scan):
    """A synthetic scan with its ground truth.

    Attributes:
        disease: the boolean mask of the diseased voxels. It is for evaluation, never for training.
    """

    disease: np.ndarray = field(repr=False, kw_only=True)


@dataclass(frozen=True)
class SyntheticChest:
    """One synthetic patient, whose scan is generated on demand.

    Attributes:
        number: the random seed.
        kind: one of `EMPHYSEMA_SUBTYPES`, or `"none"`. Only the disease depends on it.
        obvious: make the disease extensive and severe. By default it is mild and localised.
    """

    number: int
    kind: str
    obvious: bool = False

    def read(self) -> AnnotatedScan:
        """Generate the scan.

        Returns:
            A scan of shape (48, 160, 160), with voxels of 5 x 2 x 2 mm.
        """
        rng = np.random.default_rng([7, self.number])
        inspiration, body_scale = rng.uniform(0, 1), rng.uniform(0.88, 1.02)
        radii = (np.array([92, 72, 50]) + np.array([14, 8, 4]) * inspiration) * body_scale
        # This is 1 at the pleura, and smaller inside either lung.
        lung_distance = _compute_ellipsoid_distance((0, 5, 68 * body_scale), radii, np.abs(X))
        heart = _compute_ellipsoid_distance((-40, -35, 15), (45, 45, 55)) < 1
        above_diaphragm = _compute_ellipsoid_distance((-125, 0, 0), (55, 110, 150)) > 1
        lung_mask = (lung_distance < 1) & ~heart & above_diaphragm

        # Deeper inspiration lowers the attenuation, and gravity raises it posteriorly.
        lung_hu = -800 - 85 * inspiration + (0.35 - 0.2 * inspiration) * Y
        lung_hu = lung_hu + rng.uniform(4, 14) * _sample_texture(8, rng)
        blood_fraction = _sample_vessel_trees(radii, 68 * body_scale, rng)
        tissue_loss = self._sample_tissue_loss(lung_distance, radii)
        lung_hu += tissue_loss * (-995 - lung_hu)
        lung_hu += blood_fraction * (1 - tissue_loss) * (40 - lung_hu)
        for _ in range(rng.integers(1, 7) * (rng.random() < 0.35)):
            centre = rng.uniform(-0.55, 0.55, 3) * radii + (0, 5, rng.choice([-68, 68]))
            _add_cyst(lung_hu, centre, rng.uniform(4, 12))

        body = _compute_ellipsoid_distance((0, 0, 0), (1e6, 112 * body_scale, 150 * body_scale)) < 1
        hu = np.where(lung_mask, lung_hu, np.where(body, np.float32(25), np.float32(AIR)))
        # The trachea bifurcates into the two main bronchi.
        bronchus_x = np.clip(35 - Z, 0, 28)
        hu[(np.hypot(np.abs(X) - bronchus_x, Y + 10) < 9 - bronchus_x / 7) & (Z > 0)] = AIR

        sharpness = rng.uniform(0, 1)
        hu = _blur_volume(hu, (0.3, *[0.75 - 0.4 * sharpness] * 2))
        hu += rng.uniform(12, 32) * (1 + sharpness) * rng.standard_normal(SHAPE, "f4")
        affine = np.diag([*VOXEL_MM[::-1], 1])
        return AnnotatedScan(hu.round(), affine, disease=lung_mask & (tissue_loss > 0.3))

    def segment_lungs(self, scan: Scan) -> Lungs:
        """Segment the lungs in the same way as for a real scan.

        Args:
            scan: the result of `read`.

        Returns:
            The lung mask.
        """
        return find_lungs(scan)

    def _sample_tissue_loss(self, lung_distance: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return the fraction of tissue lost in each voxel, within a slab 10 to 70 mm thick."""
        if self.kind == "none":
            return np.zeros(SHAPE, "f4")
        rng = np.random.default_rng([8, self.number])
        thickness, severity = np.exp(rng.uniform(np.log(10), np.log(70))), rng.uniform(-0.3, 0.6)
        if self.obvious:
            thickness, severity = 3 * thickness, severity + 0.5
        # Panlobular emphysema predominates in the lower lobes, and the other subtypes in the upper.
        centre_z = radii[0] * rng.uniform(0, 0.6) * (-1 if self.kind == "panlobular" else 1)
        slab = (np.abs(Z - centre_z) < thickness / 2) * np.float32(1)
        if self.kind == "panlobular":
            texture = np.clip(_sample_texture(20, rng) + 1.2, 0, 1)
            return slab * texture * float(0.32 + 0.45 * severity)
        if self.kind == "paraseptal":
            slab = slab * (lung_distance > 0.7 - 0.2 * severity)
        sigma_mm, threshold = (2.5, 1.7) if self.kind == "centrilobular" else (4, 1.2)
        excess = _sample_texture(sigma_mm, rng) - float(threshold - 1.5 * severity)
        return slab * np.clip(3 * excess, 0, 1)


def _compute_ellipsoid_distance(
    centre: tuple[float, ...], radii: ArrayLike, x: np.ndarray = X
) -> np.ndarray:
    """Return each voxel's squared distance from `centre`, in units of `radii`."""
    axes = zip((Z, Y, x), centre, np.asarray(radii).tolist(), strict=True)
    z, y, x = (((axis - float(offset)) / radius) ** 2 for axis, offset, radius in axes)
    return z + (y + x)


def _blur_volume(volume: np.ndarray, sigma_voxels: ArrayLike) -> np.ndarray:
    blurred = apply_gaussian_blur(torch.from_numpy(volume), np.asarray(sigma_voxels), 3)
    return blurred.contiguous().numpy()


def _sample_texture(sigma_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian-filtered noise with a standard deviation of 1."""
    noise = _blur_volume(rng.random(SHAPE, "f4") - 0.5, sigma_mm / VOXEL_MM)
    return noise / noise[:, 20:-20, 20:-20].std()


def _sample_vessel_trees(radii: np.ndarray, lung_x: float, rng: np.random.Generator) -> np.ndarray:
    """Return the blood fraction of each voxel, for binary trees that start at the two hila."""
    starts = np.repeat([[0, 0, -0.45 * lung_x], [0, 0, 0.45 * lung_x]], 4, 0)
    directions = np.tile([[1.0, 0, 0.5], [-1, 0, 0.5], [0, 1, 0.7], [0, -1, 0.7]], (2, 1))
    directions[:4, 2] *= -1
    blood_fraction = np.zeros(SHAPE, "f4")
    for generation in range(7):
        directions = directions + 0.45 * rng.normal(size=directions.shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        length, radius = 0.36 * 0.78**generation * radii.mean() * 1.3, 2.8 * 0.72**generation
        points = starts[:, None] + directions[:, None] * np.linspace(0, length, 40)[:, None]
        voxels = np.clip(points / VOXEL_MM + np.array(SHAPE) / 2, 0, np.array(SHAPE) - 1)
        fraction_per_point = np.pi * radius**2 * length / 40 / VOXEL_MM.prod()
        np.add.at(blood_fraction, tuple(voxels.astype(int).reshape(-1, 3).T), fraction_per_point)
        starts, directions = np.repeat(points[:, -1], 2, 0), np.repeat(directions, 2, 0)
    return np.minimum(blood_fraction, 1)


def _add_cyst(hu: np.ndarray, centre: np.ndarray, radius: float) -> None:
    """Add an air-filled sphere to `hu` in place. Unlike emphysema, it has a wall, 2 mm thick."""
    slab = np.abs(Z.ravel() - centre[0]) < radius + 2
    distance = np.sqrt((Z[slab] - centre[0]) ** 2 + (Y - centre[1]) ** 2 + (X - centre[2]) ** 2)
    hu[slab] = np.where(distance < radius, AIR, np.where(distance < radius + 2, -550, hu[slab]))
