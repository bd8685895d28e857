import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lungbook.book import execution, published, recorded, verdicts
from lungbook.book.claims import CLAIMS, RELATED_TASK, SECOND_READERS, WORST_SHIFT_CONDITION, Claim
from lungbook.book.recorded import RecordedRun
from lungbook.book.verdict_tables import render_verdict_table
from lungbook.book.verdicts import FAILS, HOLDS, INCONCLUSIVE, UNTESTED, judge_claim
from lungbook.ct import candidates

CLAIM = Claim("comparison", "", "", "", "", (0.8, 1), (("net_3d", "auc", "given"),), spec=".1%")


def make_run(low, high, model="net_3d", kind="real CT", profile="quick", **metadata):
    row = {"dataset": "d", "model": model, "condition": "given", "metric": "auc"}
    results = pd.DataFrame([row | {"value": (low + high) / 2, "low": low, "high": high, "n": 9}])
    metadata |= {
        "chapter": "comparison",
        "datasets": {"d": kind},
        "parameters": {"profile": profile},
    }
    return RecordedRun(results, metadata | {"versions": {"lungbook": "0.4.0"}})


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([make_run(0.81, 0.9)], HOLDS),
        ([make_run(0.6, 0.79)], FAILS),
        ([make_run(0.79, 0.99)], INCONCLUSIVE),
        ([], UNTESTED),
        ([make_run(1.0, 1.0)], UNTESTED),
        ([make_run(1.0, 1.0, kind="your own data"), make_run(0.5, 0.6)], FAILS),
        ([make_run(0.9, 0.95, kind="synthetic")], UNTESTED),
        ([make_run(0.9, 0.95, model="net_2d")], UNTESTED),
        ([make_run(0.9, 0.95, other_task=True)], UNTESTED),
        ([make_run(0.9, 0.95, kind="synthetic"), make_run(0.5, 0.6)], FAILS),
        ([make_run(0.5, 0.6), make_run(0.9, 0.95, profile="paper")], HOLDS),
        ([make_run(0.9, 0.95, profile="paper"), make_run(0.5, 0.6, kind="your own data")], FAILS),
    ],
)
def test_verdict_uses_the_interval_of_the_preferred_run(runs, verdict):
    assert judge_claim(CLAIM, runs).verdict == verdict


@pytest.mark.parametrize(("profile", "verdict"), [("smoke", UNTESTED), ("quick", HOLDS)])
def test_build_results_are_loaded_unless_the_profile_is_smoke(profile, verdict, tmp_path):
    built = make_run(0.9, 0.95, profile=profile)
    for directory in ("runs", "results"):
        (tmp_path / directory).mkdir()
    built.results.to_csv(tmp_path / "results" / "comparison.csv")
    (tmp_path / "runs" / "comparison.json").write_text(json.dumps(built.metadata))
    assert judge_claim(CLAIM, verdicts.load_runs(tmp_path)).verdict == verdict


def test_recorded_runs_test_every_testable_claim_with_three_seeds(tmp_path):
    available = [
        run for run in verdicts.load_runs(tmp_path) if run.metadata["parameters"].get("seeds") == 3
    ]
    assert {claim.chapter for claim in CLAIMS} <= set(execution.CHAPTERS)
    assert len({claim.text for claim in CLAIMS}) == len(CLAIMS)
    evidence = [key for claim in CLAIMS for key in claim.evidence]
    assert len(set(evidence)) == len(evidence)
    for claim in CLAIMS:
        testable = bool(claim.evidence) and claim.chapter != "emphysema"
        assert (judge_claim(claim, available).verdict != UNTESTED) == testable, claim.text


def test_air_threshold_equals_the_recorded_selection():
    chosen = recorded.load_record("comparison-luna16-3d").get_estimate(
        "threshold_and_shape", "air_hu"
    )
    assert chosen.value == candidates.AIR_HU


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((0, np.inf), "over 0"), ((-np.inf, 0), "under 0"), ((0.8, 1), "80.0% to 100.0%")],
)
def test_table_formats_the_bounds(bounds, expected):
    assert expected in render_verdict_table([judge_claim(replace(CLAIM, bounds=bounds), [])])


@pytest.mark.parametrize(
    ("baseline_low", "verdict"), [(0.45, UNTESTED), (np.nan, UNTESTED), (0.6, HOLDS)]
)
def test_baseline_at_chance_level_is_no_evidence(baseline_low, verdict):
    claim = Claim("comparison", "", "", "", "", (0, 1), (("net_3d", "auc", "minus baseline"),))
    gain, other = make_run(0.2, 0.3), make_run(baseline_low, 0.7, model="baseline")
    results = pd.concat([gain.results.assign(condition="minus baseline"), other.results])
    results["value"] = results["value"].fillna(0.7)
    assert judge_claim(claim, [RecordedRun(results, gain.metadata)]).verdict == verdict


def test_table_reports_a_missing_interval():
    html = render_verdict_table([judge_claim(CLAIM, [make_run(1.0, 1.0)])])
    assert "100.0% (no interval)" in html
    assert "the figure has no interval" in html


@pytest.mark.parametrize(("low", "is_shown"), [(0.98, True), (1.0, False)])
def test_improvement_requires_an_interval(low, is_shown):
    primary, other = make_run(0.81, 0.9), make_run(low, 1.0, model="other")
    both = RecordedRun(pd.concat([primary.results, other.results]), primary.metadata)
    assert (
        bool(judge_claim(replace(CLAIM, better=("other", "auc", "given")), [both]).better)
        == is_shown
    )


def test_claims_quote_the_published_tables():
    claims = {claim.evidence[0][1:]: claim for claim in CLAIMS if claim.evidence}
    assert claims["mismatch_rate", "your reviewers"].published == f"{published.MISMATCH:.0%}"
    relabelled = claims["changed_difference", "one radiologist"].published
    assert relabelled.startswith(f"{published.RELABELLED:.0%}")
    assert (
        claims["kept", WORST_SHIFT_CONDITION].bounds[0]
        == 0.8 / published.TABLE_3["resnet_mann"][10]
    )
    auc = published.EMPHYSEMA["auc"]
    for model in auc.index.drop("conv_lstm"):
        assert claims["auc", f"minus {model}"].published == f"{auc['conv_lstm'] - auc[model]:+.2f}"


def test_claims_use_the_conditions_that_the_notebooks_record():
    conditions = {key[2] for claim in CLAIMS for key in claim.evidence}
    assert {WORST_SHIFT_CONDITION, *SECOND_READERS, *RELATED_TASK} <= conditions
