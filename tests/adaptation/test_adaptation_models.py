"""The adaptation methods on saved classifiers other than the compact network."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from conftest import make_discs
from monai.networks import nets
from monai.transforms import NormalizeIntensity

import lungbook
from lungbook import InputError, Schedule, fit
from lungbook.adaptation import adaptation, feedback
from lungbook.adaptation.shifts import Shift, apply_shift
from lungbook.augment import Frame
from lungbook.models.compact import CompactNet

DISCS = make_discs(3)


def save_classifier(path, patches=DISCS, name="resnet_2d", **changes):
    recipe = lungbook.recipe(name, patches, "smoke")
    recipe = replace(recipe, schedule=Schedule(steps=2, batch_size=4), **changes)
    lungbook.save_model(fit(recipe, patches), path)
    return path


@pytest.mark.parametrize(
    ("network", "feature_count"),
    [
        (partial(lungbook.ResNet50, 2, 0.25), 128),
        (partial(lungbook.AlexNet, 2, 0.05), 75),
        (partial(CompactNet, 2, [4, 8], outputs=2), 8),
        (partial(nets.Classifier, (1, 32, 32), 2, channels=(2, 4), strides=(2, 2)), 256),
    ],
)
def test_feedback_moves_scores_towards_its_label(network, feature_count, tmp_path):
    model = adaptation.load_adaptable(save_classifier(tmp_path / "m", network=network), DISCS)
    assert model.features(DISCS).shape == (len(DISCS), feature_count)
    draws, labels = np.tile(np.arange(10), (2, 1)), np.repeat([[0], [1]], 10, axis=1)
    for make_rule in (feedback.make_fine_tuning_rule, feedback.make_linear_probe_rule):
        lowered, raised = make_rule(model, DISCS, DISCS)(draws, labels)
        assert lowered.mean() < model.log_odds(DISCS).mean() < raised.mean()
    assert np.isfinite(adaptation.minimize_entropy(model, DISCS, steps=1)(DISCS)).all()


def test_2d_model_adapts_on_3d_patches_as_on_their_slices(tmp_path):
    discs = make_discs(6, dims=3)
    patches = lungbook.from_arrays(discs.hu, discs.label, discs.patient, spacing_mm=2.0)
    path = save_classifier(
        tmp_path / "m", patches, network=partial(CompactNet, 2, [4, 8]), frame=Frame(24)
    )
    model, target = lungbook.load_model(path), apply_shift(patches, Shift("pepper", 0.5))
    source_slices, target_slices = patches.plane("sagittal"), target.plane("sagittal")
    expected = lungbook.adapt(model, source_slices, target_slices, steps=2)(target)
    assert lungbook.adapt(model, patches, target, steps=2)(target).tolist() == expected.tolist()

    with mock.patch.object(adaptation, "MIN_SCORE_CHANGE", 0):  # Always fine-tune.
        adapted, simulation = adaptation.fine_tune_on_simulation(
            model, model, patches, patches, target, steps=2
        )
    assert len(adapted.history.losses) == 2
    assert adapted.images(patches.hu).equal(adapted.images(patches))
    assert apply_shift(patches, simulation).shape == patches.shape


def test_fine_tuning_unfreezes_last_two_convolutions_and_head():
    network = CompactNet(2, [4, 8, 8])
    expected = [*network.maps[-2:].parameters(), *network.head.parameters()]
    assert list(map(id, feedback._unfreeze_last_layers(network))) == list(map(id, expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": [NormalizeIntensity()]}, "NormalizeIntensity"),
        ({"augment": [lambda image: image]}, "does not hold its recipe's augment"),
        ({"patches": lungbook.from_arrays(DISCS.hu, np.arange(12) % 3)}, "two classes"),
        ({"patches": make_discs(1, dims=3), "name": "recommended"}, "is 3D"),
    ],
)
def test_unsuitable_model_is_refused_on_loading(options, message, tmp_path):
    with pytest.raises(InputError, match=f"unsuitable: .*{message}"):
        adaptation.load_adaptable(save_classifier(tmp_path / "unsuitable", **options), DISCS)
