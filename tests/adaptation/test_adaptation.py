from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import make_discs
from live_lab import jupyter_lab, run_all

from lungbook import InputError, Schedule, fit, fit_memory_network, write_patch_set
from lungbook.adaptation import adaptation, feedback
from lungbook.adaptation.scanner_simulation import fit_scanner_simulation, match_pixel_spacing
from lungbook.adaptation.shifts import SHIFTS, Shift, apply_shift, apply_window
from lungbook.augment import Batch, RandDegrade
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.target_domain import read_target_domain
from lungbook.training import presets

DISCS = make_discs(patients=40)
TRAIN, VAL, TEST = DISCS.split()


@pytest.fixture(scope="module")
def frozen():
    return fit(
        replace(presets.make_light_recipe(TRAIN), schedule=Schedule(steps=40, batch_size=8)),
        TRAIN,
        VAL,
    )


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("kind", sorted(set(SHIFTS) - {"clean"}))
def test_shift_is_reproducible_and_preserves_labels(kind, dims, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    patches, shift = (
        make_discs(2, dims=dims),
        Shift(kind, 2 if kind in ("resolution", "stairs", "denoised") else 0.5),
    )
    shifted = apply_shift(patches, shift)
    torch.rand(1)
    assert np.array_equal(apply_shift(patches, shift).hu, shifted.hu)
    assert shifted.hu.shape == patches.hu.shape
    assert np.abs(shifted.hu - patches.hu).mean() > 1
    assert list(shifted.label) == list(patches.label)


def test_simulation_recovers_pepper_fraction_and_noise_level():
    peppered = fit_scanner_simulation(TRAIN, apply_shift(DISCS, Shift("pepper", 0.3)), 20)
    assert peppered.impulses == pytest.approx((0.3, 0), abs=0.05)
    noisy = apply_shift(TEST, Shift("gaussian", 0.1))
    simulated = apply_shift(TEST, fit_scanner_simulation(TRAIN, noisy, 60))
    noise_levels = [
        apply_window(part.hu).image.diff().abs().median().item()
        for part in (TEST, noisy, simulated)
    ]
    assert noise_levels[1] > 3 * noise_levels[0]
    assert noise_levels[2] == pytest.approx(noise_levels[1], rel=0.15)


def test_adaptation_ignores_target_labels_and_skips_unshifted_domain(frozen, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    target = apply_shift(TEST, Shift("pepper", 0.6))
    first, second = (
        adaptation.fine_tune_on_simulation(frozen, frozen, TRAIN, VAL, site, steps=40)[0](TEST)
        for site in (target, target.with_labels(1 - target.label))
    )
    assert first.tolist() == second.tolist() != frozen(TEST).tolist()
    assert (
        adaptation.fine_tune_on_simulation(frozen, frozen, TRAIN, VAL, TEST, steps=10)[0] is frozen
    )


@pytest.mark.parametrize("shape", [(16, 16), (9, 12, 18)])
def test_degrade_preserves_mean_and_skips_some_images(shape):
    torch.manual_seed(0)
    image = 0.25 + torch.rand(64, 1, *shape) / 2
    batch = Batch(image, torch.ones(64, len(shape)), None)
    assert torch.allclose(RandDegrade(coarse=1, blur=0, noise=0)(batch).image, image, atol=1e-5)
    for options in ({"blur": 0}, {"coarse": 1}):
        smoothed = RandDegrade(noise=0, **options)(batch).image.flatten(1)
        assert smoothed.mean(1).tolist() == pytest.approx([0.5] * 64, abs=0.05)
        assert smoothed.min() >= 0.25
        assert 0.2 < (smoothed.std(1) < 0.9 * image.flatten(1).std(1)).float().mean() < 0.7


def test_recalibration_corrects_batch_norm_bias_under_class_imbalance(frozen):
    def subsample_positives(part):
        return part[(part.label == 0) | (np.cumsum(part.label) <= len(part) // 16)]

    source, site = subsample_positives(TRAIN), subsample_positives(DISCS)
    method = adaptation.adapt_batch_norm
    uncalibrated = method(frozen, site)(site)
    recalibrated = adaptation.recalibrate_for_target(method, frozen, source, site)(site)
    assert recalibrated[site.label == 0].mean() < uncalibrated[site.label == 0].mean() - 0.05


def test_match_pixel_spacing_resamples_and_crops_source():
    source = PatchSet.of(DISCS.hu, DISCS.index.assign(spacing_xy=1.0), DISCS.origin)
    target = PatchSet.of(DISCS.hu, DISCS.index.assign(spacing_xy=0.5), DISCS.origin)
    assert match_pixel_spacing(source, source) is source
    fine = match_pixel_spacing(source, target)
    assert (fine.hu.shape[1:], fine.spacing[0].tolist()) == ((16, 16), [0.5, 0.5])
    assert (fine.hu[1] > -450).sum() == pytest.approx(4 * (source.hu[1] > -450).sum(), rel=0.1)


def test_support_sets_follow_sampling_strategy():
    label, log_odds = (np.arange(100) < 20) * 1, np.where(np.arange(100) % 5, -1.0, 1.0)
    support_sets = {
        kind: feedback.sample_feedback(kind, label, log_odds, 20)
        for kind in feedback.SAMPLING_STRATEGIES
    }
    assert all(len(set(draw)) == 10 for draws in support_sets.values() for draw in draws)
    assert set(label[support_sets["balanced"]].sum(1)) == {5}
    assert ((log_odds > 0) != label)[support_sets["errors only"]].all()
    assert label[support_sets["random"]].mean() == pytest.approx(0.2, abs=0.08)


def test_single_class_feedback_moves_scores_towards_that_class(frozen):
    draw, before = np.flatnonzero(TRAIN.label == 0)[None, :10], frozen.log_odds(TEST)
    for make_rule in (feedback.make_linear_probe_rule, feedback.make_fine_tuning_rule):
        after = make_rule(frozen, TRAIN, TEST)(draw, np.ones_like(draw))[0]
        assert (after - before)[TEST.label == 0].min() > 0
    after = feedback.make_prototype_rule(frozen, VAL, TRAIN, TEST)(draw, TRAIN.label[draw])[0]
    assert ((after > 0) == TEST.label).all()


def test_memory_rule_follows_support_labels(frozen):
    learner = fit_memory_network(frozen.features(TRAIN), TRAIN.label, steps=150)
    draws = np.arange(10)[None]
    rule, labels = feedback.make_memory_rule(learner, frozen, VAL, TEST), VAL.label[draws]
    assert list(rule(draws, labels)[0] > 0) == list(TEST.label == 1)
    assert list(rule(draws, 1 - labels)[0] > 0) == list(TEST.label == 0)
    merged = feedback.make_memory_rule(learner, frozen, VAL, TEST, merged=True)
    assert merged(draws, labels)[0] == pytest.approx(rule(draws, labels)[0] + frozen.log_odds(TEST))


def test_entropy_minimization_changes_only_normalization_layers_of_a_copy(frozen):
    before = {name: value.clone() for name, value in frozen.network.state_dict().items()}
    site = apply_shift(TEST, Shift("gaussian", 0.3))
    adapted = adaptation.minimize_entropy(frozen, site, 2)
    weights = dict(adapted.network.named_parameters())
    changed = {name for name, weight in weights.items() if not weight.equal(before[name])}
    assert changed == {name for name in weights if ".adn.N." in name}
    assert adapted(site).tolist() != frozen(site).tolist()
    torch.testing.assert_close(frozen.network.state_dict(), before)


def write_and_read_target(directory, **columns):
    write_patch_set(replace(TEST, index=TEST.index.assign(**columns)), directory / "site")
    return read_target_domain(directory / "site", 2)


def test_target_without_split_gets_ten_feedback_rows(tmp_path):
    target = write_and_read_target(
        tmp_path, label=np.where(np.arange(len(TEST)) < 14, TEST.label, "")
    )
    assert (len(target.feedback), len(target.scored)) == (10, len(TEST) - 10)
    assert target.feedback.rows.max() < 14
    assert not set(target.scored.patient[target.measurable]) & set(target.feedback.patient)


def test_unlabelled_target_is_valid_but_unlabelled_feedback_is_not(tmp_path):
    assert len(write_and_read_target(tmp_path / "a", label="").feedback) == 0
    with pytest.raises(InputError, match="train rows are the feedback"):
        write_and_read_target(
            tmp_path / "b", label="", split=np.where(np.arange(len(TEST)) < 4, "train", "")
        )


def test_corrector_widget_updates_scores_in_jupyterlab(tmp_path, browser, monkeypatch):
    write_patch_set(TEST[:3], tmp_path / "set")
    code = """
import lungbook, numpy as np
from lungbook.views.feedback import Corrector
rule = lambda draws, labels: np.full((1, 3), np.log(3) * labels.sum())
Corrector(lungbook.load_nodules("set"), {"sum": rule}, np.zeros(3))"""
    with jupyter_lab(tmp_path, monkeypatch, code) as url:
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        run_all(page, url)
        page.get_by_text("score 0.50 (+0.00)").nth(2).wait_for()
        for card, caption in ((1, "score 0.75 (+0.25)"), (2, "score 0.90 (+0.40)")):
            page.locator(".widget-dropdown select").nth(card).select_option("nodule")
            page.get_by_text(caption).nth(2).wait_for()
        assert page.get_by_text("score 0.90").count() == 3
        page.close()
