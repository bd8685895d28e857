"""The built-in recipes for each profile. Chapters that use the same one share its cache entry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from monai.transforms import Compose
from torch import nn

from lungbook.augment import Frame, RandPepper, RandTurn
from lungbook.data.arrays import Cases, as_cases
from lungbook.data.cohort import Cohort
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.models.alexnet import AlexNet
from lungbook.models.compact import CentredNet, CompactNet
from lungbook.models.imagenet import fetch_imagenet_weights
from lungbook.models.pretrained import PretrainedResNet
from lungbook.models.resnet import ResNet50
from lungbook.training import scan_presets
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import Schedule
from lungbook.utils.choices import PROFILES, check_choice

NAMES = ("alexnet_2d", "resnet_2d", "alexnet_3d", "resnet_3d", "compact_2d", "recommended")
QUICK_WIDTHS = {"alexnet_2d": 1 / 6, "alexnet_3d": 1 / 12, "resnet_2d": 1, "resnet_3d": 1}
FIELD_MM = 32.0
SMALL_PATCH_MM = 24.0
"""Patches with a smaller extent than this are used whole, instead of a field of `FIELD_MM`."""
SMOKE_SCHEDULE = Schedule(steps=3, batch_size=8)


def recipe(
    name: str,
    training: Cases | tuple,
    profile: str = "quick",
    *,
    plane: str = "sagittal",
    pretrained: bool = True,
) -> Recipe:
    """Make a built-in recipe, with a number of steps that suits the size of `training`.

    Args:
        name: `recommended`, `compact_2d`, or the paper's `alexnet_2d`, `alexnet_3d`, `resnet_2d`
            or `resnet_3d`. For whole scans: `conv_lstm`, `cnn_3d`, `mil_max`, `mil_mean`,
            `mil_product` or `mil_attention`.
        training: A patch set, a cohort, or `(images, labels)`.
        profile: `smoke`, `quick` or `paper`, which sets the network's size and the steps.
        plane: The slice of a 3D patch that a 2D network takes.
        pretrained: On 2D patches, initialise `recommended` with ImageNet weights. An error is
            raised if they cannot be downloaded.

    Returns:
        A `Recipe` for `fit`, with one output per class if there are more than two.

    Example:
        >>> import lungbook
        >>> hu = np.random.default_rng(0).normal(-800, 100, (8, 32, 32))
        >>> recipe = lungbook.recipe("resnet_2d", (hu, [0, 1] * 4))
        >>> recipe.frame, recipe.schedule.steps
        (Frame(size=32, voxel_mm=1.0), 600)
    """
    check_choice("model", name, NAMES + scan_presets.NAMES)
    check_choice("profile", profile, PROFILES)
    cases = as_cases(training)
    if name in scan_presets.NAMES:
        preset = scan_presets.make_scan_recipe(name, len(cases), profile)
        preset = replace(preset, lungs_only=isinstance(cases, Cohort))
    elif isinstance(cases, Cohort):
        raise InputError(f"{name} takes patches, got whole scans. Use conv_lstm or mil_max.")
    else:
        preset = replace(_make_patch_recipe(name, cases, profile, pretrained), plane=plane)
    class_count = len(cases.origin.classes)
    if class_count > 2:
        factory: Callable[..., nn.Module] = preset.network
        return replace(preset, network=partial(factory, outputs=class_count))
    return preset


def _make_patch_recipe(name: str, training: PatchSet, profile: str, pretrained: bool) -> Recipe:
    is_full_size = profile == "paper"
    if name == "compact_2d":
        preset = _make_compact_2d_recipe(training, is_full_size)
    elif name != "recommended":
        preset = _make_paper_recipe(name, training, is_full_size)
    elif training.dims == 2 and pretrained and profile != "smoke":
        preset = _make_pretrained_recipe(len(training), is_full_size)
    else:
        preset = _make_scratch_recipe(training.dims, training, is_full_size)
    schedule = SMOKE_SCHEDULE if profile == "smoke" else preset.schedule
    return replace(preset, name=name, schedule=schedule)


def get_field_mm(patches: PatchSet) -> float:
    """Return the field of view that networks use for a patch set.

    Args:
        patches: The patches, with or without a spacing.

    Returns:
        The side length in mm: 32, or the median extent of the patches if that is under 24.
    """
    extent = np.median((patches.spacing * patches.shape).max(1))  # NaN if there is no spacing.
    return float(extent) if extent < SMALL_PATCH_MM else FIELD_MM


def make_compact_recipe(training: PatchSet, profile: str = "quick") -> Recipe:
    """Make a cheaper `recommended`, for training one network per site or fold.

    Args:
        training: The training patches.
        profile: "smoke", "quick" or "paper".

    Returns:
        A recipe without pretraining. Except at "paper", it has fewer steps and views.
    """
    preset = replace(recipe("recommended", training, profile, pretrained=False), name="compact")
    if profile == "paper":
        return preset
    if training.dims == 3:
        return replace(_limit_steps(preset, 1500), views=2)
    return replace(_limit_steps(preset, 3000), frame=Frame(32, 1.05), views=4)


def make_label_check_recipes(
    training: PatchSet, profile: str = "quick", *, pretrained: bool = True
) -> list[Recipe]:
    """Make the recipes that are cross-validated to find label errors.

    Args:
        training: The training patches.
        profile: "smoke", "quick" or "paper".
        pretrained: On 2D patches, initialise the second network with ImageNet weights.

    Returns:
        Two recipes, with fewer steps at "quick". They are the same for 3D patches.
    """
    compact = make_compact_recipe(training, profile)
    if training.dims == 3:
        return [_limit_steps(compact, 600) if profile == "quick" else compact] * 2
    recommended = recipe("recommended", training, profile, pretrained=pretrained)
    recommended = replace(recommended, frame=Frame(48, 0.7), views=4)
    if profile != "quick":
        return [compact, recommended]
    return [_limit_steps(compact, 2500), _limit_steps(recommended, 700)]


def make_light_recipe(training: PatchSet, profile: str = "quick") -> Recipe:
    """Make a recipe that trains in seconds, for experiments that need dozens of networks.

    Args:
        training: The training patches.
        profile: "smoke", "quick" or "paper".

    Returns:
        A recipe with a small network and a coarse frame.
    """
    network: Callable[[], nn.Module]
    if training.dims == 2:
        network, frame = partial(CompactNet, 2, (16, 32, 64)), Frame(24, 1.3)
        min_steps, batch_size = 150, 32
    else:
        network, frame = partial(CentredNet, 3, (16, 32, 48)), Frame(16, 1.125)
        min_steps, batch_size = 300, 16
    schedule = _make_schedule(
        len(training),
        epochs=40 if profile == "paper" else 6,
        step_range=(min_steps, 4000),
        batch_size=batch_size,
        learning_rate=5e-3,
        weight_decay=0.05,
    )
    return Recipe(
        name="light",
        network=network,
        dims=training.dims,
        frame=frame,
        schedule=SMOKE_SCHEDULE if profile == "smoke" else schedule,
        augment=make_rotation_augmentation(),
        views=2,
    )


def _limit_steps(preset: Recipe, steps: int) -> Recipe:
    schedule = replace(preset.schedule, steps=min(steps, preset.schedule.steps))
    return replace(preset, schedule=schedule)


def _make_schedule(
    size: int, *, epochs: int, step_range: tuple[int, int], batch_size: int = 32, **rates: float
) -> Schedule:
    """Make a schedule of `epochs` passes over `size` cases, with steps clipped to `step_range`."""
    step_count = min(max(epochs * size // batch_size, step_range[0]), step_range[1])
    return Schedule(steps=step_count, batch_size=batch_size, **rates)


def _make_paper_recipe(name: str, training: PatchSet, is_full_size: bool) -> Recipe:
    """Make one of the paper's four recipes. All have the same schedule and 32 voxels per side."""
    dims = int(name[-2])
    network_class = AlexNet if name.startswith("alexnet") else ResNet50
    if is_full_size:
        schedule = _make_schedule(len(training), epochs=30, step_range=(1000, 20_000))
    else:  # With little compute, many small batches train better than few large ones.
        schedule = _make_schedule(
            len(training), epochs=8, step_range=(600, 2000), batch_size=16, learning_rate=2e-3
        )
    return Recipe(
        network=partial(network_class, dims, 1 if is_full_size else QUICK_WIDTHS[name]),
        dims=dims,
        frame=Frame(32, get_field_mm(training) / 32),
        schedule=schedule,
        augment=Compose([RandTurn({2: 90, 3: 45}[dims]), RandPepper(0.05)]),
    )


def make_rotation_augmentation() -> Compose:
    """Make the augmentation of `recommended`.

    Returns:
        A random rotation and reflection, with a zoom of up to about 15% and a shift of up to 1 mm.
    """
    return Compose([RandTurn(180, mirror=True, zoom=0.15, shift_mm=1.0)])


def _get_channels(dims: int, is_full_size: bool) -> list[int]:
    return [width * (1 + is_full_size) for width in {2: (16, 32, 64, 96), 3: (16, 32, 64)}[dims]]


def _make_scratch_recipe(dims: int, training: PatchSet, is_full_size: bool) -> Recipe:
    field_mm = get_field_mm(training)
    if dims == 2:
        network_class, frame = CompactNet, Frame(48, 0.7 * field_mm / FIELD_MM)
        epochs, max_steps = 40, 8000
    elif field_mm < SMALL_PATCH_MM:
        network_class, frame, epochs, max_steps = CentredNet, Frame(16, field_mm / 16), 24, 8000
    else:
        network_class, frame, epochs, max_steps = CompactNet, Frame(), 17, 6000
    batch_size, learning_rate = {2: (32, 4e-3), 3: (16, 3e-3)}[dims]
    return Recipe(
        network=partial(network_class, dims, _get_channels(dims, is_full_size)),
        dims=dims,
        frame=frame,
        schedule=_make_schedule(
            len(training),
            epochs=100 if is_full_size else epochs,
            step_range=(600, 20_000 if is_full_size else max_steps),
            batch_size=batch_size,
            learning_rate=learning_rate,
            weight_decay=0.05,
        ),
        augment=make_rotation_augmentation(),
        views=4 if network_class is CompactNet and dims == 3 else 8,
    )


def _make_compact_2d_recipe(training: PatchSet, is_full_size: bool) -> Recipe:
    """Make the 3D `recommended` in 2D, widened by sqrt(3) to keep its parameter count."""
    widths = [round(width * 3**0.5) for width in _get_channels(3, is_full_size)]
    recipe_3d = _make_scratch_recipe(3, training, is_full_size)
    return replace(recipe_3d, network=partial(CentredNet, 2, widths), dims=2)


def _make_pretrained_recipe(size: int, is_full_size: bool) -> Recipe:
    epochs, max_steps = (20, 10_000) if is_full_size else (13, 3000)
    schedule = _make_schedule(size, epochs=epochs, step_range=(200, max_steps), weight_decay=0.05)
    return Recipe(
        network=partial(PretrainedResNet, fetch_imagenet_weights()),
        dims=2,
        frame=Frame(96, 0.36) if is_full_size else Frame(64, 0.55),
        schedule=schedule,
        augment=make_rotation_augmentation(),
        views=8,
    )
