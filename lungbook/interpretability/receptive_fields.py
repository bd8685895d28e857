"""Theoretical and empirical receptive fields (after Zhou et al.)."""

from __future__ import annotations

import itertools
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.signal import fftconvolve
from torch import Tensor, nn

from lungbook.data.arrays import as_array
from lungbook.errors import InputError
from lungbook.training.batch_loader import VOXELS_PER_BATCH
from lungbook.training.classifier import Classifier
from lungbook.utils.cache import cached
from lungbook.utils.choices import check_choice
from lungbook.utils.progress import track_progress


class FieldGeometry(NamedTuple):
    """The theoretical receptive field of a feature map, along one axis.

    Attributes:
        field: The size of the receptive field, in input voxels.
        stride: The distance between neighbouring positions' fields, in input voxels.
        start: The input index at which the field of position 0 starts; negative with padding.
    """

    field: int = 1
    stride: int = 1
    start: int = 0

    def append_layer(self, kernel: int, stride: int = 1, padding: int = 0) -> FieldGeometry:
        """Extend the geometry by one convolution or pooling layer.

        Args:
            kernel: The layer's kernel size.
            stride: The layer's stride.
            padding: The layer's padding on each side.

        Returns:
            The geometry of the layer's output.
        """
        return FieldGeometry(
            field=self.field + (kernel - 1) * self.stride,
            stride=self.stride * stride,
            start=self.start - padding * self.stride,
        )


class _StopForwardError(Exception):
    """Raised by a hook to skip the layers after the requested one."""


@dataclass(frozen=True)
class Layer:
    """A named layer of a network, with the `FieldGeometry` of its output.

    Attributes:
        network: The whole network.
        name: The layer's name in `network.named_modules()`.
        field: The size of the receptive field, in input voxels.
        stride: The distance between neighbouring positions' fields, in input voxels.
        start: The input index at which the field of position 0 starts.
    """

    network: nn.Module
    name: str
    field: int
    stride: int
    start: int

    @classmethod
    def from_network(cls, network: nn.Module, name: str, images: Tensor) -> Layer:
        """Derive a layer's geometry by tracing one forward pass.

        Args:
            network: A CNN.
            name: A name from `network.named_modules()`.
            images: A batch of shape (n, channels, [z,] y, x). Only the first image is used.

        Returns:
            The layer.
        """
        check_choice("layer", name, dict(network.named_modules()))
        # Feature maps of equal size share a grid. At a skip connection, take the larger field.
        geometries = {images.shape[2:]: FieldGeometry()}

        def record_geometry(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            if inputs[0].shape[2:] not in geometries:
                raise InputError(
                    f"The receptive field of layer {name!r} is unknown, because its input is "
                    "resized by other than a convolution or pooling. Choose an earlier layer."
                )
            geometry = geometries[inputs[0].shape[2:]].append_layer(*_get_kernel_geometry(module))
            geometries[output.shape[2:]] = max(geometry, geometries.get(output.shape[2:], geometry))

        with ExitStack() as hooks:
            for module in network.modules():
                if hasattr(module, "kernel_size") and not list(module.children()):
                    hooks.enter_context(module.register_forward_hook(record_geometry))
            maps = _compute_layer_output(network, name, images[:1])
        if maps.shape[2:] not in geometries:
            raise InputError(
                f"layer {name!r} outputs no map of the image. Choose a convolutional layer."
            )
        return cls(network, name, *geometries[maps.shape[2:]])

    def __call__(self, images: Tensor) -> Tensor:
        """Compute the layer's activations in evaluation mode.

        Args:
            images: Shape (n, channels, [z,] y, x).

        Returns:
            A CPU tensor of shape (n, units, ...).
        """
        chunks = images.split(max(1, VOXELS_PER_BATCH // images[0].numel()))
        return torch.cat(
            [_compute_layer_output(self.network, self.name, chunk) for chunk in chunks]
        )

    def compute_coordinates(self, size: int, positions: int) -> np.ndarray:
        """Map the input voxels along one axis to feature map coordinates.

        Args:
            size: The side of the input, in voxels.
            positions: The side of the feature map.

        Returns:
            Shape (size,), clipped to the map. Coordinate i is the centre of position i's field.
        """
        centred = (np.arange(size) - self.start - (self.field - 1) / 2) / self.stride
        return centred.clip(0, positions - 1)

    def upsample_maps(self, maps: Tensor, size: int) -> Tensor:
        """Interpolate feature maps linearly, keeping each value at the centre of its field.

        Args:
            maps: Shape (n, channels, ...), with equal sides.
            size: The side of the input, in voxels.

        Returns:
            The maps with sides of `size`.
        """
        positions = maps.shape[-1]
        distance = np.abs(self.compute_coordinates(size, positions)[:, None] - np.arange(positions))
        weights = torch.from_numpy((1 - distance).clip(0)).float()
        for _ in maps.shape[2:]:
            maps = maps.movedim(2, -1) @ weights.T
        return maps


def _get_kernel_geometry(module: Any) -> tuple[int, int, int]:
    """Return the dilated kernel size, stride and padding of a convolution or pooling."""
    if len(np.unique(module.stride)) > 1:
        raise InputError(f"The stride must be equal along all axes, got {module}.")
    kernel = (np.max(module.kernel_size) - 1) * np.max(getattr(module, "dilation", 1)) + 1
    padding = {"same": (kernel - 1) // 2, "valid": 0}.get(module.padding, module.padding)
    return int(kernel), int(np.max(module.stride)), int(np.max(padding))


@torch.no_grad()
def _compute_layer_output(network: nn.Module, name: str, images: Tensor) -> Tensor:
    """Run the network up to `name` in evaluation mode, and restore each module's mode."""
    outputs = []

    def capture_output(_: nn.Module, __: tuple, output: Tensor) -> None:
        outputs.append(output.cpu())
        raise _StopForwardError

    modes = {module: module.training for module in network.modules()}
    weight = next(network.parameters(), images)
    try:
        with (
            network.get_submodule(name).register_forward_hook(capture_output),
            suppress(_StopForwardError),
        ):
            network.eval()(images.to(weight))
    finally:
        for module, training in modes.items():
            module.training = training
    return outputs[0]


@cached
def find_peak_activations(layer: Layer, images: Tensor) -> np.ndarray:
    """Take the spatial maximum of each unit's activation.

    Args:
        layer: The layer.
        images: Shape (n, channels, [z,] y, x).

    Returns:
        Shape (n, units).
    """
    return torch.cat([layer(chunk).flatten(2).amax(2) for chunk in images.split(32)]).numpy()


def compute_discrepancy_map(layer: Layer, image: Tensor, unit: int, occluder: int) -> np.ndarray:
    """Occlude one square at a time, and measure the change in a unit's peak activation.

    Args:
        layer: The unit's layer.
        image: Shape (channels, [z,] y, x).
        unit: The channel index.
        occluder: The side of the square, in voxels.

    Returns:
        The absolute changes, centred on the peak. The map extends one occluder beyond the
        theoretical field on each side, so that an error in that field would be visible.
    """
    response = layer(image[None])[0, unit]
    peak = np.unravel_index(int(response.argmax()), response.shape)
    corner = layer.start + np.array(peak) * layer.stride - occluder
    changes = np.zeros([layer.field + 2 * occluder] * len(peak))

    offsets = _list_occluder_offsets(changes, corner, image, occluder)
    for batch in np.array_split(offsets, 1 + len(offsets) // 32):
        copies = torch.stack([occlude_square(image, corner + offset, occluder) for offset in batch])
        for offset, occluded in zip(batch, layer(copies)[:, unit], strict=True):
            changes[_make_square_slices(offset, occluder)] = abs(occluded[peak] - response[peak])
    return changes


def occlude_square(image: Tensor, corner: np.ndarray, side: int) -> Tensor:
    """Set a square's bright pixels to the image's minimum, and its dark pixels to the maximum.

    Args:
        image: Shape (channels, [z,] y, x).
        corner: The square's first index along each spatial axis. It may be negative.
        side: The side of the square, in voxels.

    Returns:
        The occluded copy.
    """
    copy = image.clone()
    midrange = (image.min() + image.max()) / 2
    for channel in copy:
        square = channel[_make_square_slices(corner, side)]
        square[...] = torch.where(square > midrange, image.min(), image.max())
    return copy


def _make_square_slices(corner: np.ndarray, side: int) -> tuple[slice, ...]:
    return tuple(slice(max(0, start), start + side) for start in corner)


def _list_occluder_offsets(
    changes: np.ndarray, corner: np.ndarray, image: Tensor, side: int
) -> np.ndarray:
    """List the corners, as indices into `changes`, of the squares that overlap the image."""
    offsets = np.array(list(itertools.product(range(0, len(changes), side), repeat=changes.ndim)))
    inside = (corner + offsets + side > 0) & (corner + offsets < image.shape[1:])
    return offsets[inside.all(axis=1)]


@cached
def compute_empirical_field(layer: Layer, images: Tensor, unit: int, occluder: int) -> np.ndarray:
    """Average a unit's discrepancy maps.

    Args:
        layer: The unit's layer.
        images: Shape (n, channels, [z,] y, x).
        unit: The channel index.
        occluder: The side of the occluding square, in voxels.

    Returns:
        A map with sides of `layer.field + 2 * occluder`.
    """
    progress = track_progress(images, "occluding")
    maps = [compute_discrepancy_map(layer, image, unit, occluder) for image in progress]
    return np.mean(maps, axis=0)


def receptive_field(
    model: Classifier | nn.Module,
    layer: str,
    images: ArrayLike,
    unit: int = 0,
    *,
    examples: int = 5,
    occluder: int | None = None,
) -> np.ndarray:
    """Measure a unit's empirical receptive field by occlusion.

    Args:
        model: A trained classifier, or any CNN.
        layer: A name from the network's `named_modules()`, such as "conv5".
        images: For a classifier, any input that it accepts. For a CNN, a batch of shape
            (n, channels, [z,] y, x).
        unit: The channel index in the layer's output.
        examples: Number of images to average over. Those that activate the unit most are used.
        occluder: The side of the occluding square or cube, in voxels. By default it is proportional
            to the theoretical field.

    Returns:
        The mean absolute change in the unit's peak activation, as a map of shape ([z,] y, x) in
        input voxels. It is centred on the unit, and extends one occluder beyond the theoretical
        field on each side.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
        >>> receptive_field(network, "2", torch.rand(8, 1, 16, 16), occluder=1).shape
        (7, 7)
    """
    if isinstance(model, Classifier):
        network, batch = model.network, model.images(images)
    else:
        network, batch = model, torch.tensor(as_array(images), dtype=torch.float32)
        if batch.ndim == next(network.parameters(), batch).ndim - 1:  # Add a channel axis.
            batch = batch[:, None]
    target_layer = Layer.from_network(network, layer, batch)
    peaks = find_peak_activations(target_layer, batch)
    if unit not in range(peaks.shape[1]):
        raise InputError(f"unit must be in [0, {peaks.shape[1] - 1}] for {layer!r}, got {unit}.")
    strongest = np.argsort(-peaks[:, unit])[:examples]
    field_size = min(target_layer.field, max(batch.shape[2:]))
    side = occluder or max(1, round(field_size / (12 if batch.ndim == 4 else 5)))
    return compute_empirical_field(target_layer, batch[strongest], unit, side)


def measure_field_width(field: np.ndarray, fraction: float = 0.9) -> int:
    """Measure the effective size of an empirical receptive field.

    Args:
        field: A centred map with equal sides.
        fraction: The fraction of the map's total to enclose.

    Returns:
        The side, in voxels, of the smallest central square or cube that encloses it.
    """
    distance = np.abs(np.indices(field.shape) - (len(field) - 1) / 2).max(0)
    for side in range(2 - len(field) % 2, len(field), 2):
        if field[distance < side / 2].sum() >= fraction * field.sum() - 1e-9:
            return side
    return len(field)


def compute_activation_regions(
    layer: Layer, images: Tensor, unit: int, field: np.ndarray
) -> np.ndarray:
    """Segment the regions that activate a unit, by convolving its top activations with its field.

    Args:
        layer: The unit's layer.
        images: Shape (n, channels, [z,] y, x).
        unit: The channel index.
        field: The unit's empirical receptive field.

    Returns:
        Boolean masks of shape (n, [z,] y, x).
    """
    responses = layer(images)[:, unit].numpy()
    axes = tuple(range(1, responses.ndim))
    activations = np.maximum(responses - 0.6 * responses.max(axes, keepdims=True), 0)
    impulses = np.zeros((len(images), *[layer.stride * n for n in responses.shape[1:]]))
    impulses[(slice(None), *[slice(None, None, layer.stride)] * len(axes))] = activations
    offset = (len(field) - layer.field) // 2 - layer.start
    convolved = fftconvolve(impulses, field[None], axes=axes)
    convolved = convolved[(slice(None), *(slice(offset, offset + n) for n in images.shape[2:]))]
    return convolved > np.maximum(0.5 * convolved.max(axes, keepdims=True), 1e-9)
