from collections import OrderedDict

import numpy as np
import pytest
import torch
from monai.networks.layers import Conv, Pool
from notebook_code import load_definitions
from torch import nn

from lungbook import from_arrays, recipe
from lungbook.interpretability import attribution, receptive_fields, units
from lungbook.interpretability.receptive_fields import Layer, compute_empirical_field
from lungbook.models.alexnet import AlexNet
from lungbook.training.batch_loader import BatchLoader

notebook = load_definitions("visualization")


def make_box_network(dims):
    """Stack two box filters of size 3, the first with stride 2: a receptive field of 7."""
    convolution = {2: nn.Conv2d, 3: nn.Conv3d}[dims]
    layers = {
        "a": convolution(1, 1, 3, 2, 1, bias=False),
        "b": convolution(1, 1, 3, 1, 1, bias=False),
    }
    for layer in layers.values():
        nn.init.ones_(layer.weight)
    return nn.Sequential(OrderedDict(layers))


def make_square_image(dims, centre):
    image = torch.zeros(1, 1, *[20] * dims)
    image[(0, 0, *[slice(centre - 3, centre + 4)] * dims)] = 1
    return image


@pytest.mark.parametrize("dims", [2, 3])
def test_empirical_field_matches_known_kernel(dims):
    layer = Layer.from_network(make_box_network(dims), "b", make_square_image(dims, 8))
    assert (layer.stride, layer.start, layer.field) == (2, -3, 7)
    field = compute_empirical_field(
        layer, torch.cat([make_square_image(dims, 8), make_square_image(dims, 12)]), 0, 1
    )
    profile = np.array([0, 1, 1, 2, 1, 2, 1, 1, 0])
    assert np.array_equal(field, np.prod(np.meshgrid(*[profile] * dims), axis=0))
    assert receptive_fields.measure_field_width(field, fraction=1) == 7


def test_activation_region_is_centred_on_stimulus():
    layer, image = (
        Layer.from_network(make_box_network(2), "b", make_square_image(2, 8)),
        make_square_image(2, 12),
    )
    [region] = receptive_fields.compute_activation_regions(
        layer, image, 0, compute_empirical_field(layer, image, 0, 1)
    )
    assert np.argwhere(region).mean(0) == pytest.approx([12, 12])


def test_theoretical_field_matches_gradient_support():
    layer = Layer.from_network(AlexNet(2, 1 / 12), "conv5", make_square_image(2, 8))
    assert layer.field == 39
    image = torch.rand(64, 1, 80, 80, requires_grad=True)
    nn.Sequential(*list(layer.network)[:7]).eval()(image)[:, :, 9, 9].sum().backward()
    rows = image.grad.abs().sum((0, 1, 3)).nonzero().ravel().tolist()
    assert rows == list(range(layer.start + 36, layer.start + 36 + 39))


def test_upsampled_map_peaks_at_field_centre():
    maps = torch.zeros(1, 1, 8, 8)
    maps[0, 0, 2, 5] = 1
    upsampled = Layer.from_network(
        AlexNet(2, 1 / 12), "conv5", make_square_image(2, 8)
    ).upsample_maps(maps, 32)
    assert divmod(int(upsampled.argmax()), 32) == (3 + 4 * 2, 3 + 4 * 5)


def test_iou_matches_known_overlap():
    masks = np.zeros((4, 2, 20, 20), bool)
    masks[:, 0, 3:5, 3:5] = masks[:, 1, 4:6, 3:5] = True
    layer = Layer(nn.Sequential(nn.Identity()), "0", stride=1, start=0, field=1)
    intersection, union = units.count_overlaps(layer, torch.from_numpy(masks[:, :1]).float(), masks)
    best = [
        notebook.select_best_unit(intersection[..., k], union[..., k], np.arange(4)) for k in (0, 1)
    ]
    assert [units.estimate_iou(counts).value for counts in best] == pytest.approx([1, 1 / 3])
    assert units.estimate_iou_difference(*best).value == pytest.approx(2 / 3)


def test_resampled_mask_aligns_with_network_input():
    hu = np.full((2, 18, 18, 18), -900, np.int16)
    hu[:, 3:8, 9:15, 7:12] = 50
    patches = from_arrays(hu, [0, 1], spacing_mm=1.0)
    for name in ("alexnet_2d", "alexnet_3d"):
        alexnet_recipe = recipe(name, patches)
        image = torch.cat(list(BatchLoader.from_recipe(alexnet_recipe, patches)))[:, 0].numpy()
        masks = units.resample_masks(patches, hu > 0, alexnet_recipe)
        assert masks.any()
        assert np.array_equal(masks, image > (image.min() + image.max()) / 2)


def test_ablation_zeroes_only_selected_units():
    network = nn.Sequential(
        OrderedDict(a=nn.Conv2d(2, 2, 1, groups=2), f=nn.Flatten(), o=nn.Linear(2, 1))
    )
    for name, weight in network.named_parameters():
        nn.init.constant_(weight, float("weight" in name))
    images = torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)
    logits = notebook.compute_ablated_logits(
        network, Layer.from_network(network, "a", images), [images], [[], [0], [1]]
    )
    assert logits.ravel().tolist() == [7, 4, 3]


@pytest.mark.parametrize("dims", [2, 3])
def test_saliency_beats_centre_baseline_on_shifted_target(dims):
    layers = {
        "a": Conv["conv", dims](1, 1, 3, padding=1),
        "pool": Pool["adaptivemax", dims](1),
        "f": nn.Flatten(),
    }
    nn.init.ones_(layers["a"].weight)
    masks = np.zeros((20 if dims == 2 else 5, *[32] * dims), bool)
    masks[(slice(None), *[slice(15, 18)] * dims)] = True
    images = torch.from_numpy(np.where(masks, 1, attribution.BASELINE_INTENSITY)).float()[:, None]
    images, masks = notebook.translate_images(images, masks, 8, seed=0)
    assert np.array_equal(images[:, 0] == 1, masks)
    maps = attribution.compute_saliency(nn.Sequential(OrderedDict(layers)), "a", images)
    assert all(notebook.score_pointing_game(values, masks).all() for values in maps.values())
    assert (
        notebook.score_pointing_game(notebook.make_centre_baseline(masks.shape), masks).mean() < 0.5
    )
    assert not notebook.score_pointing_game(np.zeros(masks.shape), np.ones_like(masks)).any()
    assert notebook.compute_rank_correlation(
        maps["grad_cam"], -2 * maps["grad_cam"]
    ) == pytest.approx(1)


def test_ablation_without_errors_has_exact_bound_and_no_difference_interval():
    label = np.arange(10) % 2
    errors = notebook.compute_ablation_errors(np.tile(label * 1.0, (4, 1)), label, np.arange(10))
    assert errors["intact"].high > 0.25
    assert not errors["nodule_minus_random"].has_interval
