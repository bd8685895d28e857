"""Which training steps may be captured in a CUDA graph. The decision needs no GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import make_discs
from monai.losses import DiceCELoss, DiceLoss, FocalLoss
from monai.networks.nets import Classifier
from monai.transforms import RandFlip
from torch import nn

import lungbook
from lungbook import Hardware, Recipe, Schedule, fit
from lungbook.adaptation.shifts import Shift
from lungbook.augment import Frame, RandDegrade, RandPepper, RandScanner, RandTurn, Window
from lungbook.models.compact import CompactNet
from lungbook.models.fast.graphs import is_capturable_network
from lungbook.models.pretrained import PretrainedResNet
from lungbook.training import fitting, presets, scan_presets
from lungbook.training.trainer import History

PATCHES = make_discs(2, dims=3)
RECIPE = Recipe(
    network=partial(CompactNet, 3, [2, 2]),
    dims=3,
    frame=Frame(16),
    schedule=Schedule(steps=1, batch_size=2),
)


@pytest.fixture
def get_train_options(monkeypatch):
    """Map changes of `RECIPE` to the options that `fit` passes to the training loop."""

    def get_options(**changes):
        options = {}
        monkeypatch.setattr(
            fitting, "train_network", lambda _, **kw: options.update(kw) or History()
        )
        fit(replace(RECIPE, **changes), PATCHES, hardware=Hardware("cpu", False, 1))
        return options

    return get_options


@pytest.mark.parametrize(
    "loss",
    [
        FocalLoss(alpha=0.25),
        FocalLoss(weight=[1.0, 2.0]),
        DiceLoss(softmax=True, weight=[1.0, 2.0]),
        nn.CrossEntropyLoss(),
        lambda logits, label: ((logits - label) ** 2).mean(),
    ],
)
def test_only_package_losses_are_captured(loss, get_train_options):
    assert get_train_options()["capturable"]
    assert not get_train_options(loss=loss)["capturable"]


@pytest.mark.parametrize(
    "modify",
    [
        lambda network: network.head.append(nn.BatchNorm1d(1, momentum=None)),
        lambda network: network.head.append(nn.RReLU()),
        lambda network: network.head.register_forward_hook(lambda *_: None),
        lambda network: network.head.register_full_backward_hook(lambda *_: None),
        lambda network: network.head[1].weight.register_hook(lambda gradient: gradient),
        lambda network: setattr(network.head, "forward", lambda features: features[:, :1]),
    ],
)
def test_modified_network_is_not_captured(modify, get_train_options):
    network = RECIPE.network()
    modify(network)
    assert not get_train_options(network=lambda: network)["capturable"]


def test_monai_network_is_not_captured(get_train_options):
    network = partial(Classifier, (1, 16, 16, 16), 2, (2, 2), (2, 2))
    assert not get_train_options(network=network)["capturable"]


@pytest.mark.parametrize("transform", [RandFlip(), Shift("denoised", 3)])
def test_synchronising_transform_runs_outside_the_graph(transform, get_train_options):
    assert not get_train_options(augment=[RandTurn(9), transform])["key"].transform_in_loss


@pytest.mark.parametrize("name", [*presets.NAMES, *scan_presets.NAMES, "imagenet"])
def test_builtin_networks_are_captured_and_read_no_values(name):
    """A tensor on the meta device has no values, so `.item()` or `if tensor:` raises."""
    if name == "imagenet":
        network, shape = PretrainedResNet(None), (32, 32)
    else:
        recipe = lungbook.recipe(name, PATCHES, "smoke")
        network, shape = recipe.network(), (32,) * recipe.dims if recipe.frame else (12, 32, 32)
    assert is_capturable_network(network)
    assert network.to("meta")(torch.empty(2, 1, *shape, device="meta")).shape == (2, 1)


def test_captured_transforms_and_losses_read_no_values(get_train_options):
    augment = [RandScanner(Window()), RandDegrade(), RandTurn(9, mirror=True), RandPepper(0.1)]
    options = get_train_options(augment=augment)
    assert options["key"].transform_in_loss
    image = torch.empty(2, 1, 16, 16, 16, device="meta")
    spacing, label = image.new_empty(2, 3), image.new_empty(2)
    assert options["loss"](RECIPE.network().to("meta"), image, spacing, label).shape == ()
    assert DiceCELoss(sigmoid=True)(image, image).shape == ()  # As `fit_outliner` configures it.
