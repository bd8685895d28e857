"""MONAI's transforms in a recipe: the physical scale, and errors that name the transform."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as mt
from monai.data import MetaTensor, get_track_meta, set_track_meta
from torch import nn

import lungbook
from lungbook import InputError, Recipe, Schedule, fit
from lungbook.augment import Batch, Frame, RandTurn, Window
from lungbook.datasets.cohorts import make_phantom_cohort
from lungbook.models.compact import CentredNet
from lungbook.training.transforms import apply_transforms, get_name

FRAME = Frame(48, 0.5)
DIAMETER_MM = 10


def make_spheres(spacing, count=4, field_mm=30):
    """Synthetic patches, each with a sphere (in 2D, a disc) of `DIAMETER_MM` at its centre."""
    shape = np.round(field_mm / np.array(spacing)).astype(int)
    offsets_mm = (np.indices(shape).T - (shape - 1) / 2) * spacing
    depth_mm = DIAMETER_MM / 2 - np.linalg.norm(offsets_mm, axis=-1).T
    hu = -1000 + 1400 * np.clip(0.5 + depth_mm / 4, 0, 1)
    return lungbook.from_arrays(np.stack([hu] * count), np.arange(count) % 2, spacing_mm=spacing)


def measure_diameters(images, voxel_mm=FRAME.voxel_mm):
    """Each sphere's principal diameters in mm, from its second moments. Shape (n, dims)."""
    covariances = [np.cov(np.argwhere(image[0].numpy() > 0.5).T) for image in images]
    return 2 * voxel_mm * np.sqrt((images.ndim) * np.linalg.eigvalsh(covariances))


def make_recipe(dims=2, **changes):
    network = partial(CentredNet, dims, [2, 2])
    schedule = Schedule(steps=1, batch_size=4)
    return replace(Recipe(network=network, dims=dims, frame=FRAME, schedule=schedule), **changes)


def record_training_images(recipe, patches):
    images, network = [], recipe.network()
    network.register_forward_pre_hook(lambda _, inputs: images.append(inputs[0].cpu()))
    fit(replace(recipe, network=network), patches)
    return torch.cat(images)


def transform_spheres(steps, spacing, count=4):
    patches = make_spheres(spacing, count)
    batch = Batch(torch.tensor(patches.hu)[:, None], torch.tensor(patches.spacing), FRAME)
    return (
        apply_transforms(mt.Compose([Window(), *steps]).set_random_state(0), batch)
        .resample_to_frame()
        .image
    )


RESAMPLING = [
    [mt.Resize((24, 24))],
    [mt.Resize((20, 90))],
    [mt.Resize((24, 24), lazy=True)],
    [mt.Resized("image", (96, 96))],
    [mt.Spacing((1.5, 0.4))],
    [mt.Spacingd("image", (1.0, 1.0))],
    [mt.Spacingd("image", (1.0, 0.75), recompute_affine=True)],
    [mt.Zoom(1.5)],
    [mt.Zoom((0.5, 2), keep_size=False)],
    [mt.Affine(scale_params=(0.8, 1.3))],
    [mt.ResizeWithPadOrCrop((40, 80))],
    [mt.Spacing((1.0, 0.7)), mt.CenterSpatialCrop(24), mt.Resize((64, 40)), mt.Rotate90()],
    [mt.Resize((30, 90)), mt.Transpose((0, 2, 1))],
    [mt.OneOf([mt.Resize((24, 24)), mt.Compose([mt.Zoomd("image", 1.3), mt.Resize((80, 50))])])],
    [mt.CropForeground(margin=2), mt.Resize((32, 32))],
]


@pytest.mark.parametrize("steps", RESAMPLING, ids=lambda steps: get_name(mt.Compose(steps)))
def test_scale_is_preserved_in_training_scoring_and_after_loading(steps, tmp_path):
    patches, recipe = make_spheres((0.5, 0.5)), make_recipe(preprocess=[Window(), *steps])
    lungbook.save_model(fit(recipe, patches), tmp_path / "model")
    for images in (
        lungbook.load_model(tmp_path / "model").images(patches),
        record_training_images(recipe, patches),
        record_training_images(make_recipe(augment=steps), patches),
        record_training_images(make_recipe(augment=[RandTurn(180), *steps]), patches),
    ):
        assert images.shape == (4, 1, 48, 48)
        assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)


@given(st.tuples(*[st.integers(20, 60)] * 3))
def test_resize_preserves_scale_of_anisotropic_patches(size):
    images = transform_spheres([mt.Resize(size, mode="trilinear")], (2.0, 0.75, 0.75), count=1)
    assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)


@pytest.mark.parametrize(
    "transform",
    [
        mt.RandRotate90(prob=0.7, spatial_axes=(0, 2)),
        mt.RandRotate(0.5, 0.5, 0.5, prob=0.5),
        mt.RandAffine(prob=0.5, rotate_range=(0.5, 0.5, 0.5)),
        mt.RandAffined("image", prob=0.5, rotate_range=(0.5, 0.5, 0.5)),
    ],
    ids=get_name,
)
def test_rotation_of_anisotropic_patches_is_rigid_in_mm(transform):
    images = transform_spheres([transform], (1.5, 0.6, 0.6), count=6)
    assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)


@pytest.mark.parametrize(
    "transform",
    [
        mt.RandZoom(prob=1, min_zoom=1.5, max_zoom=1.5),
        mt.OneOf([mt.RandZoomd("image", prob=1, min_zoom=1.5, max_zoom=1.5, keep_size=False)]),
        mt.RandAffine(prob=1, scale_range=[(-1 / 3, -1 / 3)] * 2),
    ],
    ids=get_name,
)
def test_random_zoom_is_not_undone(transform):
    images = transform_spheres([transform], (0.5, 0.5))
    assert measure_diameters(images) == pytest.approx(1.5 * DIAMETER_MM, abs=0.5)


def test_scale_is_preserved_when_metadata_tracking_is_off():
    set_track_meta(False)
    try:
        images = transform_spheres([mt.Resize((24, 24))], (0.5, 0.5))
        assert not get_track_meta()
    finally:
        set_track_meta(True)
    assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)


def test_spacing_takes_patches_of_mixed_spacing():
    hu = np.stack([make_spheres((step, step), 1, 60 * step).hu[0] for step in (0.5, 0.8)])
    patches = lungbook.from_arrays(hu, [0, 1], spacing_mm=[[0.5, 0.5], [0.8, 0.8]])
    model = fit(make_recipe(preprocess=[mt.Spacing((1.0, 1.0)), Window()]), patches)
    assert measure_diameters(model.images(patches)) == pytest.approx(DIAMETER_MM, abs=0.5)


def test_crop_in_augment_preserves_scale_of_patches_without_spacing():
    patches = lungbook.from_arrays(make_spheres((0.5, 0.5), field_mm=24).hu, [0, 1, 0, 1])
    images = record_training_images(make_recipe(augment=[mt.CenterSpatialCrop(32)]), patches)
    assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)
    with pytest.raises(InputError, match="Spacing needs the images' spacing"):
        fit(make_recipe(preprocess=[mt.Spacing((1.0, 1.0))]), patches)


@pytest.mark.parametrize(
    "transform",
    [
        mt.CropForeground(),
        mt.CropForegroundd("image", "image"),
        mt.RandSpatialCrop(30, random_size=True, random_center=False),
        mt.RandSpatialCropSamples(50, num_samples=1, random_center=False),
        mt.RandSpatialCropSamplesd("image", 50, num_samples=1, random_center=False),
        mt.SomeOf([mt.CenterSpatialCrop(40), mt.BorderPadd("image", 3), RandTurn(90)]),
        mt.RandomOrder([mt.Flipd("image", 0), mt.DivisiblePad(16)]),
        mt.EnsureChannelFirst(),
        mt.ToNumpy(),
        lambda image: MetaTensor(image.as_tensor()),
    ],
    ids=get_name,
)
def test_shape_changing_transforms_train(transform):
    images = record_training_images(make_recipe(augment=[transform]), make_spheres((0.5, 0.5)))
    assert measure_diameters(images) == pytest.approx(DIAMETER_MM, abs=0.5)


@pytest.mark.parametrize("field", ["preprocess", "augment"])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (mt.RandSpatialCropSamples(8, 4), "RandSpatialCropSamples returns 4 samples"),
        (mt.RandSpatialCropSamplesd("image", 8, 2), "RandSpatialCropSamplesd returns 2 samples"),
        (mt.RandCropByPosNegLabel(8), "RandCropByPosNegLabel failed"),
        (mt.Flipd(["image", "label"], 0), "Flipd failed.*label"),
        (mt.Flipd("img", 0, allow_missing_keys=True), "Flipd has keys.*img"),
        (mt.OneOf([mt.Flip(2)]), r"Flip failed on an image of shape \(1, 60, 60\)"),
        (mt.Resize((8, 8, 8)), r"Resize turns .* into shape \(1, 8, 8, 8\)"),
        (mt.SqueezeDim(0), "SqueezeDim turns"),
        (mt.CropForeground(lambda image: image > 1e4), "CropForeground turns.*non-empty"),
        (mt.ShiftIntensity(np.nan), "ShiftIntensity returns NaN"),
        (mt.RepeatChannel(3), "one input channel.*RepeatChannel"),
        (mt.RandFlip, "RandFlip is a class"),
    ],
)
def test_unusable_transform_is_named(field, transform, message):
    with pytest.raises(InputError, match=message):
        fit(make_recipe(**{field: [transform]}), make_spheres((0.5, 0.5)))


def test_ragged_shapes_without_frame_are_named():
    recipe = make_recipe(frame=None, augment=[mt.RandSpatialCrop(8, random_size=True), mt.Flip(0)])
    with pytest.raises(InputError, match="RandSpatialCrop returns images of different shapes"):
        fit(recipe, make_spheres((0.5, 0.5)))


def test_ragged_whole_scans_are_named():
    cohort = make_phantom_cohort((4, 0, 0))
    network = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(1, 1))
    crop = mt.RandSpatialCrop(8, random_size=True)
    with pytest.raises(InputError, match="RandSpatialCrop returns images of different shapes"):
        fit(make_recipe(3, network=network, frame=None, preprocess=[crop]), cohort)


def test_bug_in_custom_transform_keeps_its_exception():
    with pytest.raises(ZeroDivisionError):
        fit(make_recipe(augment=[lambda image: 1 / 0]), make_spheres((0.5, 0.5)))
