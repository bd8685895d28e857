"""Semi-synthetic chests: real lungs, warped, with simulated emphysema, inspiration and kernel."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import grid_sample, interpolate

from lungbook.ct import kernels
from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.resample import resample_mask, resample_scan
from lungbook.ct.scan import Scan
from lungbook.data.readers.scan_list import Source
from lungbook.datasets.synthetic import tissue
from lungbook.datasets.synthetic.emphysema import AnnotatedScan
from lungbook.utils import inputs

SLICE_COUNT = 35
PIXEL_MM = 0.9
GRADE_PROBABILITIES = {"mild": 0.55, "moderate": 0.25, "severe": 0.05, "paraseptal": 0.15}
"""The probability of each grade among the diseased chests."""
EXTENT_RANGE = (0.02, 0.45)
"""The range of the diseased region's volume, as a fraction of the lungs."""
MEDIAN_HU_RANGE = (-903, -855)
NOISE_HU_RANGE = (11, 16)
FILL_MARGIN_HU = 35
"""A source scan's low-attenuation areas are raised to this many HU below its lungs' median."""


class _Template(NamedTuple):
    """A real scan with its kernel normalised and its low-attenuation areas filled."""

    scan: Scan
    lung_mask: np.ndarray
    median_hu: float


@dataclass(frozen=True, eq=False)
class SemiSyntheticScan(AnnotatedScan):
    """A semi-synthetic scan with its ground truth.

    Attributes:
        lung_mask: the source scan's boolean lung mask, warped with the image.
    """

    lung_mask: np.ndarray = field(repr=False, kw_only=True)


@dataclass(frozen=True)
class SemiSyntheticChest:
    """One semi-synthetic patient, whose scan is generated on demand.

    Attributes:
        source: the real scan.
        number: the random seed.
        kind: a key of `GRADE_PROBABILITIES`, or `"none"`. Only the disease depends on it.
    """

    source: Source
    number: int
    kind: str
    reports_notes = False

    def read(self) -> SemiSyntheticScan:
        """Generate the scan.

        Returns:
            A scan of 35 axial slices that span the lungs, with pixels of 0.9 mm.
        """
        file_stats = repr([inputs.stat_files(file) for file in self.source.list_files()])
        template = _load_template(self.source, file_stats)
        rng = np.random.default_rng([9, self.number])
        inspiration = rng.uniform(0, 1)
        hu, lung_mask, affine = _warp_template(template, inspiration, rng)

        # Deeper inspiration spreads the same tissue mass over a larger volume.
        median_hu = np.interp(inspiration, [0, 1], MEDIAN_HU_RANGE[::-1])
        density_drop = np.float32(1 - (median_hu - AIR) / (template.median_hu - AIR))
        hu -= lung_mask * density_drop * np.clip(np.minimum(hu - AIR, -hu / 2), 0, None)
        disease_rng = np.random.default_rng([10, self.number])
        disease, tissue_loss = _sample_disease(self.kind, lung_mask, disease_rng)
        hu = tissue.apply_tissue_loss(hu, tissue_loss)

        sharpness = rng.uniform(0, 1) ** 4  # Most kernels are soft, as in screening.
        hu += rng.uniform(*NOISE_HU_RANGE) * tissue.make_correlated_noise(hu.shape, 0.5, rng)
        hu += sharpness * (hu - tissue.blur_slices(hu, 1))
        return SemiSyntheticScan(hu.round(), affine, disease=disease, lung_mask=lung_mask)

    def segment_lungs(self, scan: SemiSyntheticScan) -> Lungs:
        """Resample the warped lung mask, instead of segmenting the generated image.

        Args:
            scan: the result of `read`.

        Returns:
            The lung mask, on a 4 mm grid.
        """
        grid = resample_scan(scan, 4.0)
        return Lungs(grid, resample_mask(grid, scan, scan.lung_mask))


@lru_cache(1)  # One entry is enough: the chests of a source are generated consecutively.
def _load_template(source: Source, file_stats: str) -> _Template:
    """Read and normalise a scan. `file_stats` only invalidates the cache when a file changes."""
    scan = source.read().reorient_to_lps()
    lungs = source.segment_lungs(scan)
    spacing = np.array([scan.spacing[0], PIXEL_MM, PIXEL_MM])
    grid = resample_scan(scan, spacing, lungs.get_bounds(20))
    stride = max(1, len(grid.hu) // (3 * SLICE_COUNT))
    grid = Scan(grid.hu[::stride], grid.affine @ np.diag([1, 1, stride, 1]))
    lung_mask = resample_mask(grid, lungs.grid, lungs.mask)
    hu, _ = kernels.normalise_kernel(grid.hu, PIXEL_MM, lung_mask)
    median_hu = float(np.median(hu[lung_mask & (hu < -600)]))
    hu += lung_mask * np.clip(median_hu - FILL_MARGIN_HU - tissue.blur_slices(hu, 1.2), 0, None)
    return _Template(Scan(hu.round().astype(np.int16), grid.affine), lung_mask, median_hu)


def _warp_template(
    template: _Template, inspiration: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select slices, and apply an in-plane zoom, random flip and elastic deformation.

    Returns:
        The image, the lung mask and the affine.
    """
    count, rows, columns = template.lung_mask.shape
    start_margin, end_margin = rng.uniform(0, 0.04, 2) * count
    indices = np.linspace(start_margin, count - 1 - end_margin, SLICE_COUNT).round().astype(int)
    channels = np.stack([template.scan.hu[indices], template.lung_mask[indices]], 1)

    zoom = rng.uniform(0.95, 1.08, 2) * (1.03 - 0.06 * inspiration) * [rng.choice([-1, 1]), 1]
    axes = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in (columns, rows)), indexing="xy")
    knots = torch.from_numpy(rng.normal(0, 0.025, (1, 2, 3, 4, 4))).float()
    flow = interpolate(knots, (SLICE_COUNT, rows, columns), mode="trilinear", align_corners=True)
    grid = torch.stack(axes, -1) * torch.from_numpy(zoom).float() + flow[0].movedim(0, -1)
    warped = grid_sample(
        torch.from_numpy(channels).float(), grid, padding_mode="border", align_corners=True
    ).numpy()
    length_mm = template.scan.spacing[0] * (count - 1 - start_margin - end_margin)
    affine = np.diag([PIXEL_MM, PIXEL_MM, length_mm / (SLICE_COUNT - 1), 1])
    return warped[:, 0].copy(), warped[:, 1] > 0.5, affine


def _sample_disease(
    kind: str, lung_mask: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the diseased region, biased to the upper lobes, and each voxel's tissue loss."""
    if kind == "none":
        return np.zeros_like(lung_mask), np.zeros(lung_mask.shape, np.float32)
    knots = rng.normal(0, 1, (1, 1, 5, 3, 4)) + np.linspace(-1.5, 1.5, 5)[:, None, None]
    upsampled = interpolate(torch.from_numpy(knots).float(), lung_mask.shape, mode="trilinear")
    propensity = upsampled[0, 0].numpy()
    extent = np.exp(rng.uniform(*np.log(EXTENT_RANGE)))
    region = lung_mask & (propensity > np.quantile(propensity[lung_mask][::50], 1 - extent))
    if kind == "paraseptal":  # Restrict it to the subpleural zone.
        region &= tissue.blur_slices(lung_mask, 5 / PIXEL_MM) < 0.93
    return region, region * tissue.sample_tissue_loss(kind, lung_mask.shape, PIXEL_MM, rng)
