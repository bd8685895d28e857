"""Tissue classification with any number of classes."""

import numpy as np
import pytest

import lungbook
from lungbook.emphysema import tissue
from lungbook.views import tissue as tissue_views


def make_patches(class_count, patients=None):
    """Synthetic patches whose mean HU determines their class."""
    label = np.repeat(np.arange(class_count), 10)
    noise = np.random.default_rng(0).normal(0, 5, (len(label), 31, 31))
    return lungbook.from_arrays(-980 + 30 * label[:, None, None] + noise, label, patients)


@pytest.mark.parametrize("class_count", [2, 3, 7])
def test_every_model_gives_a_probability_for_each_class(class_count):
    patches = make_patches(class_count)
    scores = {
        name: model(patches)
        for name, model in tissue.fit_tissue_classifiers(patches, "smoke").items()
    }
    for probabilities in scores.values():
        assert probabilities.shape == (len(patches), class_count)
        assert probabilities.sum(1) == pytest.approx(1)
    assert scores["recommended"].argmax(1).tolist() == patches.label.tolist()


def test_class_with_one_patient_is_refused_by_name():
    patches = make_patches(2, patients=[*range(10), *[10] * 10])
    with pytest.raises(lungbook.InputError, match="class 'nodule' fall in one of the 5 folds"):
        tissue.predict_out_of_fold(patches, "smoke")


@pytest.mark.parametrize("class_count", [2, 6, 9])
def test_every_disease_class_has_a_distinct_visible_colour(class_count):
    tissue_map = tissue.TissueMap(np.zeros((3, 24, 24)), np.zeros((3, 2, 2), int))
    figure = tissue_views.plot_tissue_maps({"map": tissue_map}, list(map(str, range(class_count))))
    colours = {patch.get_facecolor() for patch in figure.legends[0].get_patches()}
    assert [alpha for *_, alpha in colours] == [1] * (class_count - 1)
