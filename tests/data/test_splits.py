"""Splits and folds by patient."""

import numpy as np
import pytest
from conftest import make_discs
from hypothesis import given
from hypothesis import strategies as st

from lungbook import InputError
from lungbook.data.cubes import split_cubes
from lungbook.data.splits import assign_patient_folds


@given(st.integers(8, 40), st.integers(0, 1000))
def test_folds_are_disjoint_by_patient_and_test_each_case_once(patients, seed):
    patches = make_discs(patients, 2)
    folds = patches.folds(5, seed=seed)
    for split in folds:
        assert sum(len(set(part.patient)) for part in split) == patients
    assert sorted(np.concatenate([split.test.rows for split in folds])) == list(patches.rows)


def test_split_is_independent_of_row_order(discs):
    assert set(discs.split().test.rows) == set(discs[::-1].split().test.rows)


def test_predefined_split_is_kept_and_validation_comes_from_training(discs):
    discs.index["split"] = np.where(discs.rows < 60, "train", "test")
    [split] = discs.folds(5)
    assert list(split.test.rows) == list(range(60, 80))
    assert sorted([*split.train.rows, *split.val.rows]) == list(range(60))
    discs.index.loc[60:, "label"] = 1 - discs.label[60:]
    assert list(discs.split().val.rows) == list(split.val.rows)


def test_split_rejects_one_class_or_too_few_patients(discs):
    with pytest.raises(InputError, match="every row has label 1"):
        discs[discs.label == 1].split()
    with pytest.raises(InputError, match="too few patients"):
        discs[:8].split()


def make_nodules(patient_count):
    return make_discs(patient_count, 2).with_labels(np.ones(2 * patient_count))


@pytest.mark.parametrize("patient_count", [3, 9, 40])
def test_single_class_split_holds_out_a_fifth_and_then_an_eighth(patient_count):
    nodules = make_nodules(patient_count)

    def select_first_fold(index, fold_count):
        return index[assign_patient_folds(index["patient"], index["label"], fold_count, 3) == 0]

    expected_test = select_first_fold(nodules.index, 5).index
    expected_val = select_first_fold(nodules.index.drop(expected_test), 8).index
    train, val, test = split_cubes(nodules, seed=3)
    assert list(test.rows) == list(expected_test)
    assert list(val.rows) == list(expected_val)
    assert set(train.rows) == set(nodules.rows) - {*expected_test, *expected_val}


@pytest.mark.parametrize("patient_count", [0, 1, 2])
def test_single_class_split_needs_three_patients(patient_count):
    with pytest.raises(InputError, match="too few patients"):
        split_cubes(make_nodules(3)[: 2 * patient_count])
