"""A saved classifier restores its transforms and loss, or requires them as arguments."""

import json
import pydoc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import make_discs
from monai import losses
from monai import transforms as mt
from safetensors import safe_open
from torch import nn

import lungbook
from lungbook import InputError, PatchSet, Recipe, Schedule, fit, load_model, save_model
from lungbook.adaptation import adaptation
from lungbook.augment import Darkness, Frame, RandDegrade, RandScanner, RandTurn, Window
from lungbook.datasets.cohorts import make_phantom_cohort
from lungbook.models.compact import CompactNet
from lungbook.training import lineage, migration, presets, scan_presets
from lungbook.training.specs import from_spec, to_spec
from lungbook.training.transforms import call_transform, get_name

DISCS = make_discs(8)
RECIPE = Recipe(
    network=partial(CompactNet, 2, [2, 2]),
    dims=2,
    frame=Frame(16),
    schedule=Schedule(steps=3, batch_size=4),
)
RESIZED = Path(__file__).parents[1] / "model-format-1-resized.safetensors"
"""Saved by release 0.7.0, from a tiny network trained on the synthetic discs."""


def train_further(model):
    return fit(replace(model.recipe, network=model.network), DISCS).history.losses


def round_trip_spec(value):
    return from_spec(json.loads(json.dumps(to_spec(value))))


def test_loaded_model_trains_and_adapts_as_the_original(tmp_path, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    augment = [RandTurn(30, zoom=0.1), mt.RandGaussianNoise(prob=0.8, std=0.3)]
    loss = losses.FocalLoss(to_onehot_y=True, alpha=0.25)
    model = fit(replace(RECIPE, augment=augment, loss=loss), DISCS)
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert train_further(loaded) == train_further(model)
    first, second = (adaptation.fine_tune_robust(m, DISCS, DISCS, 2) for m in (model, loaded))
    assert first.history.losses == second.history.losses


def test_missing_custom_code_is_required_for_training(tmp_path):
    custom = {"augment": [lambda image: image + 0.1], "loss": lambda z, y: ((z - y) ** 2).mean()}
    model = fit(replace(RECIPE, **custom), DISCS)
    save_model(model, tmp_path / "first")
    save_model(load_model(tmp_path / "first"), path := tmp_path / "second")
    assert load_model(path)(DISCS) == pytest.approx(model(DISCS))
    with pytest.raises(InputError, match=r"load_model\(path, augment=\.\.\., loss=\.\.\.\)"):
        lungbook.adapt(load_model(path), DISCS, DISCS)
    with pytest.raises(InputError, match=r"load_model\(path, loss=\.\.\.\)"):
        train_further(load_model(path, augment=[]))
    assert train_further(load_model(path, **custom)) == train_further(model)


@pytest.mark.parametrize(
    "transform",
    [
        RandTurn(20, tilt=5, mirror=True, zoom=0.1, shift_mm=2),
        RandDegrade(coarse=2, blur=1, noise=0.1),
        RandScanner(Window(-900, 200), share=0.9),
        Darkness((4, 4, 4), low=0, high=1),
        mt.RandFlip(0.6, spatial_axis=(0, 2)),
        mt.RandRotate90d("image", 0.7, max_k=2, spatial_axes=(1, 2)),
        mt.RandRotate(0.3, (0.1, 0.2), prob=0.7, mode="nearest", padding_mode="zeros"),
        mt.RandZoom(0.7, 0.6, 1.4, padding_mode="constant", value=3),
        mt.RandAffine(0.7, (0.2, 0.1), 0.1, [(1, 2), 0, 3], 0.2, padding_mode="zeros"),
        mt.RandAffined("image", (6, 6, 6), 0.7, 0.3, scale_range=0.2, mode="nearest"),
        mt.Rand3DElastic((1, 2), (3, 9), prob=0.7, rotate_range=0.2),
        mt.RandGaussianNoised("image", 0.7, mean=0.2, std=0.4, sample_std=False),
        mt.RandGaussianSmooth((1, 2), (0.5, 0.6), prob=0.7),
        mt.RandAdjustContrast(0.7, gamma=2.0, invert_image=True),
        mt.RandScaleIntensity(0.3, prob=0.7),
        mt.RandShiftIntensityd("image", (0.1, 0.4), prob=0.7),
        mt.RandCoarseDropout(2, 3, fill_value=5, max_holes=4, prob=0.7),
        mt.RandHistogramShift((4, 6), prob=0.7),
        mt.RandSpatialCrop(3, 6, random_size=True),
        mt.CropForeground(margin=1, k_divisible=5, mode="constant", value=2),
        mt.ResizeWithPadOrCrop((6, 12, 12), method="end", mode="constant", value=2),
        mt.Spacing((2, 1, 0.5), mode="nearest"),
        mt.ScaleIntensityRange(0.2, 0.8, -1, 1, clip=True),
        mt.NormalizeIntensity(0.5, 2.0),
        mt.OneOf([mt.Flip(0), mt.Flip(1), mt.Flip(2)], weights=(0.1, 0.2, 0.4)),
        mt.SomeOf([mt.Flip(0), mt.Flip(1), mt.Flip(2)], num_transforms=(1, 2)),
    ],
    ids=get_name,
)
def test_rebuilt_transform_gives_the_same_images(transform):
    image = torch.rand(1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    call_transform(transform, image.clone())  # A transform may be previewed before it is saved.
    pipelines = [mt.Compose([transform]), mt.Compose([round_trip_spec(transform)])]
    for seed in range(6):
        expected, actual = (
            call_transform(pipeline.set_random_state(seed), image.clone()) for pipeline in pipelines
        )
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "loss",
    [
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0), reduction="sum"),
        nn.CrossEntropyLoss(torch.tensor([1.0, 4.0]), label_smoothing=0.1),
        nn.functional.cross_entropy,
        losses.FocalLoss(to_onehot_y=True, gamma=1.5, weight=[1.0, 3.0]),
        losses.DiceLoss(to_onehot_y=True, softmax=True, weight=[1.0, 3.0]),
        losses.DiceCELoss(True, True, softmax=True, weight=torch.tensor([1.0, 3.0]), lambda_ce=2),
        losses.DiceFocalLoss(True, True, softmax=True, gamma=1.0, weight=[1.0, 3.0], alpha=0.3),
    ],
    ids=get_name,
)
def test_rebuilt_loss_gives_the_same_values(loss, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    expected, actual = (
        fit(replace(RECIPE, loss=criterion), DISCS) for criterion in (loss, round_trip_spec(loss))
    )
    assert actual.history.losses == expected.history.losses


def test_spec_names_no_code_and_no_file_access():
    class CustomFlip(mt.Flip):
        pass

    for transform in (CustomFlip(0), mt.Lambda(abs), mt.CropForeground(abs), mt.SaveImage()):
        assert to_spec(mt.Compose([transform])) is None
    for name in ("builtins.eval", "monai.Lambda", "monai.LoadImage", "monai.TorchVision"):
        for spec in ({"class": name, "arguments": {}}, {"constant": name}):
            with pytest.raises(ValueError, match="not a known transform"):
                from_spec(spec)


def test_format_1_model_with_resampling_keeps_its_scores(tmp_path):
    patches = PatchSet.of(DISCS.hu, DISCS.index.assign(spacing_xy=0.7), DISCS.origin)[:4]
    preprocess = [Window(), mt.Spacing((1.5, 1.5)), mt.Resize((8, 8))]
    save_model(load_model(RESIZED, preprocess=preprocess), tmp_path / "again")
    for path in (RESIZED, tmp_path / "again"):
        model = load_model(path, preprocess=preprocess)
        assert model.logits(patches) == pytest.approx(
            [-2.5975, -2.2819, -2.5905, -2.2933], abs=1e-3
        )
        with pytest.raises(InputError, match="augment or loss"):
            train_further(model)


@pytest.mark.parametrize("name", [*presets.NAMES, *scan_presets.NAMES])
def test_format_1_builtin_recipe_is_recovered(name):
    recipe = lungbook.recipe(name, make_discs(2, dims=3), "smoke")
    with safe_open(RESIZED, "pt") as file:
        metadata = json.loads(file.metadata()["lungbook"])
    metadata |= {
        "name": name,
        "dims": recipe.dims,
        "network": lineage.describe_network(recipe.network),
    }
    metadata["preprocess"] = [vars(step) for step in recipe.preprocess.transforms]
    upgraded = migration.upgrade_metadata(metadata)
    assert upgraded["augment"] == to_spec(recipe.augment) is not None
    assert from_spec(upgraded["loss"]) is recipe.loss
    for change in ({"name": "mine"}, {"network": None}, {"preprocess": None}):
        assert migration.upgrade_metadata(metadata | change)["augment"] is None


def test_adapting_keeps_one_of_as_a_choice():
    calls = []

    def record_call(image):
        calls.append(1)
        return image

    model = fit(RECIPE, DISCS)
    model = replace(model, recipe=replace(RECIPE, augment=mt.OneOf([record_call] * 3)))
    adaptation.fine_tune_classifier(model, DISCS, DISCS, steps=1)
    assert len(calls) == RECIPE.schedule.batch_size


def test_reprs_are_one_informative_line():
    model = fit(replace(RECIPE, name="tiny", augment=[RandTurn(5), mt.RandFlip()]), DISCS)
    assert repr(model) == (
        "<Classifier 'tiny': 2D CompactNet with 105 parameters, 2 classes, trained on 32 cases of "
        "discs (synthetic)>"
    )
    assert repr(model.recipe) == (
        "<Recipe 'tiny': 2D CompactNet, frame 16 voxels of 1 mm, 3 steps of 4, "
        "preprocess [Window], augment [RandTurn, RandFlip], loss cross_entropy>"
    )
    weights = Path(lungbook.__file__).parent / "screening" / "weights"
    for value in (
        *map(load_model, weights.glob("*.safetensors")),
        lungbook.fit_memory_network(np.eye(4), [0, 1, 0, 1], steps=1),
        lungbook.fit_profile(make_phantom_cohort((4, 0, 0))),
        lungbook.cross_validate(RECIPE, DISCS, folds=2),
        replace(RECIPE, network=model.network),
        model.history,
    ):
        assert repr(value).startswith(f"<{type(value).__name__}")
        assert len(repr(value)) < 160
        assert "\n" not in repr(value)


@pytest.mark.parametrize("name", ["fit", "adapt", "fit_memory_network", "load_model", "Classifier"])
def test_help_shows_unexpanded_annotations(name):
    text = pydoc.render_doc(getattr(lungbook, name))
    assert "numpy._typing" not in text
    assert "lungbook.data.patch_set.PatchSet" not in text
    assert "lungbook.training.classifier.Classifier" not in text
