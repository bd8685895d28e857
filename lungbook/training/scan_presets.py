"""The built-in recipes for emphysema, which take whole scans with one label each."""

from collections.abc import Callable, Sequence
from functools import partial

from monai.transforms import BorderPad, Compose, RandFlip, RandScaleIntensity, RandSpatialCrop
from torch import nn

from lungbook.augment import Darkness
from lungbook.data.cohort import SHAPE
from lungbook.models.convlstm import ConvLSTMNet, ShuffledConvLSTMNet
from lungbook.models.mil import CNN3D, MIL
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import Schedule

PAPER_MODELS = ("mil_max", "mil_mean", "mil_product", "cnn_3d", "conv_lstm")
ABLATIONS = ("conv_lstm_one_way", "conv_lstm_shuffled")
NAMES = (*PAPER_MODELS, "mil_attention", *ABLATIONS)


def make_scan_recipe(name: str, scan_count: int, profile: str) -> Recipe:
    """Make a built-in recipe for whole scans.

    Args:
        name: One of `NAMES`.
        scan_count: The size of the training set, which sets the number of steps.
        profile: "smoke", "quick", or "paper" for the published network and input size.

    Returns:
        The recipe.
    """
    is_full_size = profile == "paper"
    shape = SHAPE if is_full_size else (12, 32, 32)
    schedules = {
        "smoke": Schedule(steps=2, batch_size=2),
        "quick": Schedule(steps=min(max(250, scan_count), 2000), batch_size=8, learning_rate=3e-3),
        "paper": Schedule(steps=50 * scan_count // 4, batch_size=4, learning_rate=5e-4),
    }
    return Recipe(
        name=name,
        network=_make_network_factory(name, shape, is_full_size),
        dims=3,
        frame=None,
        # Map healthy lung to 0 before downsampling, or averaging would hide small lesions.
        preprocess=Compose([Darkness(shape, high=-700 if is_full_size else -880)]),
        augment=make_augmentation(shape),
        schedule=schedules[profile],
    )


def make_augmentation(shape: Sequence[int]) -> Compose:
    """Make the augmentation for whole scans.

    Args:
        shape: The preprocessed scans' (slices, rows, columns).

    Returns:
        A random left-right flip, in-plane shift and intensity scaling.
    """
    max_shift = shape[-1] // 16
    return Compose(
        [
            RandFlip(prob=0.5, spatial_axis=2),
            BorderPad([0, max_shift, max_shift]),
            RandSpatialCrop(tuple(shape)),
            RandScaleIntensity(0.1, prob=1.0),
        ]
    )


def _make_network_factory(
    name: str, shape: tuple[int, int, int], is_full_size: bool
) -> Callable[[], nn.Module]:
    if name.startswith("mil_"):
        return partial(
            MIL, name.removeprefix("mil_"), shape, 64 if is_full_size else 8, skip_blank=True
        )
    if name == "cnn_3d":
        return partial(CNN3D, shape, 36 if is_full_size else 8)
    width = 32 if is_full_size else 8
    if name == "conv_lstm_one_way":
        return partial(ConvLSTMNet, shape, width, descending=[False] * 4)
    if name == "conv_lstm_shuffled":
        return partial(ShuffledConvLSTMNet, shape, width)
    return partial(ConvLSTMNet, shape, width)
