"""The public API on in-memory arrays and tensors."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import make_discs
from monai.losses import FocalLoss
from torch import nn

import lungbook
from lungbook import InputError, Recipe, Schedule, cross_validate, fit, from_arrays
from lungbook.adaptation.shifts import Shift, apply_shift
from lungbook.augment import Frame
from lungbook.models.compact import CompactNet
from lungbook.training import presets

DISCS = make_discs()
SMALL = Recipe(
    network=partial(CompactNet, 2, [4, 8]),
    dims=2,
    frame=Frame(16),
    schedule=Schedule(steps=40, batch_size=12, learning_rate=0.02),
)


def make_three_class_patches():
    """Return patches with no square, a faint square or a bright square."""
    label = np.arange(90) % 3
    hu = np.random.default_rng(0).normal(-850, 40, (90, 16, 16))
    hu[:, 5:11, 5:11] += 450 * label[:, None, None]
    return from_arrays(hu, label, np.arange(90) // 3, classes=["none", "faint", "solid"])


def test_arrays_and_tensors_score_like_their_patch_set():
    patches = from_arrays(DISCS.hu, DISCS.label, spacing_mm=1.5)
    model = fit(SMALL, patches)
    expected = model(patches)
    for images in (DISCS.hu, torch.tensor(DISCS.hu)[:, None].float(), DISCS.hu.tolist()):
        assert model(images) == pytest.approx(expected)
    assert model(DISCS.hu[3]) == pytest.approx(expected[[3]], abs=1e-5)
    assert from_arrays(DISCS.hu, spacing_mm=0.5).spacing.tolist() == [[0.5, 0.5]] * 80
    assert model(from_arrays(DISCS.hu, spacing_mm=0.5)) != pytest.approx(expected)
    assert fit(SMALL, (DISCS.hu, DISCS.label))(DISCS) == pytest.approx(fit(SMALL, DISCS)(DISCS))
    with pytest.raises(InputError, match="not in HU"):
        model((DISCS.hu + 1000) / 1400)


def test_2d_model_trained_on_cubes_accepts_cubes_and_slices_but_not_scans():
    cubes = make_discs(4, dims=3)
    patches = from_arrays(cubes.hu, cubes.label, spacing_mm=1.5)
    model = fit(SMALL, patches, (cubes.hu, cubes.label))
    assert model.calibration == fit(SMALL, patches, patches).calibration
    assert model(cubes.hu) == pytest.approx(model(patches))
    assert model(cubes.plane("sagittal").hu) == pytest.approx(model(patches))
    with pytest.raises(InputError, match="find_nodules"):
        model(np.full((1, 300, 300, 4), -1000))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": DISCS.hu[0]}, "shape"),
        ({"images": DISCS.hu * np.nan}, "NaN"),
        ({"labels": DISCS.label[1:]}, "80 cases"),
        ({"labels": DISCS.label / 2}, r"integers in \[0, 1000\), got 0.5"),
        ({"patients": [None] * 80}, "missing"),
        ({"spacing_mm": (1, 1, 1)}, r"spacing_mm .* got \[1. 1. 1.\]"),
    ],
)
def test_invalid_arrays_raise_with_their_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        from_arrays(**{"images": DISCS.hu} | arguments)


@pytest.mark.parametrize("loss", [SMALL.loss, nn.CrossEntropyLoss(), FocalLoss(to_onehot_y=True)])
def test_three_class_model_trains_and_round_trips(loss, tmp_path):
    lungbook.write_patch_set(make_three_class_patches(), tmp_path / "set")
    train, val, test = lungbook.load_nodules(tmp_path / "set").split()
    recipe = replace(SMALL, network=partial(CompactNet, 2, [8, 8], 3), loss=loss)
    model = fit(replace(recipe, schedule=replace(SMALL.schedule, steps=80)), train, val)
    assert model(test).argmax(1).tolist() == test.label.tolist()
    assert model(test).sum(1) == pytest.approx(1)
    lungbook.save_model(model, tmp_path / "model")
    assert lungbook.load_model(tmp_path / "model")(test) == pytest.approx(model(test))


def test_output_count_must_match_class_count():
    cases = make_three_class_patches()
    assert fit(lungbook.recipe("resnet_2d", cases, "smoke"), cases)(cases).shape == (90, 3)
    with pytest.raises(InputError, match="1 values a case, for 3 classes"):
        fit(SMALL, cases)


def test_keep_best_restores_the_step_with_the_lowest_validation_loss():
    """The validation labels are inverted, so training increases the validation loss."""
    inverted = DISCS.with_labels(1 - DISCS.label)
    last, best = (fit(SMALL, DISCS, inverted, keep=keep) for keep in ("last", "best"))
    curve = best.history.validation.set_index("step")
    assert list(curve.index) == list(range(5, 41, 5))
    assert last.history.kept_step == 40 > best.history.kept_step == curve["loss"].idxmin()
    for model in (last, best):
        loss = np.logaddexp(0, -model.logits(inverted) * (2 * inverted.label - 1)).mean()
        assert loss == pytest.approx(curve["loss"][model.history.kept_step], rel=1e-4)
    assert last.history.losses == fit(SMALL, DISCS).history.losses
    with pytest.raises(InputError, match="needs validation"):
        fit(SMALL, DISCS, keep="best")


def test_freeze_applies_to_one_fit_only():
    initial = CompactNet(2, [4, 8])
    model = fit(replace(SMALL, network=initial), DISCS, freeze="maps")
    torch.testing.assert_close(model.network.maps.cpu().state_dict(), initial.maps.state_dict())
    assert not torch.equal(model.network.head[1].weight.cpu(), initial.head[1].weight)
    assert all(weight.requires_grad for weight in model.network.parameters())
    with pytest.raises(InputError, match="Did you mean 'maps'"):
        fit(SMALL, DISCS, freeze="map")


@pytest.mark.parametrize("folds", [2, 6])
def test_cross_validation_holds_out_each_patient(folds):
    result = cross_validate(SMALL, (DISCS.hu, DISCS.label, DISCS.patient), folds)
    assert list(result.scores > 0.5) == list(DISCS.label == 1)
    assert DISCS.index.assign(fold=result.fold).groupby("patient")["fold"].nunique().max() == 1
    for fold, model in enumerate(result.models):
        held_out = DISCS[result.fold == fold]
        assert result.scores[result.fold == fold] == pytest.approx(model(held_out))
        assert model.trained_on["patients"] < 20 - len(set(held_out.patient))


def test_cross_validation_excludes_a_predefined_test_set():
    marked = replace(DISCS, index=DISCS.index.assign(split=["test"] * 20 + ["train"] * 60))
    assert list(cross_validate(SMALL, marked, 2).cases.rows) == list(range(20, 80))
    with pytest.raises(InputError, match="give 2 to 20"):
        cross_validate(SMALL, DISCS, 21)


def test_adapt_restores_accuracy_under_pepper_noise():
    model = fit(SMALL, DISCS, DISCS)
    target = apply_shift(DISCS, Shift("pepper", 0.7))
    adapted = lungbook.adapt(model, (DISCS.hu, DISCS.label), target.hu, steps=40)
    before, after = (
        np.mean((classifier(target) > 0.5) == target.label) for classifier in (model, adapted)
    )
    assert before < 0.8 < 0.95 < after


def test_find_wrong_labels_ranks_flipped_labels_first(monkeypatch):
    monkeypatch.setattr(presets, "make_light_recipe", lambda *args, **kwargs: SMALL)
    flipped = DISCS.rows % 11 == 0
    result = lungbook.find_wrong_labels(DISCS.hu, DISCS.label ^ flipped, DISCS.patient)
    assert set(result["chance_wrong"].nlargest(flipped.sum()).index) == set(DISCS.rows[flipped])


def test_receptive_field_follows_residual_connections():
    torch.manual_seed(0)
    network, images = lungbook.ResNet50(2, 0.25), torch.rand(3, 1, 40, 56)
    field = lungbook.receptive_field(network, "features.layer1.0", images, unit=1, occluder=1)
    # The field is 4 after the stem and 6 after pooling; a 3-wide filter at a stride of 4 adds 8.
    assert field.shape == (16, 16)
    assert field[5:11, 5:11].sum() == pytest.approx(field.sum())  # A new block is the identity.
    assert field.sum() > 0
    assert network.training
    with pytest.raises(InputError, match="no map"):
        lungbook.receptive_field(network, "head", images)
