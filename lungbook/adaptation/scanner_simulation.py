"""Fit a parametric image transform that maps source patches to the look of a target domain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, avg_pool3d, interpolate, pad

from lungbook.adaptation.shifts import apply_window, replace_pixels
from lungbook.augment import Batch, BatchTransform
from lungbook.data.patch_set import PatchSet
from lungbook.utils.cache import cached

KNOTS = (0.0, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5, 0.87)
"""Frequencies, in cycles per pixel, between which the filter and the noise are interpolated."""
VOXELS_PER_STEP = 2**17
TARGET_VOXELS = 2**22
QUANTILE_COUNT = 2048
L1_PENALTY = 0.002
MAX_LOSS_RATIO = 0.85
"""Two samples of one domain differ too, so a fit must reach this fraction of the initial loss."""
LOG_SPACING_TOLERANCE = 0.2


@dataclass(frozen=True)
class ScannerSimulation(BatchTransform):
    """A differentiable scanner model: an intensity curve, a filter, coloured and impulse noise.

    Attributes:
        curve: The four coefficients of the intensity curve. Zeros give the identity.
        gain: The filter's log gain, as coefficients of a spectral basis. Zeros give the identity.
        noise: The noise's log amplitude spectrum, in the same basis with a constant term.
        impulses: The probabilities that a pixel is set to 0 (pepper) and to 1 (salt).
    """

    curve: Tensor
    gain: Tensor
    noise: Tensor
    impulses: tuple[float, float]

    def to(self, device: str) -> "ScannerSimulation":
        """Move the coefficients to a device.

        Args:
            device: A torch device.

        Returns:
            An equal simulation on `device`.
        """
        curve, gain, noise = (t.to(device) for t in (self.curve, self.gain, self.noise))
        return ScannerSimulation(curve, gain, noise, self.impulses)

    def apply_to_batch(self, data: Batch) -> Batch:
        """Simulate the scanner.

        Args:
            data: Images windowed to [0, 1], shape (n, 1, [z,] y, x).

        Returns:
            The batch with simulated images, clipped to [0, 1].
        """
        image = data.image
        offset, slope, bend, lift = self.curve / 4
        image = offset + image * (1 + slope - lift + bend * (1 - image)) + lift * image.sqrt()

        sides = image.shape[2:]
        axes = tuple(range(2, image.ndim))
        # Pad by reflection, because filtering in the Fourier domain wraps around.
        padding = [min(side // 7, side - 1) for side in sides]
        image = pad(image, [n for n in reversed(padding) for _ in range(2)], mode="reflect")
        basis = _make_spectral_basis(image.shape[2:], image.device)
        gain = (basis[..., 1:] @ self.gain).exp()
        gain = gain / gain.flatten()[0]  # Unit gain at frequency 0: `curve` sets the mean.
        noise = 0.004 * (basis @ self.noise).exp()
        white = torch.fft.rfftn(torch.randn_like(image), dim=axes)
        spectrum = torch.fft.rfftn(image, dim=axes) * gain + white * noise
        image = torch.fft.irfftn(spectrum, image.shape[2:], dim=axes)
        image = image[(..., *(slice(n, n + side) for n, side in zip(padding, sides, strict=True)))]

        if any(self.impulses):
            uniform, (pepper, salt) = torch.rand_like(image), self.impulses
            image = image.masked_fill(uniform < pepper, 0).masked_fill(uniform > 1 - salt, 1)
        return replace(data, image=image.clamp(0, 1))


@lru_cache
def _make_spectral_basis(shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Build smooth functions of frequency: a constant, ramps between `KNOTS`, and axial ridges."""
    frequencies = [torch.fft.fftfreq(side) for side in shape[:-1]] + [torch.fft.rfftfreq(shape[-1])]
    axes = torch.meshgrid(*frequencies, indexing="ij")
    radius = torch.stack(axes).norm(dim=0)
    ramps = [((radius - a) / (b - a)).clamp(0, 1) for a, b in pairwise(KNOTS)]
    ridges = [
        (1 - axis.abs() / width).clamp(min=0) for axis in axes for width in (0.015, 0.05, 0.25)
    ]
    terms = [torch.full_like(radius, 4), *(ramp / 2 for ramp in ramps), *ridges]
    return torch.stack(terms, -1).to(device)


def _iterate_filter_responses(image: Tensor) -> Iterator[Tensor]:
    """Yield the intensities and their first and second differences, at up to three scales."""
    axes = range(2, image.ndim)
    for _ in range(3):
        yield image
        differences = {axis: image.diff(dim=axis) for axis in axes}
        yield from differences.values()
        yield from (differences[a].diff(dim=b) for a, b in combinations_with_replacement(axes, 2))
        if min(image.shape[2:]) < 6:
            return
        image = (avg_pool2d if image.ndim == 4 else avg_pool3d)(image, 2)


def _sample_quantiles(image: Tensor, sample_count: int = QUANTILE_COUNT) -> Tensor:
    samples = [
        r.flatten()[torch.randint(r.numel(), (sample_count,))]
        for r in _iterate_filter_responses(image)
    ]
    step = sample_count // QUANTILE_COUNT
    return torch.stack(samples).sort().values[:, step // 2 :: step]


def _compute_log_power(image: Tensor) -> Tensor:
    """Compute the mean log power spectrum of the images, which characterises their noise."""
    axes = tuple(range(2, image.ndim))
    image = image - image.mean(axes, keepdim=True)
    for axis in axes:
        hann_window = torch.hann_window(image.shape[axis] + 2, periodic=False)[1:-1]
        image = (image.movedim(axis, -1) * hann_window).movedim(-1, axis)
    power = torch.view_as_real(torch.fft.rfftn(image, dim=axes, norm="ortho")).square().sum(-1)
    return (power + 1e-6).log().mean(0)


def _estimate_pepper_fraction(image: Tensor) -> float:
    """Estimate the fraction of zero pixels among those whose nonzero neighbours are bright."""
    slices = image.reshape(-1, 1, *image.shape[-2:])
    is_nonzero = slices > 0.005
    window_sums = [avg_pool2d(v, 7, 1, divisor_override=1) for v in (slices, is_nonzero.float())]
    centre, centre_is_nonzero = slices[..., 3:-3, 3:-3], is_nonzero[..., 3:-3, 3:-3]
    neighbour_mean = (window_sums[0] - centre) / (window_sums[1] - centre_is_nonzero.float()).clamp(
        min=1
    )
    # Quantile thresholds make the estimate independent of contrast.
    thresholds = neighbour_mean.flatten()[::7].quantile(torch.tensor([0.85, 0.97]))
    # Pepper noise is uniform, whereas pixels clipped by noise or sharpening avoid bright regions.
    return min(
        float((~centre_is_nonzero)[neighbour_mean >= threshold].float().mean())
        for threshold in thresholds
    )


def _estimate_excess_pepper(target: Tensor, source: Tensor) -> float:
    excess = _estimate_pepper_fraction(target) - _estimate_pepper_fraction(source)
    return excess if excess > 0.002 else 0.0


@cached
def fit_scanner_simulation(
    source: PatchSet, target: PatchSet, steps: int, seed: int = 0
) -> ScannerSimulation:
    """Fit a simulation that matches the target's intensity, gradient and spectral statistics.

    Args:
        source: Patches from the source domain, after `match_pixel_spacing`.
        target: Patches from the target domain. No labels are read.
        steps: Adam steps from each of two initialisations.
        seed: Seeds the sampling and the simulated noise.

    Returns:
        The fitted simulation, or one with zero coefficients if the fit is not clearly better.
    """
    rng = np.random.default_rng(seed)

    def sample_batch(patches: PatchSet, voxels: int) -> Batch:
        count = min(len(patches), max(4, voxels // patches.pixels[0].size))
        return apply_window(patches[rng.choice(len(patches), count, replace=False)].hu)

    target_images = sample_batch(target, TARGET_VOXELS).image
    source_images = sample_batch(source, TARGET_VOXELS).image
    crop: tuple = (..., *map(slice, np.minimum(target_images.shape[2:], source_images.shape[2:])))
    target_power = _compute_log_power(target_images[crop])
    pepper = _estimate_excess_pepper(target_images, source_images)
    salt = _estimate_excess_pepper(1 - target_images, 1 - source_images)

    def compute_loss(simulation: ScannerSimulation) -> Tensor:
        simulated = simulation(sample_batch(source, VOXELS_PER_STEP)).image
        quantile_loss = (
            ((_sample_quantiles(simulated) / scale).asinh() - (target_quantiles / scale).asinh())
            .abs()
            .mean()
        )
        return (
            quantile_loss + (_compute_log_power(simulated[crop]) - target_power).square().mean() / 4
        )

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        target_quantiles = _sample_quantiles(target_images, 32 * QUANTILE_COUNT)
        # The scaled asinh weights flat regions, which reveal the noise, as much as edges.
        scale = target_quantiles.abs().median(1, keepdim=True).values + 0.002
        # Sharpening and added noise are easily confounded, so start from each hypothesis.
        fits = [
            _optimize_simulation(compute_loss, source.dims, (pepper, salt), steps, noise_first)
            for noise_first in (True, False)
        ]
        best_loss, fitted = min(fits, key=lambda fit: fit[0])
        identity = ScannerSimulation(0 * fitted.curve, 0 * fitted.gain, 0 * fitted.noise, (0, 0))
        identity_loss = np.mean([compute_loss(identity).item() for _ in range(20)])
    return fitted if best_loss < MAX_LOSS_RATIO * identity_loss else identity


def _optimize_simulation(
    compute_loss: Callable[[ScannerSimulation], Tensor],
    dims: int,
    impulses: tuple[float, float],
    steps: int,
    noise_first: bool,
) -> tuple[float, ScannerSimulation]:
    """Minimise `compute_loss` with Adam, and return the final loss and simulation."""
    size = _make_spectral_basis((8,) * dims).shape[-1]
    curve, gain, noise = torch.zeros(4), torch.zeros(size - 1), torch.zeros(size)
    noise[0] = 0.8 * noise_first
    weights = [weight.requires_grad_() for weight in (curve, gain, noise)]
    optimizer = torch.optim.Adam(weights, 0.08, betas=(0.8, 0.9))
    scheduler, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = compute_loss(ScannerSimulation(curve, gain, noise, impulses))
        # The penalty favours no filter and white noise where the data are ambiguous.
        (loss + L1_PENALTY * torch.cat([curve, gain / 4, noise[1:]]).abs().sum()).backward()
        if noise_first and step < steps // 3:
            curve.grad = gain.grad = None
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    simulation = ScannerSimulation(curve.detach(), gain.detach(), noise.detach(), impulses)
    return float(np.mean(losses[-20:])), simulation


def match_pixel_spacing(source: PatchSet, target: PatchSet) -> PatchSet:
    """Resample source patches to the target's median spacing, and crop them to its shape.

    Args:
        source: The patches to resample. An axis whose log spacing ratio is within
            `LOG_SPACING_TOLERANCE` keeps its spacing.
        target: Patches from the target domain.

    Returns:
        The resampled patches, or `source` itself if nothing changes.
    """
    source_shape, target_shape = (
        np.array(patches.pixels.shape[1:]) for patches in (source, target)
    )
    scale = np.median(target.spacing, 0) / np.median(source.spacing, 0)
    if np.isnan(scale).any():  # A patch of unknown spacing is resized to fill the frame.
        scale = source_shape / target_shape
    scale = np.where(np.abs(np.log(scale)) > LOG_SPACING_TOLERANCE, scale, 1)
    sides = np.maximum((source_shape / scale).round().astype(int), 8)
    margins = np.maximum(sides - target_shape, 0) // 2
    if (sides == source_shape).all() and not margins.any():
        return source
    mode = "bilinear" if source.dims == 2 else "trilinear"
    crop: tuple = (slice(None), 0, *map(slice, margins, sides - margins))
    parts = (source[start : start + 256].hu for start in range(0, len(source), 256))
    images = (torch.from_numpy(part).float()[:, None] for part in parts)
    hu = [interpolate(image, sides.tolist(), mode=mode)[crop].short() for image in images]
    return replace_pixels(source, torch.cat(hu).numpy(), source_shape / sides)
