"""FROC analysis by the rules of LUNA16."""

import pandas as pd
import pytest

from lungbook import InputError
from lungbook.screening.froc import FALSE_POSITIVE_RATES, compute_froc


def make_points(column, *rows):
    return pd.DataFrame(rows, columns=["series", "x", column]).assign(y=0.0, z=0.0)


def test_froc_matches_a_worked_example():
    nodules = make_points("diameter_mm", ("a", 0, 10), ("a", 50, 6), ("b", 0, 4), ("other", 0, 9))
    excluded = make_points("diameter_mm", ("b", 20, -1))
    marks = make_points(
        "score",
        ("a", 4.9, 0.9),  # A hit.
        ("a", 1, 0.3),  # A second mark on the same nodule.
        ("a", 53, 0.8),  # Exactly at the radius: a false positive.
        ("b", 24, 0.95),  # On an excluded finding of unknown diameter.
        ("b", 0, 0.7),
        ("c", 0, 0.6),
    )
    froc = compute_froc(marks, nodules, ["a", "b", "c", "d"], excluded)
    expected_events = [[0, 0.9, True], [0, 0.8, False], [1, 0.7, True], [2, 0.6, False]]
    assert froc.events.to_numpy().tolist() == expected_events
    assert froc.nodules.to_dict() == {"a": 2, "b": 1, "c": 0, "d": 0}
    assert (froc.ignored, froc.doubles) == (1, 1)
    sensitivities = [froc.estimate_sensitivity(rate).value for rate in (0, *FALSE_POSITIVE_RATES)]
    assert sensitivities == pytest.approx([1 / 3] * 2 + [2 / 3] * 6)
    assert froc.estimate_cpm().value == pytest.approx(13 / 21)


def test_only_the_100_highest_scores_of_a_scan_count():
    marks = make_points("score", *[("a", 100 + x, 1 + x) for x in range(100)], ("a", 0, 0.5))
    froc = compute_froc(marks, make_points("diameter_mm", ("a", 0, 10)), ["a"])
    assert list(froc.events["hit"]) == [False] * 100
    assert froc.nodules["a"] == 1


def test_duplicate_series_is_named():
    with pytest.raises(InputError, match="same series UID or file name, 'b'"):
        compute_froc(make_points("score"), make_points("diameter_mm"), ["a", "b", "b"])
