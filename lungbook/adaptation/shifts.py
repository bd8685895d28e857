"""Simulated domain shifts, applied to patches that are windowed to [0, 1]."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import median_filter
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from lungbook.augment import Batch, BatchTransform, Window
from lungbook.ct.blobness import apply_gaussian_blur
from lungbook.ct.hounsfield import WINDOW
from lungbook.data.patch_set import PatchSet
from lungbook.training.batch_loader import VOXELS_PER_BATCH
from lungbook.utils.cache import cached
from lungbook.utils.choices import check_choice


def _add_low_dose_noise(image: Tensor, sigma: float) -> Tensor:
    """Add back-projection noise, whose power rises with frequency up to the kernel's cutoff."""
    rows, columns = image.shape[-2:]
    radius = torch.hypot(torch.fft.fftfreq(rows)[:, None], torch.fft.rfftfreq(columns))
    gain = radius.sqrt() * torch.cos(torch.pi * radius.clamp(max=0.5))
    noise = torch.fft.irfft2(torch.fft.rfft2(torch.randn_like(image)) * gain, (rows, columns))
    return image + sigma * noise / noise.std()


def _reduce_resolution(image: Tensor, factor: float) -> Tensor:
    mode = "bilinear" if image.ndim == 4 else "trilinear"
    coarse = interpolate(image, scale_factor=1 / factor, mode="area")
    return interpolate(coarse, image.shape[2:], mode=mode)


def _add_streaks(image: Tensor, sigma: float) -> Tensor:
    return image + sigma * torch.randn(*image.shape[:-1], 1)


def _add_shading(image: Tensor, sigma: float) -> Tensor:
    """Add a low-frequency bias field, as caused by scatter and beam hardening."""
    drift = apply_gaussian_blur(torch.randn_like(image), 5.0, image.ndim - 2)
    return image + sigma * drift / drift.std()


def _deform_elastically(image: Tensor, pixels: float) -> Tensor:
    """Apply a smooth random displacement field, which simulates motion during the scan."""
    dims, sides = image.ndim - 2, image.shape[2:]
    flow = apply_gaussian_blur(torch.randn(len(image), dims, *sides), 3.0, dims).movedim(1, -1)
    identity = torch.eye(dims, dims + 1).expand(len(image), -1, -1)
    identity_grid = affine_grid(identity, list(image.shape), align_corners=False)
    grid = identity_grid + flow / flow.std() * pixels * 2 / torch.tensor(sides[::-1])
    return grid_sample(image, grid, padding_mode="border", align_corners=False)


def _add_stair_steps(image: Tensor, pixels: float) -> Tensor:
    """Shift each slab of three slices (rows in 2D) along x, as in a cardiac gating artefact."""
    slabs, side = [], image.shape[-1]
    for slab in image.split(3, dim=2):
        offset = (torch.randn(len(image), *[1] * (image.ndim - 1)) * pixels).round().long()
        slabs.append(
            slab.gather(-1, (torch.arange(side) + offset).clamp(0, side - 1).expand_as(slab))
        )
    return torch.cat(slabs, dim=2)


def _apply_median_filter(image: Tensor, side: float) -> Tensor:
    """Simulate aggressive denoising, which preserves edges and removes thin structures."""
    return torch.from_numpy(median_filter(image.numpy(), max(2, int(side)), axes=(-2, -1)))


def _add_rings(image: Tensor, amplitude: float) -> Tensor:
    """Add the ring artefacts of faulty detectors, centred on a random rotation axis."""
    axis_y, axis_x, wavelength = torch.rand(3, len(image), *[1] * (image.ndim - 1))
    y, x = torch.arange(image.shape[-2])[:, None], torch.arange(image.shape[-1])
    radius = torch.hypot(y - 200 * (axis_y - 0.5), x - 200 * (axis_x - 0.5))
    return image + amplitude * torch.sin(2 * torch.pi * radius / (4 + 8 * wavelength))


SHIFTS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "clean": lambda image, _: image,
    "pepper": lambda image, probability: image * (torch.rand_like(image) >= probability),
    "gaussian": lambda image, sigma: image + sigma * torch.randn_like(image),
    "blur": lambda image, pixels: apply_gaussian_blur(image, pixels, image.ndim - 2),
    "contrast": lambda image, gamma: image**gamma,
    "dose": _add_low_dose_noise,
    "kernel": lambda image, amount: image + amount * (image - apply_gaussian_blur(image, 1.0, 2)),
    "resolution": _reduce_resolution,
    "streaks": _add_streaks,
    "motion": lambda image, pixels: apply_gaussian_blur(image, pixels, 1),
    "shading": _add_shading,
    "warp": _deform_elastically,
    "stairs": _add_stair_steps,
    "denoised": _apply_median_filter,
    "rings": _add_rings,
    "posterised": lambda image, step: (image / step).round() * step,
}


@dataclass(frozen=True)
class Shift(BatchTransform):
    """A simulated domain shift.

    Attributes:
        kind: A key of `SHIFTS`.
        strength: The second argument of that function. Intensities are on the [0, 1] scale, and
            lengths are in pixels.
    """

    kind: str
    strength: float = 0.0
    capturable = False  # Several shifts use NumPy, or create tensors on the CPU.

    def __post_init__(self) -> None:
        check_choice("shift", self.kind, SHIFTS)

    def apply_to_batch(self, data: Batch) -> Batch:
        """Apply the shift.

        Args:
            data: CPU images windowed to [0, 1], shape (n, 1, [z,] y, x).

        Returns:
            The batch with shifted images, clipped to [0, 1].
        """
        return replace(data, image=SHIFTS[self.kind](data.image, self.strength).clamp(0, 1))

    def __str__(self) -> str:
        return f"{self.kind} {self.strength:g}".removesuffix(" 0")


PAPER_SHIFTS = (Shift("pepper", 0.5), Shift("gaussian", 0.3), Shift("blur", 3))
DEVELOPMENT_SHIFTS = (
    Shift("resolution", 3),
    Shift("dose", 0.2),
    Shift("kernel", 4),
    Shift("contrast", 0.5),
    Shift("streaks", 0.15),
    Shift("motion", 4),
    Shift("shading", 0.15),
)
"""The shifts that, together with `PAPER_SHIFTS`, were used to develop the adaptation methods."""
HELD_OUT_SHIFTS = (
    Shift("warp", 1.5),
    Shift("stairs", 2),
    Shift("denoised", 5),
    Shift("rings", 0.2),
    Shift("posterised", 0.33),
)
"""Held-out corruptions, which neither `RandDegrade` nor the scanner simulation can produce."""


def apply_window(hu: np.ndarray) -> Batch:
    """Window patches to [0, 1] without resampling them.

    Args:
        hu: Shape (n, [z,] y, x), in HU.

    Returns:
        A batch with images of shape (n, 1, [z,] y, x), and no spacing.
    """
    return Window()(Batch(torch.from_numpy(hu).float()[:, None], torch.empty(0), None))


def apply_shift(patches: PatchSet, shift: BatchTransform, seed: int = 0) -> PatchSet:
    """Apply a transform to the windowed patches, and convert the result back to HU.

    Args:
        patches: The patches to transform. They are not modified.
        shift: A `Shift`, or any transform of windowed batches.
        seed: Seeds the transform.

    Returns:
        A copy whose rows are renumbered from 0, or `patches` itself for `Shift("clean")`.
    """
    if shift == Shift("clean"):
        return patches
    return replace_pixels(patches, _compute_shifted_pixels(patches, shift, seed))


def replace_pixels(patches: PatchSet, hu: np.ndarray, scale: np.ndarray | float = 1.0) -> PatchSet:
    """Copy a patch set with new pixel data.

    Args:
        patches: Supplies the index, the origin and the spacing.
        hu: The new pixels, shape (n, [z,] y, x).
        scale: The ratio of the new spacing to the old, overall or for each axis.

    Returns:
        The new patch set.
    """
    copy = PatchSet.of(hu, patches.index, patches.origin)
    return replace(copy, voxel_mm=(patches.spacing * scale).astype(np.float32))


@cached
def _compute_shifted_pixels(patches: PatchSet, shift: BatchTransform, seed: int) -> np.ndarray:
    hu = np.empty((len(patches), *patches.pixels.shape[1:]), np.int16)
    batch_size = max(1, VOXELS_PER_BATCH // patches.pixels[0].size)
    with torch.random.fork_rng([]):
        # Mix the set's size into the seed, so that training and test sets get different noise.
        torch.default_generator.manual_seed(seed * 1_000_003 + len(patches))
        for start in range(0, len(patches), batch_size):
            image = shift(apply_window(patches[start : start + batch_size].hu)).image[:, 0]
            hu[start : start + batch_size] = (WINDOW[0] + image * (WINDOW[1] - WINDOW[0])).round()
    return hu
