"""Confident learning on a class that is too small to judge."""

import numpy as np
import pytest
from conftest import make_discs
from notebook_code import load_definitions

import lungbook
from lungbook.label_noise.label_issues import run_confident_learning
from lungbook.training import presets
from lungbook.training.presets import make_light_recipe

score_by_cleanlab = load_definitions("noisy_labels").score_by_cleanlab


def make_smoke_recipe(patches, _profile):
    return make_light_recipe(patches, "smoke")


def make_predictions(positive_count, negative_count, miss_count):
    """Confident logits that contradict the first positives and the last negative."""
    label = np.repeat([1, 0], [positive_count, negative_count])
    logit = np.where(label, 9.0, -9.0)
    logit[:miss_count], logit[-1] = -9, 9
    return logit + np.random.default_rng(0).normal(0, 0.1, len(label)), label


@pytest.mark.parametrize("minority", [0, 1])
@pytest.mark.parametrize(
    ("sizes", "expected_flags"), [((8, 465, 1), []), ((30, 60, 10), [89]), ((60, 900, 18), [959])]
)
def test_small_class_is_not_judged(sizes, expected_flags, minority):
    logit, label = make_predictions(*sizes)
    logit, label = (logit, label) if minority else (-logit, 1 - label)
    result = run_confident_learning(logit, label)
    assert list(np.flatnonzero(result["flagged"])) == expected_flags
    assert list(np.flatnonzero(score_by_cleanlab(logit, label).flagged)) == expected_flags
    assert list(result["chance_wrong"].isna()) == list(label == minority)
    reason = f"class {minority} is too small ({sizes[0]} of {len(label)} cases)"
    assert result["note"][label == minority].str.contains(reason, regex=False).all()


@pytest.mark.parametrize("sizes", [(40, 465, 4), (100, 100, 30), (300, 3000, 90)])
def test_learnable_class_keeps_its_flags(sizes):
    result = run_confident_learning(*make_predictions(*sizes))
    assert list(np.flatnonzero(result["flagged"])) == [*range(sizes[2]), len(result) - 1]
    assert set(result["note"]) == {""}


def test_find_wrong_labels_reports_small_class_in_note(monkeypatch):
    # The result depends only on the class sizes, so a few training steps suffice.
    monkeypatch.setattr(presets, "make_light_recipe", make_smoke_recipe)
    patches = make_discs(30)
    patches = patches[(patches.label == 0) | (patches.rows % 15 == 0)]
    result = lungbook.find_wrong_labels(patches)
    assert list(result.index) == list(patches.rows)
    assert not result["flagged"].any()
    assert result["note"].str.contains(r"class 1 is too small \(4 of 64").all()
