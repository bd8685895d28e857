from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_volume
from hypothesis import given
from hypothesis import strategies as st
from notebook_code import load_definitions
from sklearn.metrics import f1_score

import lungbook
from lungbook import InputError, cli, load_volumes, metrics
from lungbook.book import published
from lungbook.ct import densitometry
from lungbook.datasets.synthetic.emphysema import EMPHYSEMA_SUBTYPES, SyntheticChest
from lungbook.models.convlstm import ConvLSTM, ConvLSTMNet
from lungbook.models.mil import MIL, mil_pool
from lungbook.training import batch_loader
from lungbook.training.density_profile import fit_profile, make_estimators
from lungbook.training.exported import export_estimator, predict_probability
from lungbook.training.scan_presets import PAPER_MODELS, make_scan_recipe
from lungbook.utils import cache

notebook = load_definitions("emphysema")


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_published_parameter_counts(name):
    state = make_scan_recipe(name, 1, "paper").network().state_dict()
    # Keras counts BatchNorm's running means and variances too.
    count = sum(v.numel() for k, v in state.items() if not k.endswith("num_batches_tracked"))
    assert count == published.EMPHYSEMA.loc[name, "parameters"]


@pytest.mark.parametrize(
    ("descending", "reached"), [((0, 1, 0, 1), range(7)), ((0,) * 4, range(3, 7))]
)
def test_slice_influences_states_only_in_processing_direction(descending, reached):
    torch.manual_seed(0)
    units = ConvLSTMNet((7, 32, 32), 4, descending).double().eval().units
    maps = torch.rand(1, 7, 1, 32, 32).double()
    changed = maps.clone()
    changed[:, 3] += 1
    is_changed = (units(changed) - units(maps))[0].flatten(1).abs().amax(1) > 0
    assert is_changed.nonzero().ravel().tolist() == list(reached)


@given(st.lists(st.floats(0.001, 0.9), min_size=1, max_size=8))
def test_pooling_matches_paper_formulas(p):
    logits = torch.tensor([p], dtype=torch.float64).logit()
    probabilities = [mil_pool(logits, name).sigmoid().item() for name in ("max", "mean", "product")]
    assert probabilities == pytest.approx([max(p), np.mean(p), 1 - np.prod(1 - np.array(p))])


def test_product_pooling_starts_at_half_and_never_saturates():
    assert MIL("product", (35, 16, 16), 2).score.bias.sigmoid().item() == pytest.approx(
        0.0196, abs=1e-4
    )
    logits = torch.full((2, 35), 30.0).mul(torch.tensor([[1], [-2]])).requires_grad_()
    mil_pool(logits, "product").sum().backward()
    assert (logits.grad > 0.01).all()


def test_skip_blank_ignores_zero_slices():
    volume = torch.zeros(1, 1, 6, 16, 16)
    volume[:, :, 2:4] = torch.rand(2, 16, 16)
    network = MIL("product", (6, 16, 16), 2, skip_blank=True).eval()
    torch.testing.assert_close(network(volume), network(volume[:, :, 2:4]))
    network.skip_blank = False
    assert network(volume) > network(volume[:, :, 2:4]) + 0.5


def test_conv_lstm_equals_torch_lstm_on_one_pixel():
    conv_lstm, lstm = ConvLSTM(2, 3), torch.nn.LSTM(2, 3, batch_first=True)
    with torch.no_grad():
        lstm.weight_ih_l0[:], lstm.weight_hh_l0[:] = conv_lstm.gates.weight[..., 1, 1].split(
            [2, 3], 1
        )
        lstm.bias_ih_l0[:], lstm.bias_hh_l0[:] = conv_lstm.gates.bias, 0
    maps = torch.randn(2, 5, 2, 1, 1)
    torch.testing.assert_close(conv_lstm(maps).flatten(2), lstm(maps.flatten(2))[0])
    conv_lstm.descending = True
    torch.testing.assert_close(conv_lstm(maps).flatten(2), lstm(maps.flatten(2).flip(1))[0].flip(1))


@pytest.mark.parametrize("name", ["conv_lstm_shuffled", "cnn_3d", "mil_attention"])
def test_scan_model_round_trips_and_gives_slice_evidence(name, tmp_path):
    train, val, test = load_volumes(profile="smoke").split()
    model = lungbook.fit(lungbook.recipe(name, train, "smoke"), train, val)
    lungbook.save_model(model, tmp_path / "model")
    loaded = lungbook.load_model(tmp_path / "model")
    assert loaded(test) == pytest.approx(model(test))
    assert notebook.compute_slice_evidence(loaded, test).shape == (len(test), 35)
    with pytest.raises(InputError, match="lung mask"):
        loaded(test.load_volume(test.rows[0])[0])


def test_batch_loader_rereads_scans_beyond_memory_limit(monkeypatch):
    train = load_volumes(profile="smoke").split()[0]
    recipe, rows = lungbook.recipe("mil_max", train, "smoke"), np.array([3, 0, 5, 3, 5, 0])
    expected = torch.cat(list(batch_loader.BatchLoader.from_recipe(recipe, train)))[rows]
    monkeypatch.setitem(batch_loader.MAX_CACHED_BYTES, "cpu", 2 * expected[0].nbytes)
    assert torch.equal(batch_loader.BatchLoader.from_recipe(recipe, train).read(rows)[0], expected)


def test_array_and_cohort_scores_match_without_lung_mask():
    train = load_volumes(profile="smoke").split()[0]
    model = lungbook.fit(
        replace(lungbook.recipe("mil_max", train, "smoke"), lungs_only=False), train
    )
    assert model(train.load_volume(1)[0]) == pytest.approx(model(train)[[1]], abs=1e-5)


def test_laa_and_perc15_on_known_values():
    hu = np.r_[np.arange(-1000, -800), 40, 40, -1000].reshape(1, 1, -1)
    assert densitometry.compute_laa_and_perc15(hu, np.arange(203).reshape(hu.shape) < 202) == (
        0.25,
        -971,
    )


def test_f1_variants_and_youden_threshold():
    label, score = np.array([0, 0, 0, 0, 1, 1]), np.array([0.1, 0.2, 0.3, 0.8, 0.7, 0.9])
    weights = np.ones((1, 6))
    assert metrics.f1(label, score, weights) == pytest.approx(f1_score(label, score > 0.5))
    assert metrics.rates_harmonic_mean(label, score, weights) == pytest.approx(6 / 7)
    assert metrics.youden(label, score) == pytest.approx(0.5)
    assert published.EMPHYSEMA.loc["conv_lstm", "f1"] == pytest.approx(0.62, abs=0.005)


@pytest.mark.parametrize("kind", EMPHYSEMA_SUBTYPES)
def test_phantom_disease_is_local_and_darker(kind):
    healthy, diseased = SyntheticChest(1, "none").read(), SyntheticChest(1, kind).read()
    assert not healthy.disease.any()
    assert (diseased.hu - healthy.hu)[diseased.disease].mean() < -30
    assert np.median(np.abs(diseased.hu - healthy.hu)) == 0


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Six patients; the first has two scans, which are one chest in two formats and axis orders."""
    directory, rows = tmp_path_factory.mktemp("cohort"), []
    for number in range(6):
        write_volume(
            SyntheticChest(number, ["none", "paraseptal"][number % 2]).read(),
            directory / f"{number}.nii",
        )
        rows.append(
            (f"{number}.nii", f"p{number}", number % 2, ["train", "val", "test"][number // 2])
        )
    write_volume(SyntheticChest(0, "none").read(), directory / "turned.mha", "ASR")
    rows.append(("turned.mha", "p0", 0, "train"))
    pd.DataFrame(rows, columns=["image", "patient", "label", "split"]).to_csv(
        directory / "t.csv", index=False
    )
    return directory / "t.csv"


def test_cohort_is_independent_of_format_and_orientation(table):
    cohort = load_volumes(table)
    assert cohort.load_volume(0)[0].shape == (35, 128, 128)
    assert np.abs(cohort.load_volume(0)[0] - cohort.load_volume(6)[0]).max() <= 1
    np.testing.assert_allclose(cohort.profiles[0], cohort.profiles[6], atol=0.5)
    assert cohort.index.loc[0, "laa950"] == cohort.index.loc[6, "laa950"]
    assert cohort.index["litres"].between(2, 5).all()
    assert cli.main(["data", "check", str(table)]) == 0


def test_only_corrupt_cache_entries_are_rebuilt(table):
    cohort = load_volumes(table)
    files = [cache.get_directory() / cohort.prepared[row].entry.name for row in (2, 3)]
    before, modified_ns = cohort.load_volume(2)[0], files[1].stat().st_mtime_ns
    files[0].write_bytes(files[0].read_bytes()[:-5000] + bytes(5000 * [1]))
    assert np.array_equal(load_volumes(table).load_volume(2)[0], before)
    assert files[1].stat().st_mtime_ns == modified_ns


def test_one_error_lists_all_unreadable_scans(table):
    (table.parent / "cut.nii").write_bytes((table.parent / "0.nii").read_bytes()[:9000])
    bad = table.with_name("bad.csv")
    bad.write_text(table.read_text() + "cut.nii,p7,1,train\ngone.nii,p8,0,train\n1.nii,p9,1,test\n")
    with pytest.raises(InputError) as error:
        load_volumes(bad)
    assert all(
        fragment in str(error.value) for fragment in ("cut.nii is cut off", "'gone.nii'", "'p9'")
    )
    bad.write_text(bad.read_text().replace("1.nii,p9,1,test\n", ""))
    cohort = load_volumes(bad, skip_unusable=True)
    assert (list(cohort.rows), cohort.origin.left_out) == (list(range(7)), 2)


def test_profile_model_fits_one_patient_per_class(table):
    train = load_volumes(table).split()[0]
    assert list(fit_profile(train)(train) > 0.5) == list(train.label == 1)


def test_profile_model_classifies_and_localises_disease():
    train, val, test = (cohort := load_volumes(profile="smoke")).split()
    model = fit_profile(cohort[: len(train) + len(val)])
    assert metrics.auc(test.label, model(test), np.ones((1, len(test)))) > 0.75
    diseased = train[train.label == 1]
    pairs = zip(model.compute_slice_evidence(diseased), diseased.truth > 1, strict=True)
    assert all(
        np.median(evidence[is_diseased]) > np.median(evidence[~is_diseased])
        for evidence, is_diseased in pairs
    )


def test_saved_models_score_paths_and_tables(table, tmp_path):
    cohort = load_volumes(table)
    train = load_volumes(profile="smoke").split()[0]
    network = lungbook.fit(lungbook.recipe("mil_max", train, "smoke"), train)
    for number, model in enumerate([network, fit_profile(train)]):
        lungbook.save_model(model, tmp_path / str(number))
        loaded = lungbook.load_model(tmp_path / str(number))
        assert loaded(table.parent / "1.nii") == pytest.approx(model(cohort)[[1]], abs=1e-5)
        assert loaded(str(table)) == pytest.approx(model(cohort), abs=1e-5)


@pytest.mark.parametrize("name", make_estimators(0))
def test_exported_estimator_matches_scikit_learn(name):
    features = np.random.default_rng(0).normal(3, 5, (90, 6))
    estimator = make_estimators(0)[name].fit(features[:60], features[:60, 0] > features[:60, 1])
    expected = estimator.predict_proba(features)[:, 1]
    assert predict_probability(export_estimator(estimator), features) == pytest.approx(expected)


def test_semi_synthetic_chests_are_split_by_their_source(table):
    sources = table.with_name("sources.csv")
    sources.write_text("image,patient\n0.nii,a\nturned.mha,a\n2.nii,b\n4.nii,c\n")
    cohort = load_volumes("semi-synthetic", profile="smoke", drawn_from=sources)
    parts = cohort.index.groupby("source")["split"].unique()
    assert list(map(list, parts)) == [["test"], ["val"], ["train"]]
    assert (cohort.origin.kind, cohort.origin.public) == ("synthetic", False)
    assert list(cohort.truth.sum(1) > 0) == list(cohort.label == 1)
    severe = replace(cohort.sources[1], kind="severe")
    healthy, diseased = replace(severe, kind="none").read(), severe.read()
    assert (diseased.hu - healthy.hu)[diseased.disease].mean() < -30
    assert np.median(np.abs(diseased.hu - healthy.hu)) == 0


def test_slice_order_task_only_permutes_slices():
    scans = load_volumes(profile="smoke")[:2]
    recipe = lungbook.recipe("conv_lstm", scans, "smoke")
    task = notebook.make_slice_order_task(recipe, scans, np.random.default_rng(0))
    ordered, shuffled = task[task.label == 0].hu, task[task.label == 1].hu
    assert not np.array_equal(ordered, shuffled)
    np.testing.assert_array_equal(np.sort(ordered, 1), np.sort(shuffled, 1))
