"""The containers and values that `Scores.of` accepts."""

import numpy as np
import pandas as pd
import pytest
import torch

from lungbook import InputError, PatchSet, Scores, metrics
from lungbook.data.origin import Origin

SIZES = [4.5, 10.0, 9.5, 12.25]  # As text, "10.0" would sort before "4.5".


@pytest.fixture
def patches():
    sizes = ["1", "2", "4,5", "10", " 9.5", "12,25"]
    index = pd.DataFrame({"patient": list("abcdef"), "label": [0, 1] * 3, "diameter_mm": sizes})
    return PatchSet.of(np.zeros((6, 2, 2)), index, Origin("synthetic"))


def test_numeric_text_column_is_parsed(patches):
    test = patches[2:]
    scores = Scores.of(test, size=test.index.diameter_mm)
    assert scores["size"].tolist() == SIZES
    assert scores.estimate(metrics.auc, "size").value == 1


@pytest.mark.parametrize(
    "values",
    [
        SIZES,
        np.array(SIZES)[:, None],
        torch.tensor(SIZES, requires_grad=True),
        torch.tensor(SIZES, dtype=torch.bfloat16)[:, None],
        pd.Series(SIZES),
        pd.Series(SIZES, list("wxyz")),
        pd.Series(SIZES, [2, 3, 4, 5])[::-1],
        pd.DataFrame({"size": SIZES}),
    ],
)
def test_scores_accept_common_containers(patches, values):
    assert Scores.of(patches[2:], size=values)["size"].tolist() == SIZES


def test_repeated_case_keeps_both_scores(patches):
    scores = Scores.of(patches[[0, 0, 1]], a=[0.1, 0.9, 0.5])
    assert scores.estimate(metrics.auc, "a").value == 0.5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (SIZES[:3], r"shape \(3,\), but there are 4 cases"),
        (pd.Series(range(6)), r"shape \(6,\)"),
        (np.ones((4, 2)), r"shape \(4, 2\)"),
        (0.5, r"shape \(\)"),
        ([[1, 2, 3], [4]], "not one array"),
        (["1", "", "3", "4"], "'size' of row 3 is empty"),
        (["1", "2", "large", "4"], "row 4 is large"),
        ([1, 2, 3, np.nan], "row 5 is nan"),
        ([1, None, 3, 4], "row 3 is"),
        (pd.array([1, None, 3, 4], "Int64"), "row 3 is"),
        ([np.inf, 2, 3, 4], "row 2 is inf"),
        (["1,250", "2.5", "3", "4"], "ambiguous"),
    ],
)
def test_invalid_scores_are_rejected(patches, values, message):
    with pytest.raises(InputError, match=message):
        Scores.of(patches[2:], size=values)


def test_ambiguous_series_index_is_rejected(patches):
    with pytest.raises(InputError, match="order or their rows"):
        Scores.of(patches[::-1], size=pd.Series(range(6)))


def test_invalid_label_model_and_prevalence_are_rejected(patches):
    with pytest.raises(InputError, match="Row 4 has the label -1"):
        Scores.of(patches[2:].with_labels([0, 1, -1, 1]), size=SIZES)
    scores = Scores.of(patches[2:], size=SIZES)
    with pytest.raises(InputError, match="Did you mean 'size'"):
        scores.estimate(metrics.auc, "sise")
    with pytest.raises(InputError, match=r"share must be in \(0, 1\), got 56"):
        scores.estimate(metrics.precision, "size", share=56)
