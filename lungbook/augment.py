"""Preprocessing and augmentation: MONAI transforms that can also process a whole batch at once.

That is four times as fast as patch by patch. They can be combined with any other MONAI transform
in a `Compose`. Their constructor arguments are stored by name in saved models.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d, grid_sample

from lungbook.ct.hounsfield import WINDOW
from lungbook.errors import InputError


@dataclass(frozen=True)
class Frame:
    """The isotropic grid that patches are resampled to, centred on the patch.

    Args:
        size: The number of voxels per side.
        voxel_mm: The voxel size in mm.
    """

    size: int = 32
    voxel_mm: float = 1.0

    def __post_init__(self) -> None:
        if not (self.size >= 1 and 0 < self.voxel_mm < math.inf):
            raise InputError(f"size must be >= 1, and voxel_mm finite and > 0; got {self}.")


@dataclass(frozen=True)
class Batch:
    """A batch of patches with their geometry.

    Attributes:
        image: Shape (n, channels, [z,] y, x).
        spacing: The voxel size in mm, shape (n, dims). Where it is NaN (unknown), the whole patch
            is resized to the frame.
        frame: The grid to resample to, or None if no resampling is pending.
    """

    image: Tensor
    spacing: Tensor
    frame: Frame | None

    def resample_to_frame(
        self, matrix: Tensor | None = None, shift_mm: Tensor | None = None
    ) -> Batch:
        """Resample to the frame and apply an affine transform, in one linear interpolation.

        Args:
            matrix: Maps output to input offsets from the centre, in mm. Shape (n, dims, dims).
            shift_mm: The offset of the output's centre in the input, shape (n, dims).

        Returns:
            A batch whose `frame` is None. Without a frame, the images keep their grid. Samples
            outside a patch take the value of its border.
        """
        if self.frame is None and matrix is None:
            return self
        count, dims = self.spacing.shape
        shape = self.image.shape[2:]
        if self.frame:
            sizes, spacing = [self.frame.size] * dims, self.spacing
            step = torch.full_like(spacing, self.frame.voxel_mm)
        else:
            sizes = list(shape)
            step = spacing = self.spacing.nan_to_num(1.0)
        half_extent = torch.stack([spacing[:, i] * shape[i] / 2 for i in range(dims)], 1)
        half_extent = torch.where(half_extent.isnan(), step * sizes[0] / 2, half_extent)

        # Each coordinate, in voxels of the patch, is a sum of one term for each axis of the frame.
        linear = torch.diag_embed(step) if matrix is None else matrix * step[:, None]
        shift = torch.zeros_like(step) if shift_mm is None else shift_mm
        ones = [1] * dims
        coordinates = []
        for axis, length in enumerate(shape):
            per_mm = length / 2 / half_extent[:, axis]
            coordinate = (shift[:, axis] * per_mm + (length - 1) / 2).view(count, *ones)
            for along, size in enumerate(sizes):
                offsets = torch.arange(size, device=step.device) - (size - 1) / 2
                term = (linear[:, axis, along] * per_mm)[:, None] * offsets
                coordinate = coordinate + term.view(count, *ones[:along], size, *ones[along + 1 :])
            coordinates.append(coordinate.clamp_(0, length - 1))
        return Batch(interpolate_linear(self.image, coordinates), step, None)


def interpolate_linear(image: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Interpolate a batch linearly at voxel coordinates.

    Only the 2D `grid_sample` is vectorised. So a volume's slices are concatenated along y into one
    2D image, with each next slice as additional channels.

    Args:
        image: Shape (n, channels, [z,] y, x).
        coordinates: The [z,] y and x indices, within the image, each of shape (n, *output shape).
            They are overwritten.

    Returns:
        Shape (n, channels, *output shape).
    """
    *depth, y, x = coordinates
    if depth:
        below = depth[0].floor()
        y = y.add_(below, alpha=image.shape[3])
        image = torch.cat([image, image.roll(-1, 2)], 1).flatten(2, 3)
    last_row, last_column = (max(side - 1, 1) for side in image.shape[2:])
    grid = torch.stack([x.mul_(2 / last_column).sub_(1), y.mul_(2 / last_row).sub_(1)], 1)
    flat = grid.flatten(2)[:, :, None].movedim(1, -1)
    samples = grid_sample(image, flat, padding_mode="border", align_corners=True)
    samples = samples.view(*image.shape[:2], *x.shape[1:])
    if not depth:
        return samples
    lower, upper = samples.chunk(2, 1)
    return lower.lerp(upper, depth[0].sub_(below)[:, None])


class BatchTransform(Transform):
    """The base class of transforms that implement `apply_to_batch`.

    Like a MONAI transform, it also takes one image of shape (channels, [z,] y, x), alone or under
    the key "image" of a dictionary.
    """

    capturable = True
    """Whether `apply_to_batch` stays on the batch's device and never reads a tensor's value."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"

    def apply_to_batch(self, data: Batch) -> Batch:
        """Transform a batch. Subclasses must implement this.

        Args:
            data: The batch.

        Returns:
            The transformed batch.
        """
        raise NotImplementedError

    def __call__(self, data: Any) -> Any:
        """Transform a batch or a single image.

        Args:
            data: A `Batch`, an image of shape (channels, [z,] y, x), or a dictionary with the key
                "image". A `MetaTensor` supplies its spacing; other images are assumed to have 1 mm.

        Returns:
            The transformed data, in the same container type. Single images become float32.
        """
        if isinstance(data, Batch):
            return self.apply_to_batch(data)
        if isinstance(data, Mapping):
            return {**data, "image": self(data["image"])}
        image = convert_to_tensor(data, torch.float32, track_meta=False, wrap_sequence=True)
        if image.ndim not in (3, 4):
            raise InputError(
                f"The image must have shape (channels, [z,] y, x), got {tuple(image.shape)}."
            )
        dims = image.ndim - 1
        pixdim = data.pixdim[:dims] if isinstance(data, MetaTensor) else [1.0] * dims
        spacing = image.new_tensor([list(map(float, pixdim))])
        result = self._apply_to_image(Batch(image[None], spacing, None)).image[0]
        return convert_to_dst_type(result, data, dtype=torch.float32)[0]

    def _apply_to_image(self, data: Batch) -> Batch:
        return self.apply_to_batch(data)


class RandomTransform(BatchTransform, Randomizable):
    """A batch transform that samples from torch's generator, on the batch's device.

    For a single image, that generator is seeded from MONAI's random state.
    """

    def _apply_to_image(self, data: Batch) -> Batch:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(self.R.randint(2**31 - 1)))
            return self.apply_to_batch(data)


class AssumeSpacing(BatchTransform):
    """Replace an unknown spacing with the one at which the patch spans the frame.

    A subsequent crop or pad then keeps the scale that inference uses.
    """

    def apply_to_batch(self, data: Batch) -> Batch:
        """Fill in the unknown spacings.

        Args:
            data: The batch.

        Returns:
            The same images, with no NaN spacing if the batch has a frame.
        """
        if data.frame is None:
            return data
        extent_mm = data.frame.size * data.frame.voxel_mm
        axes = zip(data.spacing.unbind(1), data.image.shape[2:], strict=True)
        spacing = [column.nan_to_num(extent_mm / side) for column, side in axes]
        return replace(data, spacing=torch.stack(spacing, 1))


class Window(BatchTransform):
    """Scale an intensity window linearly to [0, 1], and clip values outside it.

    Args:
        low: The intensity in HU that maps to 0.
        high: The intensity in HU that maps to 1.

    Example:
        >>> Window(-1000, 400)(torch.tensor([[[-2000, -300, 400]]])).tolist()
        [[[0.0, 0.5, 1.0]]]
    """

    def __init__(self, low: float = WINDOW[0], high: float = WINDOW[1]) -> None:
        if not -math.inf < low < high < math.inf:
            raise InputError(f"low and high must be finite with low < high, got {low} and {high}.")
        self.low, self.high = low, high

    def apply_to_batch(self, data: Batch) -> Batch:
        """Apply the window to images in HU.

        Args:
            data: The batch.

        Returns:
            The batch with intensities in [0, 1].
        """
        return replace(data, image=self.scale_intensity(data.image))

    def scale_intensity(self, hu: Tensor) -> Tensor:
        """Apply the window to a tensor.

        Args:
            hu: Intensities in HU, of any shape.

        Returns:
            A tensor of the same shape, with values in [0, 1].
        """
        return ((hu - self.low) / (self.high - self.low)).clamp_(0, 1)


class Darkness(Window):
    """Invert and square a window, then downsample by average pooling. For whole scans.

    Args:
        shape: The output's (slices, rows, columns).
        low: The intensity in HU that maps to 1 (air).
        high: The intensity in HU that maps to 0 (dense lung).
    """

    def __init__(self, shape: Sequence[int], low: float = -1000, high: float = -700) -> None:
        super().__init__(low, high)
        self.shape = list(shape)

    def apply_to_batch(self, data: Batch) -> Batch:
        """Transform scans in HU.

        Args:
            data: The batch.

        Returns:
            The batch with images of spatial size `shape`, and values in [0, 1].
        """
        darkness = 1 - super().apply_to_batch(data).image
        slices, rows, columns = self.shape
        return replace(data, image=adaptive_avg_pool3d(darkness**2, (slices, rows, columns)))


class RandTurn(RandomTransform):
    """Apply a random rotation, reflection, zoom and translation in physical coordinates.

    It also resamples a batch to its frame, so that each patch is interpolated once.

    Args:
        degrees: The maximum rotation about each axis, in degrees.
        tilt: In 3D, a separate maximum for the two rotations out of the axial plane, in degrees.
        mirror: Flip each axis with probability 0.5.
        zoom: The maximum absolute natural logarithm of the scale factor.
        shift_mm: The maximum translation along each axis, in mm.
    """

    def __init__(
        self,
        degrees: float,
        *,
        tilt: float | None = None,
        mirror: bool = False,
        zoom: float = 0.0,
        shift_mm: float = 0.0,
    ) -> None:
        self.degrees, self.mirror, self.zoom, self.shift_mm = degrees, mirror, zoom, shift_mm
        self.tilt = degrees if tilt is None else tilt

    def apply_to_batch(self, data: Batch) -> Batch:
        """Transform each image independently.

        Args:
            data: The batch.

        Returns:
            The batch, resampled to its frame.
        """
        return data.resample_to_frame(*self.sample_affine(data))

    def sample_affine(self, data: Batch) -> tuple[Tensor, Tensor]:
        """Sample one affine transform per image.

        Args:
            data: The batch.

        Returns:
            Matrices of shape (n, dims, dims), and translations in mm of shape (n, dims).
        """
        count, dims = data.spacing.shape

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(count, *shape, device=data.image.device) * 2 - 1

        identity = torch.eye(dims, device=data.image.device).expand(count, -1, -1)
        matrix = identity * (sample_uniform(1, 1) * self.zoom).exp()
        for a, b in [(0, 1)] if dims == 2 else [(0, 1), (0, 2), (1, 2)]:
            angle = sample_uniform() * math.radians(self.degrees if a == dims - 2 else self.tilt)
            rotation = identity.clone()
            rotation[:, a, a] = rotation[:, b, b] = angle.cos()
            rotation[:, a, b], rotation[:, b, a] = -angle.sin(), angle.sin()
            matrix = rotation @ matrix
        if self.mirror:
            matrix = matrix * torch.where(sample_uniform(1, dims) < 0, -1, 1)
        return matrix, sample_uniform(dims) * self.shift_mm


class RandPepper(RandomTransform):
    """Add pepper noise: set randomly chosen voxels to zero.

    Args:
        share: The expected fraction of voxels, in [0, 1].
    """

    def __init__(self, share: float) -> None:
        if not 0 <= share <= 1:
            raise InputError(f"share must be in [0, 1], got {share}.")
        self.share = share

    def apply_to_batch(self, data: Batch) -> Batch:
        """Add pepper noise to each image.

        Args:
            data: The batch.

        Returns:
            The batch with the chosen voxels set to zero.
        """
        # Sampling indices is faster than a Bernoulli mask. The logarithm corrects for duplicates.
        voxels = data.image.flatten()
        sample_count = round(-len(voxels) * math.log(max(1 - self.share, 1e-9)))
        indices = torch.randint(len(voxels), (sample_count,), device=voxels.device)
        return replace(data, image=voxels.index_fill(0, indices, 0).view(data.image.shape))


class RandDegrade(RandomTransform):
    """Randomly downsample, blur and add Gaussian noise to images with intensities in [0, 1].

    Each corruption is applied independently with probability 0.5, at a uniformly sampled strength.

    Args:
        coarse: The maximum downsampling factor. The image is upsampled to its size again.
        blur: The maximum standard deviation of the Gaussian blur, in voxels.
        noise: The maximum standard deviation of the noise.
    """

    def __init__(self, *, coarse: float = 4.0, blur: float = 3.0, noise: float = 0.3) -> None:
        self.coarse, self.blur, self.noise = coarse, blur, noise

    def apply_to_batch(self, data: Batch) -> Batch:
        """Corrupt each image independently.

        Args:
            data: The batch.

        Returns:
            The batch with the same shape, clipped to [0, 1].
        """
        image = data.image
        factor = 1 + _sample_strength(image, self.coarse - 1)
        sigma = _sample_strength(image, self.blur)
        for side in image.shape[2:]:
            matrices = _make_blur_matrix(side, sigma) @ _make_resampling_matrix(side, factor)
            image = _apply_along_first_axis(image, matrices)
        noise = _sample_strength(image, self.noise).view(-1, *[1] * (image.ndim - 1))
        return replace(data, image=(image + noise * torch.randn_like(image)).clamp(0, 1))


class RandScanner(RandomTransform):
    """Simulate other CT protocols in 3D: contrast agent, noise, thick slices and a sharp kernel.

    Args:
        window: The window that has already been applied to the images.
        share: The probability of each of the four effects, which are applied independently.
        thickness_mm: The maximum simulated slice thickness, in mm.
    """

    def __init__(self, window: Window, *, share: float = 0.3, thickness_mm: float = 6.0) -> None:
        self.window, self.share, self.thickness_mm = window, share, thickness_mm

    def apply_to_batch(self, data: Batch) -> Batch:
        """Simulate a protocol for each image independently.

        Args:
            data: The batch.

        Returns:
            The batch with the same shape, clipped to [0, 1].
        """
        image, window_width = data.image, self.window.high - self.window.low
        slice_mm, pixel_mm = data.spacing[:, 0, None, None], data.spacing[:, -1, None, None]
        sample_strength = partial(_sample_strength, image, probability=self.share)

        # Iodinated contrast enhances blood and perfused tissue, but not air.
        tissue = ((image * window_width + self.window.low + 500) / 500).clamp(0, 1)
        image = image + tissue * sample_strength(200 / window_width)[..., None, None]
        slices, rows, columns = image.shape[2:]
        factor = (sample_strength(self.thickness_mm) / slice_mm).clamp(min=1)
        noise = torch.randn_like(image)
        image = image + noise * (sample_strength(80 / window_width) / pixel_mm)[..., None, None]
        image = _apply_along_first_axis(image, _make_resampling_matrix(slices, factor))
        sharpness = sample_strength(1.5)
        for side in (rows, columns):
            identity = torch.eye(side, device=image.device)
            high_pass = identity - _make_blur_matrix(side, 0.8 / pixel_mm)
            image = _apply_along_first_axis(image, identity + sharpness * high_pass)
        return replace(data, image=image.clamp(0, 1))


def _sample_strength(images: Tensor, max_strength: float, probability: float = 0.5) -> Tensor:
    """Sample uniformly up to `max_strength` with `probability`, else 0. Shape (n, 1, 1)."""
    uniform = torch.rand(len(images), 1, 1, device=images.device)
    return max_strength * (uniform / probability - (1 - probability) / probability).clamp(min=0)


def _apply_along_first_axis(images: Tensor, matrices: Tensor) -> Tensor:
    """Apply each image's matrix along its first spatial axis, and move that axis to the end."""
    lines = images.movedim(2, -1)
    return (lines.flatten(1, -2) @ matrices.mT).view(lines.shape)


def _make_resampling_matrix(side: int, factor: Tensor) -> Tensor:
    """Make matrices (n, side, side) that downsample by `factor`, then upsample linearly."""
    positions = torch.arange(side, device=factor.device)
    grid = (positions + 0.5) * factor - 0.5  # The centres of the coarse voxels.
    distance = (grid.mT - positions).abs()
    downsample = _normalise_rows((factor / 2 + 0.5 - distance).clamp(0, 1))
    is_inside = grid - factor / 2 < side - 1
    upsample = _normalise_rows((1 - distance.mT / factor).clamp(min=0) * is_inside)
    return upsample @ downsample


def _make_blur_matrix(side: int, sigma: Tensor) -> Tensor:
    positions = torch.arange(side, device=sigma.device)
    return _normalise_rows((-0.5 * ((positions[:, None] - positions) / (sigma + 1e-3)) ** 2).exp())


def _normalise_rows(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)
