"""Segment masses, which are too large for a patch, with a U-Net on a coarse grid."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.networks.nets import UNet
from scipy import ndimage

from lungbook.augment import Window
from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.lungs.morphology import dilate_mask, get_bounding_box, label_components
from lungbook.ct.outline import Outline, compute_sphere_diameter, compute_sphere_volume
from lungbook.ct.resample import resample_mask, resample_scan
from lungbook.ct.scan import Scan
from lungbook.training.lineage import summarise_network, summarise_training
from lungbook.utils.hardware import Hardware, to_channels_last

WINDOW = Window(-1000, 400)
VOXEL_MM = 4.0
MIN_DIAMETER_MM = 16.0
"""The minimum equivalent diameter of a lesion, in training and in inference."""
MARGIN_MM = 48.0
"""The margin around the lungs, since a mass on the chest wall lies outside the lung mask."""
MIN_LUNG_CONTACT = 0.1
"""The minimum fraction of a lesion's surroundings that is lung. It excludes the abdomen."""
FINE_VOXEL_MM = 2.0
MIN_SOLID_HU, LUNG_HU = -600, -850


@dataclass(frozen=True)
class MassFinder:
    """A trained U-Net that segments masses in a whole scan.

    Attributes:
        network: The U-Net, for voxels of `VOXEL_MM`.
        hardware: The device and precision.
        calibration: The slope and intercept that map a lesion's logit to its log-odds.
        trained_on: A summary of the training data.
    """

    network: UNet
    hardware: Hardware
    calibration: tuple[float, float] = (1.0, 0.0)
    trained_on: dict[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        training = summarise_training(self.trained_on)
        return f"<MassFinder: {summarise_network(self.network)}, {training}>"

    def __call__(self, lungs: Lungs) -> list[tuple[Outline, float]]:
        """Segment the masses that touch the lungs.

        Args:
            lungs: The lung mask, with its scan.

        Returns:
            Each lesion's segmentation, and its calibrated log-odds.
        """
        grid = resample_scan(lungs.grid, VOXEL_MM, lungs.get_bounds(MARGIN_MM))
        lung = resample_mask(grid, lungs.grid, lungs.mask)
        logits = self.predict_logits(grid.hu)
        slope, intercept = self.calibration
        lesions = []
        for mask, logit in find_lesions(logits):
            if lung[dilate_mask(mask, 2) & ~mask].mean() >= MIN_LUNG_CONTACT:
                logit_map = Scan(np.where(mask | (logits <= 0), logits, -1), grid.affine)
                corners = np.array([[axis.start, axis.stop] for axis in get_bounding_box(mask, 2)])
                fine_map = resample_scan(logit_map, FINE_VOXEL_MM, grid.voxel_to_world(corners.T))
                lesions.append((_refine_mask(fine_map, lungs.grid), slope * logit + intercept))
        return lesions

    @torch.no_grad()
    def predict_logits(self, hu: np.ndarray) -> np.ndarray:
        """Compute voxel logits, averaged with those of the left-right flipped image.

        Args:
            hu: A volume with voxels of `VOXEL_MM`, shape (z, y, x).

        Returns:
            Logits of the same shape.
        """
        # The U-Net downsamples by 2 three times, so each side must be a multiple of 8.
        padded = np.pad(hu, [(0, -side % 8) for side in hu.shape], constant_values=AIR)
        volume = torch.from_numpy(padded)[None, None].to(self.hardware.device)
        image = WINDOW.scale_intensity(volume)
        self.network.eval()
        logits = self.network(to_channels_last(image))
        mirrored = self.network(to_channels_last(image.flip(-1))).flip(-1)
        slices, rows, columns = hu.shape
        return ((logits + mirrored) / 2)[0, 0, :slices, :rows, :columns].cpu().numpy()


def find_lesions(logits: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Find the connected components of positive logits with at least `MIN_DIAMETER_MM`.

    Args:
        logits: The result of `MassFinder.predict_logits`, shape (z, y, x).

    Returns:
        Each component's mask, and its logit: the 90th percentile over its voxels.
    """
    components = label_components(logits > 0, compute_sphere_volume(MIN_DIAMETER_MM) / VOXEL_MM**3)
    masks = (components == label for label in range(1, components.max() + 1))
    return [(mask, float(np.quantile(logits[mask], 0.9))) for mask in masks]


def _refine_mask(logit_map: Scan, scan: Scan) -> Outline:
    """Remove aerated lung from the border of a coarse mask, but keep enclosed cavities."""
    predicted = logit_map.hu > 0
    hu = resample_scan(scan, FINE_VOXEL_MM, logit_map.get_bounds()).hu
    # Ground glass needs a lower threshold: halfway between it and lung.
    threshold = min(MIN_SOLID_HU, (np.quantile(hu[predicted], 0.9) + LUNG_HU) / 2)
    filled = ndimage.binary_fill_holes(predicted & (hu > threshold))
    mask = filled if filled.sum() > predicted.sum() / 2 else predicted
    smoothed = ndimage.gaussian_filter(mask - np.float32(0.5), 0.6, mode="nearest")
    diameter_mm = compute_sphere_diameter(mask.sum() * FINE_VOXEL_MM**3)
    return Outline(Scan(smoothed, logit_map.affine), diameter_mm)
