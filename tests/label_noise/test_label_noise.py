from dataclasses import replace

import numpy as np
import pytest
from conftest import make_discs
from hypothesis import given
from hypothesis import strategies as st
from notebook_code import load_definitions

from lungbook import InputError, Schedule, Scores, load_nodules, write_patch_set
from lungbook.label_noise import correction, inconsistency
from lungbook.label_noise.flips import sample_flips
from lungbook.label_noise.label_issues import LabelIssues
from lungbook.label_noise.out_of_fold import OutOfFold
from lungbook.training import presets


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.2, 0.4]))
def test_flip_rate_is_exact_per_class(seed, rate):
    label = (np.arange(300) < 100) * 1
    assert np.bincount(label, sample_flips(label, rate, seed)).tolist() == [200 * rate, 100 * rate]


def test_gaussian_threshold_flags_upper_mode_at_level_alpha():
    rng = np.random.default_rng(0)
    counts = np.r_[rng.normal(100, 20, 8000), rng.normal(400, 20, 2000)].round()
    flagged = inconsistency.flag_inconsistent(counts, np.arange(10_000) % 2)
    assert flagged[8000:].all()
    assert flagged[:8000].mean() == pytest.approx(0.05, abs=0.01)


def test_detectors_rank_flips_first_with_patient_folds():
    clean = make_discs(patients=40)
    flipped = sample_flips(clean.label, 0.1, 0)
    recipe = replace(
        presets.make_light_recipe(clean),
        schedule=Schedule(steps=90, batch_size=16, learning_rate=5e-3),
    )
    held_out = OutOfFold(recipe, clean.with_labels(clean.label ^ flipped), 2)
    assert clean.index.assign(fold=held_out.fold).groupby("patient")["fold"].nunique().max() == 1
    label, notebook = held_out.patches.label, load_definitions("noisy_labels")
    by_logit = [
        method(held_out.logit, label)
        for method in (notebook.score_by_loss, notebook.score_by_cleanlab)
    ]
    for issues in (*by_logit, notebook.score_by_neighbours(held_out)):
        assert issues.score[flipped].min() > np.quantile(issues.score[~flipped], 0.95)
    assert not flipped[inconsistency.select_trusted_cases(by_logit[0].score, label)].any()


def test_correction_skips_test_rows_and_prefers_review():
    patches = make_discs(patients=1)
    patches = replace(patches, index=patches.index.assign(split=["train"] * 2 + ["test"] * 2))
    issues = LabelIssues(np.ones(4), np.array([True, False, True, False]))
    assert list(correction.correct_labels(patches, issues, None)["label"]) == [1, 1, 0, 1]
    reviewed = correction.correct_labels(patches, issues, patches[[3]].with_labels([0]))
    assert list(reviewed["label"]) == [0, 1, 0, 0]
    assert list(reviewed["changed_by"]) == ["", "", "", "reviewers"]
    assert list(patches.label) == [0, 1, 0, 1]


@pytest.mark.parametrize("with_split", [True, False])
def test_automatically_corrected_labels_are_never_evaluated(discs, tmp_path, with_split):
    issues = LabelIssues(np.ones(len(discs)), discs.rows % 3 == 0)
    index = correction.correct_labels(discs, issues, None)
    assert set(index["split"][index["changed_by"] == "model"]) == {"train"}
    index = index if with_split else index.drop(columns="split")
    write_patch_set(replace(discs, index=index), tmp_path / "set")
    corrected = load_nodules(tmp_path / "set")
    for train, val, test in corrected.folds(5, seed=3):
        assert (train.label != discs.label[train.rows]).any()
        assert all(list(part.label) == list(discs.label[part.rows]) for part in (val, test))
    assert list(Scores.of(corrected, a=discs.label * 1.0).label) == list(discs.label)


def test_trusted_column_is_parsed():
    def select_trusted(*values):
        patches = make_discs(patients=1)
        return correction.select_marked_trusted(
            replace(patches, index=patches.index.assign(trusted=values))
        )

    assert list(select_trusted("Yes", "", "no", "TRUE").rows) == [0, 3]
    assert select_trusted("", "", "", "") is None
    with pytest.raises(InputError, match="data row 1: trusted is 'maybe'"):
        select_trusted("", "maybe", "", "")
