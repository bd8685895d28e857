from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from notebook_code import load_definitions
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

from lungbook import from_arrays, recipe
from lungbook.ct.blobness import apply_gaussian_blur, compute_blobness
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.synthetic import nodules as phantoms
from lungbook.datasets.synthetic.shapes import Grid
from lungbook.models.alexnet import AlexNet
from lungbook.models.compact import CompactNet
from lungbook.models.convlstm import ConvLSTMNet
from lungbook.models.mil import CNN3D, MIL
from lungbook.models.resnet import ResNet50
from lungbook.screening import radial
from lungbook.screening.baselines import (
    compute_central_blobness,
    compute_central_mean,
    fit_threshold,
)
from lungbook.screening.radial import compute_sphericity
from lungbook.training import presets


@pytest.fixture(scope="module")
def sphere_and_tube():
    grid, reach = Grid(33), np.array([40.0, 0, 0])
    solids = [grid.render_sphere(np.array([0, 1.0, 1]), 4), grid.render_tube(-reach, reach, 4)]
    hu = np.stack(solids).reshape(2, *grid.shape) * 900 - 850
    index = pd.DataFrame({"patient": "a", "label": [1, 0], "spacing_xy": 1, "spacing_z": 1})
    return PatchSet.of(hu, index, Origin("solids", synthetic=True))


def test_sphericity_separates_sphere_from_tube_only_in_3d(sphere_and_tube):
    sphere, tube = compute_sphericity(sphere_and_tube)
    assert sphere > 0.9
    assert tube < 0.6
    assert min(compute_sphericity(sphere_and_tube.plane("axial"))) > 0.9
    assert list(compute_sphericity(sphere_and_tube, air_hu=200)) == [0, 0]


def test_blobness_separates_sphere_from_tube(sphere_and_tube):
    sphere, tube = np.expm1(compute_central_blobness(sphere_and_tube))
    assert sphere > 200
    assert tube < 1


def test_blobness_of_a_known_hessian():
    z, y, x = torch.meshgrid(*[torch.arange(-2.0, 3)] * 3, indexing="ij")
    paraboloid = -(2 * z**2 + 3 * y**2 + 3 * x**2 + 2 * x * y) / 2  # Curvatures 2, 2 and 4.
    assert compute_blobness(paraboloid, torch.tensor([[2, 2, 2]]), sigma=3).item() == pytest.approx(
        9 * 4 / 4
    )


def test_gaussian_blur_matches_scipy():
    image = torch.rand(2, 9, 12, 7)
    expected = gaussian_filter(image.numpy(), (0, 2, 2, 2), mode="nearest")
    assert apply_gaussian_blur(image, 2, 3).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_threshold_separates_classes_of_either_sign(discs, sign):
    model = fit_threshold(lambda patches: sign * (patches.label * 10 + patches.rows % 3.0), discs)
    assert model.threshold == sign * 6
    assert list(model(discs) > 0.5) == list(discs.label == 1)


def test_air_threshold_selection_supports_faint_nodules():
    faint = phantoms.make_spheres_and_tubes([(8, 8), (4, 60)], each=4)
    faint = PatchSet.of((-900 + (faint.hu + 900) * 0.45).astype("f4"), faint.index, faint.origin)
    assert not radial.compute_sphericity(faint, -200).any()
    assert list(
        radial.fit_radial_classifier(faint, radial.select_air_threshold(faint))(faint) >= 0.5
    ) == list(faint.label)


@pytest.mark.parametrize(("side", "field"), [(18, 18), (32, 32), (50, 32)])
def test_presets_fit_patch_size_and_share_training_budget(side, field):
    patches = from_arrays(np.full((4, side, side, side), -900), [0, 1] * 2, spacing_mm=1.0)
    recipes = {name: recipe(name, patches) for name in presets.NAMES}
    assert {preset.frame.size * preset.frame.voxel_mm for preset in recipes.values()} == {field}
    assert len({recipes[name].schedule for name in presets.QUICK_WIDTHS}) == 1
    recipe_3d, recipe_2d = recipes["recommended"], recipes["compact_2d"]
    weights = [
        sum(w.numel() for w in preset.network().parameters()) for preset in (recipe_3d, recipe_2d)
    ]
    assert recipe_2d.schedule == recipe_3d.schedule
    assert weights[0] == pytest.approx(weights[1], rel=0.02)


def test_each_ablation_step_changes_one_field():
    patches = from_arrays(np.full((4, 18, 18, 18), -900), [0, 1] * 2, spacing_mm=1.0)
    start, end = recipe("resnet_3d", patches), recipe("recommended", patches)
    ablation_steps = load_definitions("comparison").make_ablation_steps(start, end)
    assert list(ablation_steps) == [
        "augmentation",
        "views",
        "resolution",
        "architecture",
        "training",
    ]
    for lower, upper in pairwise([start, *ablation_steps.values()]):
        changed = {part for part, value in vars(upper).items() if value != vars(lower)[part]}
        assert len(changed - {"name"}) == 1
    assert replace(ablation_steps["training"], preprocess=end.preprocess) == end


def test_channel_counts_match_paper():
    alexnet = AlexNet(3)
    widths = [getattr(alexnet, f"conv{number}").conv.out_channels for number in range(1, 6)]
    assert widths == [96, 256, 384, 384, 256]
    resnet = ResNet50(2)
    assert resnet.features(torch.rand(2, 1, 32, 32)).shape == (2, 512)
    assert resnet.features.conv1.out_channels == 32
    stages = [getattr(resnet.features, f"layer{number}") for number in range(1, 5)]
    stage_sizes = [(len(s), s[-1].conv2.out_channels, s[-1].conv3.out_channels) for s in stages]
    assert stage_sizes == [(3, 32, 64), (4, 48, 128), (6, 64, 256), (3, 128, 512)]
    named = resnet.named_modules()
    assert sum("conv" in name.rpartition(".")[2] for name, _ in named) == 49


@pytest.mark.parametrize(
    ("make_network", "shape"),
    [
        (lambda: AlexNet(2, 0.1), (20, 44)),
        (lambda: ResNet50(3, 0.25), (12, 20, 28)),
        (lambda: CompactNet(3, (4, 4)), (10, 16, 22)),
        (lambda: ConvLSTMNet((3, 16, 32), 2), (3, 16, 32)),
        (lambda: MIL("product", (3, 32, 16), 2), (3, 32, 16)),
        (lambda: CNN3D((3, 32, 16), 2), (3, 32, 16)),
    ],
)
def test_networks_support_hooks_double_backward_and_unequal_sides(make_network, shape):
    torch.manual_seed(0)
    network, called = make_network(), set()
    parametrised_layers = [
        layer for layer in network.modules() if list(layer.parameters(recurse=False))
    ]
    for layer in parametrised_layers:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    image = torch.randn(3, 1, *shape, requires_grad=True)
    logits = network(image)
    [gradient] = torch.autograd.grad(logits.square().sum(), image, create_graph=True)
    gradient.square().sum().backward()
    assert logits.shape == (3, 1)
    assert called == set(parametrised_layers)
    assert parametrised_layers[0].weight.grad.abs().sum() > 0


def test_phantoms_are_reproducible_and_match_real_baseline_auc():
    patches = phantoms.make_phantoms(40)
    assert np.array_equal(patches.hu[:20], phantoms.make_phantoms(2).hu)
    assert not np.array_equal(patches.hu[:20], phantoms.make_phantoms(2, seed=1).hu)
    assert set(patches.index["kind"]) == {
        *phantoms.NODULE_PROBABILITIES,
        *phantoms.NON_NODULE_PROBABILITIES,
    }
    # As on real 3D candidates.
    assert roc_auc_score(patches.label, compute_central_mean(patches)) == pytest.approx(
        0.86, abs=0.05
    )
    assert roc_auc_score(patches.label, compute_central_blobness(patches)) == pytest.approx(
        0.92, abs=0.04
    )
    has_nodule = (phantoms.make_phantom_masks(40) == phantoms.TISSUES.index("nodule")).any(
        (1, 2, 3)
    )
    assert list(has_nodule) == list(patches.label == 1)
