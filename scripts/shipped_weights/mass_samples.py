"""Training samples for the mass segmenter: real chest at a coarse spacing, with inserted masses."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample

from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.mask import find_lungs
from lungbook.ct.lungs.morphology import dilate_mask
from lungbook.ct.outline import compute_sphere_diameter
from lungbook.ct.resample import resample_mask, resample_scan, sample_points
from lungbook.ct.scan import Scan
from lungbook.training.mass_segmentation import MIN_DIAMETER_MM, VOXEL_MM
from shipped_weights.crops import Crop, make_offsets, segment_crop_lungs
from shipped_weights.lesions import TEXTURES, Lesion, insert_lesion, sample_smooth_noise

CHEST_SIDE, CROP_SIDE = 40, 24
"""The side in voxels of a sample of a whole scan, and of a crop."""
MIN_IGNORED_DIAMETER_MM = 12.0
MIN_LESION_DIAMETER_MM = 20.0
KIND_PROBABILITIES = (0.55, 0.15, 0.08, 0.22)


@dataclass(frozen=True)
class Background:
    """Real chest, resampled to `VOXEL_MM`.

    Attributes:
        channels: the HU, the lung mask, the mask of the voxels that count in the loss, and the mask
            of a real lesion. Shape (4, z, y, x).
        lung_voxels: the indices of the lung voxels, shape (n, 3).
        side: the side of a sample in voxels.
    """

    channels: Tensor
    lung_voxels: np.ndarray
    side: int

    @classmethod
    def from_scan(cls, scan: Scan, findings: np.ndarray) -> "Background":
        """Prepare a whole scan.

        Args:
            scan: a chest scan.
            findings: the LPS positions and diameters of its real lesions in mm, shape (n, 4).

        Returns:
            The background, in which large real lesions do not count in the loss.
        """
        grid, lungs = resample_scan(scan, VOXEL_MM), find_lungs(scan)
        lung = resample_mask(grid, lungs.grid, lungs.mask)
        return cls._from_masks(grid, lung, findings, np.zeros(lung.shape), CHEST_SIDE)

    @classmethod
    def from_crop(cls, crop: Crop, mask: Scan | None) -> "Background":
        """Prepare a crop.

        Args:
            crop: the crop.
            mask: its central nodule's mask, if that nodule is to be segmented.

        Returns:
            The background.
        """
        grid = resample_scan(crop.scan, VOXEL_MM)
        lesion = np.zeros(grid.hu.shape)
        if mask:
            lesion = sample_points(resample_scan(mask, VOXEL_MM / 2), _list_positions(grid)).clip(0)
        return cls._from_masks(grid, segment_crop_lungs(grid), crop.findings, lesion, CROP_SIDE)

    @classmethod
    def _from_masks(
        cls, grid: Scan, lung: np.ndarray, findings: np.ndarray, lesion: np.ndarray, side: int
    ) -> "Background":
        findings = findings[findings[:, 3] > MIN_IGNORED_DIAMETER_MM]
        if lesion.any():
            findings = findings[sample_points(Scan(lesion, grid.affine), findings[:, :3]) < 0.5]
        distances = cdist(_list_positions(grid).reshape(-1, 3), findings[:, :3])
        valid = (distances > 0.75 * findings[:, 3]).all(1).reshape(lung.shape)
        # Add the partial-volume voxels at the pleura, so that a mass can touch the chest wall.
        extended_lung = lung | (dilate_mask(lung, 1) & (grid.hu < -100))
        channels = np.stack([grid.hu, extended_lung, valid, lesion]).astype(np.float32)
        return cls(torch.from_numpy(channels), np.argwhere(lung), side)

    def sample_example(self, rng: np.random.Generator) -> Tensor:
        """Sample a warped view. Unless it has a real lesion, insert one with probability 0.6.

        Args:
            rng: the random number generator.

        Returns:
            The image in HU, the fraction of each voxel that a lesion occupies, and the mask of the
            voxels that count in the loss. Shape (3, side, side, side).
        """
        has_lesion, is_crop = bool(self.channels[3].any()), self.side == CROP_SIDE
        lesion_voxel = rng.choice(self.lung_voxels)
        shape = np.array(self.channels.shape[1:])
        centre = (shape - 1) / 2 if is_crop else lesion_voxel
        centre = centre + rng.uniform(-1, 1, 3) * (3 if is_crop else 12)
        # A real nodule is enlarged to the size of a mass.
        scales = np.exp(rng.uniform(-0.2, 0.2, 3) - has_lesion * rng.uniform(0, 0.6))
        rotation = Rotation.from_rotvec(rng.normal(0, [1 if is_crop else 0.2, 0.1, 0.1]))
        matrix = rotation.as_matrix() * scales * [1, 1, rng.choice([-1, 1])]

        offsets = make_offsets(self.side).flip(-1)
        warped = offsets + 2 * sample_smooth_noise(rng, self.side, 13, 3).movedim(0, -1)
        voxels = warped @ offsets.new_tensor(matrix.T) + offsets.new_tensor(centre)
        grid = (2 * voxels / offsets.new_tensor(shape - 1) - 1).flip(-1)
        hu, lung, valid, mass = grid_sample(
            self.channels[None], grid[None], padding_mode="border", align_corners=True
        )[0]
        is_inside = (grid.abs() <= 1).all(-1)

        # Simulate the inspiration level: shallow inspiration raises the lungs' attenuation.
        hu = hu + lung * (-hu / 900).clamp(0, 1) * (250 * rng.random() ** 2 - 50)
        if not has_lesion and rng.random() < 0.6:
            shift = offsets.new_tensor(np.linalg.solve(matrix, lesion_voxel - centre))
            hu, mass = _insert_mass(hu, lung, (offsets - shift).flip(-1) * VOXEL_MM, rng)
        if is_crop:
            return torch.stack([hu, mass, (valid > 0.5) & is_inside])
        in_view = is_inside & _sample_field_of_view(offsets, rng)
        return torch.stack([torch.where(in_view, hu, AIR), mass * in_view, valid > 0.5])


def _list_positions(grid: Scan) -> np.ndarray:
    return grid.voxel_to_world(np.moveaxis(np.indices(grid.hu.shape), 0, -1))


def _insert_mass(
    hu: Tensor, lung: Tensor, offsets: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the image with a mass in the lung where `offsets` is zero, and its occupancy."""
    diameter = np.exp(rng.uniform(*np.log([MIN_LESION_DIAMETER_MM, 0.72 * len(hu) * VOXEL_MM])))
    lesion = Lesion(str(rng.choice(list(TEXTURES), p=KIND_PROBABILITIES)), diameter, 0)
    image, mass = insert_lesion(hu, offsets, lesion, rng, lung)
    if compute_sphere_diameter(float(mass.sum()) * VOXEL_MM**3) < MIN_DIAMETER_MM:
        return hu, torch.zeros_like(hu)
    return image, mass


def _sample_field_of_view(offsets: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a mask cut by a cylinder and by the scan's end, each with probability 0.15."""
    in_view = torch.ones(offsets.shape[:3], dtype=torch.bool)
    if rng.random() < 0.15:
        centre = torch.from_numpy(rng.uniform(-20, 20, 2))
        in_view &= (offsets[..., 1:] - centre).norm(dim=-1) < rng.uniform(25, 38)
    if rng.random() < 0.15:
        in_view &= offsets[..., 0] * rng.choice([-1, 1]) < rng.uniform(0, 20)
    return in_view
