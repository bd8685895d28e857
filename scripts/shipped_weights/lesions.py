"""Synthetic lesions, for the sizes and kinds that LUNA16 has few of or excludes."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import interpolate
from torch.special import ndtr

from shipped_weights.crops import MASK_VOXEL_MM, Crop

TEXTURES = {"solid": 5.0, "ground-glass": 1.0, "part-solid": 3.0, "cavity": 5.0}
"""Each kind of lesion, with its rating on LIDC's scale of texture."""
CLEARANCE_MM = 4.0


class Lesion(NamedTuple):
    """The parameters of a synthetic lesion.

    Attributes:
        kind: a key of `TEXTURES`.
        diameter_mm: its diameter before the random deformation.
        slice_mm: the slice thickness, which blurs its surface along z.
    """

    kind: str
    diameter_mm: float
    slice_mm: float


def sample_lesion(
    crops: list[Crop], diameter_range: tuple[float, float], rng: np.random.Generator
) -> tuple[Crop, np.ndarray, Lesion]:
    """Choose a lesion, and a position for it in a crop's lung that is clear of real findings.

    About half of the lesions touch the pleura, the hilum or the mediastinum.

    Args:
        crops: the real backgrounds.
        diameter_range: the limits of the log-uniform diameter, in mm.
        rng: the random number generator.

    Returns:
        The crop, the LPS position in mm, and the lesion.
    """
    diameter = float(np.exp(rng.uniform(*np.log(diameter_range))))
    kind = str(rng.choice(list(TEXTURES), p=[0.25, 0.27, 0.08, 0.4]))
    while True:
        crop = crops[rng.integers(len(crops))]
        positions, depths = crop.lung_points
        min_depth, max_depth = (0.33, 0.55) if rng.random() < 0.5 else (0.55, np.inf)
        depths = (depths - MASK_VOXEL_MM / 2) / diameter
        positions = positions[(depths > min_depth) & (depths < max_depth)]
        if len(positions):
            position = rng.choice(positions)
            if crop.measure_clearance(position[None])[0] > diameter / 2 + CLEARANCE_MM:
                return crop, position, Lesion(kind, diameter, crop.scan.spacing[0])


def sample_smooth_noise(
    rng: np.random.Generator, side: int, period: float, channels: int = 1
) -> Tensor:
    """Sample upsampled Gaussian noise, with a standard deviation near 0.5.

    Args:
        rng: the random number generator.
        side: the cube's side in voxels.
        period: the distance between independent values, in voxels.
        channels: the number of independent fields.

    Returns:
        Shape (channels, side, side, side).
    """
    knot_count = int(np.clip(side / period + 1, 3, side))
    knots = torch.from_numpy(rng.standard_normal((1, channels, *[knot_count] * 3), np.float32))
    return interpolate(knots, side, mode="trilinear", align_corners=True)[0]


def insert_lesion(
    hu: Tensor, offsets: Tensor, lesion: Lesion, rng: np.random.Generator, region: Tensor | int = 1
) -> tuple[Tensor, Tensor]:
    """Blend a randomly deformed ellipsoid into an image.

    Args:
        hu: a cube of real chest, shape (z, y, x).
        offsets: each voxel's (x, y, z) offset from the lesion's centre in mm, shape (z, y, x, 3).
        lesion: what to insert.
        rng: the random number generator.
        region: the fraction of each voxel that the lesion may occupy.

    Returns:
        The image, and the fraction of each voxel that the lesion occupies, with its cavities.
    """
    voxel_mm = float(offsets[0, 0, 1, 0] - offsets[0, 0, 0, 0])
    radius, irregularity = lesion.diameter_mm / 2, np.clip(rng.uniform(-0.2, 1), 0, 1)

    def sample_field(period_mm: float) -> Tensor:
        return sample_smooth_noise(rng, len(hu), period_mm / voxel_mm)[0]

    log_axes = rng.normal(0, 0.25 * irregularity, 3)
    matrix = Rotation.random(rng=rng).as_matrix() * np.exp(log_axes - log_axes.mean())
    distance = (offsets @ offsets.new_tensor(matrix)).norm(dim=-1)
    lobulation = 0.5 * sample_field(radius) + 0.25 * sample_field(radius / 3)
    depth = radius * (1 + irregularity * lobulation) - distance
    partial_volume = 0.3 * lesion.slice_mm * offsets[..., 2] / (distance + 1)
    blur = (rng.uniform(0.4, 0.8) ** 2 + (0.3 * voxel_mm) ** 2 + partial_volume**2).sqrt()
    occupancy = ndtr(depth / blur) * region
    noise = torch.from_numpy(rng.standard_normal(hu.shape, np.float32)) * rng.uniform(3, 25)

    if lesion.kind in ("ground-glass", "part-solid"):
        lung_hu = float(hu[depth > 0].median().nan_to_num(-850).clamp(max=-600))
        glass_hu = max(rng.uniform(-720, -380), lung_hu + 130)
        texture = 100 * irregularity * sample_field(radius / 2)
        # Scaling the air fraction keeps the real noise and vessels; the maximum hides faint ones.
        scaled = torch.maximum(hu, hu * glass_hu / lung_hu + texture)
        glass = scaled if rng.random() < 0.6 else torch.maximum(hu, glass_hu + texture + noise)
        hu = hu.lerp(glass, ndtr(depth / (blur + 0.15 * radius * irregularity)) * region)
        if lesion.kind == "ground-glass":
            return hu, occupancy
        depth = depth - radius * (rng.uniform(0.3, 0.7) + 0.5 * sample_field(radius / 2))
    elif rng.random() < 0.4 * irregularity:  # Tumours often have a ground-glass halo.
        halo = ndtr(depth / (0.3 * radius)) * (1 + sample_field(radius / 3)) * rng.random()
        hu = hu - hu.clamp(max=0) * halo.clamp(0, 0.9) * (hu < -300) * region

    tissue = rng.uniform(0, 80) + 25 * irregularity * sample_field(radius / 2) + noise
    hu = hu.lerp(tissue, ndtr(depth / blur) * region * ((hu < 200) | (depth > 0.3 * radius)))
    if lesion.kind == "cavity":
        wall_mm = max(1.5, radius * rng.uniform(0.12, 0.65))
        depth = depth - wall_mm * (1 + irregularity * sample_field(radius))
        hu = hu.lerp(noise - 980, ndtr(depth / blur) * region)
    elif rng.random() < 0.3 * irregularity:  # An air bronchogram, or small cavities.
        air = (2 * sample_field(max(3, radius / 4)) - 1.2).clamp(0, 1)
        hu = hu.lerp(noise - 900, air * (depth > 0) * region)
    return hu, occupancy
