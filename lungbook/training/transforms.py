"""Apply a recipe's transforms to a batch, and track the voxel spacing through MONAI's affine."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta, set_track_meta
from monai.transforms import (
    Affine,
    Compose,
    LazyTrait,
    MapTransform,
    OneOf,
    Randomizable,
    RandomOrder,
    SomeOf,
    Spacing,
    Spacingd,
    Transpose,
    Transposed,
)
from monai.utils import convert_to_tensor
from scipy.linalg import polar

from lungbook.augment import Batch, BatchTransform, Frame
from lungbook.errors import InputError

STOCHASTIC_CONTAINERS = (OneOf, SomeOf, RandomOrder)
TOLERANCE = 1e-4
TRACKING_KEY = "lungbook_tracked"
"""Marks a patch's metadata. An output without it has a default affine, which is ignored."""


def apply_transforms(transforms: Compose, batch: Batch) -> Batch:
    """Apply transforms in order: lungbook's to the whole batch, and others patch by patch.

    Args:
        transforms: A dictionary transform finds the patch under the key "image".
        batch: Images of shape (n, channels, [z,] y, x), with their spacing in mm.

    Returns:
        The transformed batch with its new spacing. Patches that end with different shapes are
        resampled to `batch.frame`.
    """
    parts, first_ragged_step = [batch], None
    for step in flatten_steps(transforms):
        if isinstance(step, BatchTransform):
            parts = [step(part) for part in parts]
        else:
            patches = [patch for part in parts for patch in _split_batch(part)]
            with _track_metadata():
                parts = [_apply_to_patch(step, batch.frame, patch) for patch in patches]
        parts = _merge_if_uniform(parts)
        first_ragged_step = (first_ragged_step or step) if len(parts) > 1 else None
    if first_ragged_step:
        parts = _merge_if_uniform([part.resample_to_frame() for part in parts])
    if len(parts) > 1:
        raise make_shape_error(
            get_name(first_ragged_step), [part.image.shape[1:] for part in parts]
        )
    return parts[0]


def flatten_steps(transform: Callable) -> list[Callable]:
    """Flatten nested `Compose` objects.

    Args:
        transform: A transform or a `Compose`.

    Returns:
        The steps in order. `OneOf` and other subclasses of `Compose` count as one step.
    """
    if type(transform) is Compose:
        return [step for child in transform.transforms for step in flatten_steps(child)]
    return [transform]


def get_name(transform: Any) -> str:
    """Name a callable for a message.

    Args:
        transform: A transform, loss or network, as a function, class or instance.

    Returns:
        The name of the function or class. For a container, it includes the names of the steps.
    """
    name = getattr(transform, "__name__", type(transform).__name__)
    if not isinstance(transform, Compose):
        return name
    steps = ", ".join(filter(None, map(get_name, transform.transforms)))
    return steps if type(transform) is Compose else f"{name}({steps})"


def make_shape_error(name: str, shapes: list[torch.Size]) -> InputError:
    """Make the error for a transform whose outputs cannot be stacked into a batch.

    Args:
        name: The transform's name.
        shapes: The shapes of its outputs, of which at least two differ.

    Returns:
        The error to raise.
    """
    first, second, *_ = dict.fromkeys(map(tuple, shapes))
    return InputError(
        f"{name} returns images of different shapes, such as {first} and {second}, which cannot "
        "form a batch. Follow it with ResizeWithPadOrCrop, or give a recipe for patches a `frame`."
    )


def call_transform(transform: Callable, image: MetaTensor) -> Any:
    """Call an array or dictionary transform on one image, without lazy resampling.

    Args:
        transform: A dictionary transform gets the image under the key "image".
        image: Shape (channels, [z,] y, x).

    Returns:
        The transformed image, or a list of images if the transform returns several samples.
    """
    call = partial(transform, lazy=False) if isinstance(transform, LazyTrait) else transform
    if not _takes_dictionary(transform):
        output = call(image)
        return output[0] if isinstance(transform, Affine) and isinstance(output, tuple) else output
    output = call({"image": image})
    return output["image"] if isinstance(output, Mapping) else [item["image"] for item in output]


def _takes_dictionary(transform: Callable) -> bool:
    if isinstance(transform, Compose):
        return any(map(_takes_dictionary, transform.transforms))
    return isinstance(transform, MapTransform)


@contextmanager
def _track_metadata() -> Iterator[None]:
    """Temporarily enable MONAI's metadata tracking, without which no affine is updated."""
    previous = get_track_meta()
    set_track_meta(True)
    try:
        yield
    finally:
        set_track_meta(previous)


def _split_batch(batch: Batch) -> list[Batch]:
    pairs = zip(batch.image.split(1), batch.spacing.cpu().split(1), strict=True)
    return [Batch(image, spacing, batch.frame) for image, spacing in pairs]


def _merge_if_uniform(parts: list[Batch]) -> list[Batch]:
    if len(parts) == 1 or len({(part.image.shape[1:], part.frame) for part in parts}) > 1:
        return [replace(part, spacing=part.spacing.to(part.image.device)) for part in parts]
    image = torch.cat([part.image for part in parts])
    spacing = torch.cat([part.spacing for part in parts]).to(image.device)
    return [Batch(image, spacing, parts[0].frame)]


def _apply_to_patch(transform: Callable, frame: Frame | None, patch: Batch) -> Batch:
    """Transform a batch of one. If its grid changes, it must be resampled to `frame` again."""
    if type(transform) in STOCHASTIC_CONTAINERS:
        for step in _sample_steps(transform):
            patch = _apply_to_patch(step, frame, patch)
        return patch

    is_spacing_known = patch.spacing.isfinite().all()
    if isinstance(transform, Spacing | Spacingd) and not is_spacing_known:
        raise InputError(
            f"{get_name(transform)} needs the images' spacing, which is unknown. Give patches "
            "their spacing (`spacing_mm` of from_arrays), or use Resize."
        )
    spacing = patch.spacing[0].nan_to_num(1.0).double().numpy()
    affine = torch.from_numpy(np.diag([*spacing, *[1.0] * (4 - len(spacing))]))
    metadata = {"original_channel_dim": 0, TRACKING_KEY: True}
    image = MetaTensor(patch.image[0], affine=affine, meta=metadata)
    output = _call_checked(transform, image)
    axes = _get_voxel_axes(transform, output, spacing)
    pixels = convert_to_tensor(output, track_meta=False)[None].to(patch.image)
    if pixels.shape == patch.image.shape and np.array_equal(axes, np.diag(spacing)):
        return Batch(pixels, patch.spacing, patch.frame)  # Fast path for intensity transforms.

    new_spacing = np.linalg.norm(axes, axis=0)
    is_same_grid = output.shape == image.shape and np.allclose(new_spacing, spacing, TOLERANCE)
    result = Batch(pixels, torch.from_numpy(new_spacing)[None].to(pixels), None)
    _, shear = polar(axes / new_spacing)
    if not np.allclose(shear, np.eye(len(spacing)), atol=TOLERANCE):
        # MONAI rotates in voxel coordinates, which shears a patch with anisotropic voxels.
        result = result.resample_to_frame(torch.from_numpy(np.linalg.inv(shear))[None].to(pixels))
    return Batch(
        result.image,
        result.spacing.cpu() if is_spacing_known else patch.spacing,
        patch.frame if is_same_grid else frame,
    )


def _sample_steps(container: Any) -> list[Callable]:
    """Sample the steps that a `OneOf`, `SomeOf` or `RandomOrder` applies to one patch."""
    selected: list[Callable] = []
    recorder = copy.copy(container)  # A shallow copy advances the container's random state.
    recorder.transforms = [
        lambda _, step=step: selected.extend(flatten_steps(step)) for step in container.transforms
    ]
    recorder(None)
    return selected


def _call_checked(transform: Callable, image: MetaTensor) -> Any:
    """Call `call_transform`, and raise `InputError` unless it returns one valid image."""
    name, shape = get_name(transform), tuple(image.shape)
    if isinstance(transform, type):
        raise InputError(f"{name} is a class. Pass an instance of it, as {name}(...).")
    if isinstance(transform, MapTransform) and "image" not in transform.keys:
        raise InputError(f'{name} has keys={transform.keys}. The patch is under the key "image".')
    try:
        output = call_transform(transform, image)
    except Exception as error:
        is_monai = type(transform).__module__.startswith("monai.")
        if not is_monai or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise  # A bug in the user's own transform keeps its traceback.
        raise InputError(
            f"{name} failed on an image of shape {shape} ({type(error).__name__}: {error}). A "
            f"transform gets one image with 1 channel axis and {len(shape) - 1} spatial axes, "
            'alone or under the key "image", and no label. Check its arguments.'
        ) from error
    if isinstance(output, list | tuple):
        if len(output) != 1:
            raise InputError(
                f"{name} returns {len(output)} samples for each patch, but a recipe's transform "
                "must return one. Use num_samples=1, or a transform such as RandSpatialCrop."
            )
        [output] = output
    if not isinstance(output, torch.Tensor | np.ndarray):
        raise InputError(f"{name} returns a {type(output).__name__}. It must return an image.")
    if output.ndim != len(shape) or 0 in output.shape:
        raise InputError(
            f"{name} turns an image of shape {shape} into shape {tuple(output.shape)}. It must "
            f"return a non-empty image with 1 channel axis and {len(shape) - 1} spatial axes."
        )
    if not convert_to_tensor(output, track_meta=False).isfinite().all():
        raise InputError(f"{name} returns NaN or infinite values. Check its arguments.")
    return output


def _get_voxel_axes(transform: Callable, output: Any, spacing: np.ndarray) -> np.ndarray:
    """Return a (dims, dims) matrix whose columns are the voxel axes of `output`, in mm."""
    dims, unchanged = len(spacing), np.diag(spacing)
    if isinstance(transform, Transposed):
        transform = transform.transform
    elif isinstance(transform, Spacingd):
        transform = transform.spacing_transform
    if isinstance(transform, Transpose):  # It does not update the affine.
        return unchanged[:, np.array(transform.indices or range(dims, -1, -1))[1:] - 1]
    if not isinstance(output, MetaTensor) or TRACKING_KEY not in output.meta:
        return unchanged
    if not getattr(transform, "_do_transform", True):
        return unchanged  # RandAffine records its previous matrix when it skips a patch.
    axes = output.affine[:dims, :dims].cpu().numpy()
    if isinstance(transform, Spacing) and transform.recompute_affine:
        return unchanged @ axes  # That option leaves an affine in voxels of the input.
    if isinstance(transform, Randomizable) and not isinstance(transform, Compose):
        # A random zoom or shear is the augmentation itself, so resampling must not undo it.
        rotation, _ = polar(axes / spacing[:, None])
        return unchanged @ rotation
    return axes
