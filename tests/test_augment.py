import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Flip, Flipd, OneOf

from lungbook.augment import Batch, Frame, RandPepper, RandTurn, Window
from lungbook.training.transforms import apply_transforms


def make_batch(image, spacing, frame):
    return Batch(image[:, None].float(), torch.tensor([spacing] * len(image)), frame)


def make_radial_batch(count):
    """Make anisotropic patches whose values are the distance from the centre in mm."""
    spacing, shape = np.array([2.0, 0.5, 0.5]), np.array([21, 81, 81])
    offsets = (np.indices(shape).T - (shape - 1) / 2) * spacing
    radius = torch.tensor(np.linalg.norm(offsets, axis=-1).T).expand(count, -1, -1, -1)
    return make_batch(radius, spacing.astype("f4").tolist(), Frame(8, 2.0))


def test_window_maps_hu_to_unit_range():
    hu = torch.tensor([[[-3024, -1000, -300, 400, 3000]]])
    assert Window()(make_batch(hu, [1.0, 1.0], None)).image.flatten().tolist() == [0, 0, 0.5, 1, 1]


@pytest.mark.parametrize("axis", range(3))
def test_resampling_to_frame_uses_each_axis_spacing(axis):
    spacing, shape = [2.5, 0.5, 0.75], (10, 40, 30)
    millimetres = (np.indices(shape)[axis] - (shape[axis] - 1) / 2) * spacing[axis]
    resampled = make_batch(
        torch.tensor(millimetres[None]), spacing, Frame(8, 2.0)
    ).resample_to_frame()
    assert resampled.image[0, 0].numpy() == pytest.approx(
        np.indices((8, 8, 8))[axis] * 2 - 7, abs=1e-4
    )


def test_patch_without_spacing_is_resized_to_frame():
    image = torch.rand(1, 16, 16)
    resampled = make_batch(image, [np.nan, np.nan], Frame(16, 0.3)).resample_to_frame()
    torch.testing.assert_close(resampled.image[:, 0], image)


def test_rotation_is_rigid_with_anisotropic_spacing():
    data = make_radial_batch(5)
    rotated = RandTurn(180, mirror=True)(data).image
    torch.testing.assert_close(rotated, data.resample_to_frame().image, atol=0.3, rtol=0)


def test_rotation_angles_are_independent_and_bounded():
    torch.manual_seed(0)
    ramp = torch.arange(41.0).expand(200, 41, 41)
    image = RandTurn(45)(make_batch(ramp, [1.0, 1.0], Frame(3))).image[:, 0]
    angle = torch.atan2(image[:, 2, 1] - image[:, 0, 1], image[:, 1, 2] - image[:, 1, 0]).rad2deg()
    assert -45 <= angle.min() < -40
    assert 40 < angle.max() <= 45


def test_pepper_noise_zeroes_expected_fraction():
    torch.manual_seed(0)
    image = RandPepper(0.05)(make_batch(torch.ones(20, 32, 32), [1.0, 1.0], None)).image
    assert 1 - image.mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize(
    "transform",
    [
        Flip(0),
        OneOf([Compose([Flipd("image", 0), RandPepper(0)])]),
        Flipd("image", 0),
        OneOf([Flip(0), Flip(0)]),
    ],
)
def test_monai_transforms_compose_with_batch_transforms(transform):
    hu = torch.rand(3, 8, 8) * 1400 - 1000
    result = apply_transforms(Compose([Window(), transform]), make_batch(hu, [1.0, 1.0], None))
    torch.testing.assert_close(result.image[:, 0], (hu.flip(1) + 1000) / 1400)


@pytest.mark.parametrize("container", [np.array, torch.tensor, MetaTensor])
def test_batch_transform_accepts_single_image(container):
    hu = container([[[-1000, -300], [400, 3000]]])
    windowed = Compose([Window()])(hu)
    assert type(windowed) is type(hu)
    assert windowed.tolist() == [[[0, 0.5], [1, 1]]]
    assert Window()({"image": hu, "label": 1})["image"].tolist() == windowed.tolist()


def test_monai_random_state_seeds_batch_transforms():
    image, pipeline = torch.rand(1, 9, 12), Compose([RandTurn(90), RandPepper(0.1)])
    first, second = (pipeline.set_random_state(3)(image) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, pipeline(image))


def test_rotation_inside_one_of_is_rigid():
    data = make_radial_batch(1)
    rotated = apply_transforms(OneOf([RandTurn(180), RandTurn(90)]).set_random_state(0), data)
    assert not torch.equal(rotated.image, data.image)
    torch.testing.assert_close(
        rotated.resample_to_frame().image, data.resample_to_frame().image, atol=0.5, rtol=0
    )
