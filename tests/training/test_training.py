from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import make_discs
from monai.losses import ContrastiveLoss, DiceCELoss, DiceLoss, FocalLoss
from monai.networks.nets import Classifier as MonaiClassifier
from monai.transforms import Compose, RandGaussianNoise
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

import lungbook
from lungbook import Hardware, Recipe, Schedule, fit
from lungbook.augment import Frame, RandTurn, Window
from lungbook.data.patch_set import PatchSet
from lungbook.models.compact import CompactNet
from lungbook.training import trainer
from lungbook.training.calibration import fit_calibration
from lungbook.training.cross_validation import fit_per_split
from lungbook.training.losses import compute_loss
from lungbook.utils import cache

pytestmark = pytest.mark.usefixtures("fresh_home")

RECIPE = Recipe(
    network=lambda: CompactNet(2, [4, 8]),
    dims=2,
    frame=Frame(16),
    schedule=Schedule(steps=40, batch_size=8, learning_rate=0.02),
    augment=Compose([RandTurn(90)]),
)


def test_network_learns_separable_classes(discs):
    train, val, test = discs.split()
    assert list(fit(RECIPE, train, val)(test) >= 0.5) == list(test.label == 1)


def test_custom_network_and_transform_are_reproducible(discs, tmp_path, monkeypatch):
    recipe = replace(
        RECIPE,
        network=lambda: MonaiClassifier((1, 16, 16), 2, (4, 8), (2, 2), norm="batch"),
        augment=Compose([RandGaussianNoise(prob=1.0)]),
    )
    first = fit(recipe, discs)(discs)
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "other"))
    assert np.array_equal(fit(recipe, discs)(discs), first)
    assert roc_auc_score(discs.label, first) == 1


def test_resumed_run_equals_uninterrupted_run(discs, tmp_path, monkeypatch):
    uninterrupted = fit(RECIPE, discs)
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    store, saves = cache.Entry.store, []

    def interrupt_once(path, value):
        saves.append(path)
        if len(saves) == 25:
            raise KeyboardInterrupt
        store(path, value)

    monkeypatch.setattr(cache.Entry, "store", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        fit(RECIPE, discs)
    resumed = fit(RECIPE, discs)
    assert len(saves) == RECIPE.schedule.steps + 1
    assert resumed.history.losses == uninterrupted.history.losses
    assert np.array_equal(resumed(discs), uninterrupted(discs))


def test_cache_key_depends_on_content_only(discs, fresh_home):
    short_recipe = replace(RECIPE, schedule=Schedule(steps=1, batch_size=4))

    def fit_and_count_entries(recipe=short_recipe, patches=discs, **options):
        fit(recipe, patches, **options)
        return len([p for p in (fresh_home / "cache" / "networks").iterdir() if not p.suffix])

    assert fit_and_count_entries() == 1
    renamed = PatchSet.of(
        discs.hu, discs.index.assign(patient="x"), replace(discs.origin, name="y")
    )
    assert fit_and_count_entries(replace(short_recipe, name="other", views=8), renamed) == 1
    relabelled = PatchSet.of(discs.hu, discs.index.assign(label=1 - discs.label), discs.origin)
    assert fit_and_count_entries(patches=relabelled) == 2
    assert fit_and_count_entries(patches=PatchSet.of(discs.hu + 1, discs.index, discs.origin)) == 3
    assert fit_and_count_entries(seed=1) == 4
    assert fit_and_count_entries(replace(short_recipe, augment=Compose([RandTurn(10)]))) == 5
    assert (
        fit_and_count_entries(
            hardware=replace(Hardware.detect(), threads=Hardware.detect().threads + 1)
        )
        == 6
    )


def test_test_rows_do_not_leak_into_training_or_calibration(discs, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    discs.index["split"] = np.where(discs.rows < 60, "train", "test")
    probe = make_discs(2)

    def fit_and_score(patches):
        [model] = fit_per_split(RECIPE, patches.folds(1))
        return model(probe).tolist()

    def corrupt_rows(rows):
        """Negate pixels and flip labels. Subsets share one array, so a wrong index reads these."""
        hu, label = discs.hu, discs.label.copy()
        hu[rows], label[rows] = -hu[rows], 1 - label[rows]
        return PatchSet.of(hu, discs.index.assign(label=label), discs.origin)

    assert (
        fit_and_score(discs)
        == fit_and_score(corrupt_rows(slice(60, 80)))
        != fit_and_score(corrupt_rows(slice(4)))
    )


def make_constant_network(*logits):
    """Make a network whose initial output is `logits` for every patch."""
    layer = nn.Linear(256, len(logits))
    layer.weight.data.zero_(), layer.bias.data.copy_(torch.tensor(logits))
    return nn.Sequential(nn.Flatten(), layer)


CROSS_ENTROPY = (np.log(1 + np.e) + np.log(1 + 1 / np.e)) / 2
"""The cross-entropy of a balanced batch whose log-odds are all 1."""
BALANCED_BATCH = torch.tensor([[[0.0], [1.0]]] * 2), torch.tensor([0.0, 1.0])[:, None, None]


@pytest.mark.parametrize(
    ("loss", "initial_loss"),
    [
        (nn.CrossEntropyLoss(), CROSS_ENTROPY),
        (nn.CrossEntropyLoss(torch.tensor([0.001, 1.0])), 0.3143),
        (lambda logits, label: functional.cross_entropy(logits, label), CROSS_ENTROPY),
        (nn.NLLLoss(), CROSS_ENTROPY),
        (nn.BCEWithLogitsLoss(), CROSS_ENTROPY),
        (lambda z, y: (functional.softplus(z) - z * y).mean(), CROSS_ENTROPY),
        (lambda z, y: functional.softplus(z[y == 0] - z[y == 1, None]).mean(), np.log(2)),
        (FocalLoss(to_onehot_y=True), FocalLoss(to_onehot_y=True)(*BALANCED_BATCH)),
        (FocalLoss(), FocalLoss(to_onehot_y=True)(*BALANCED_BATCH)),
        (
            DiceLoss(to_onehot_y=True, softmax=True),
            DiceLoss(True, True, softmax=True)(*BALANCED_BATCH),
        ),
        (
            DiceCELoss(to_onehot_y=True, softmax=True),
            DiceCELoss(True, True, softmax=True)(*BALANCED_BATCH),
        ),
    ],
)
def test_supported_losses_have_expected_initial_value_and_train(discs, loss, initial_loss):
    model = fit(replace(RECIPE, network=make_constant_network(0.0, 1.0), loss=loss), discs)
    assert model.history.losses[0] == pytest.approx(float(initial_loss), abs=1e-3)
    assert roc_auc_score(discs.label, model(discs)) > 0.95


class SubclassedLoss(nn.CrossEntropyLoss):
    pass


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "loss",
    [
        SubclassedLoss(label_smoothing=0.2),
        partial(functional.cross_entropy, label_smoothing=0.2),
        lambda logits, label: functional.cross_entropy(logits, label, label_smoothing=0.2),
        lambda logits, label: nn.CrossEntropyLoss(label_smoothing=0.2)(logits, label.long()),
    ],
)
def test_wrapped_cross_entropy_equals_direct_call(loss, class_count):
    outputs = torch.randn(6, class_count, generator=torch.Generator().manual_seed(0))
    label = torch.arange(6) % class_count
    expected = functional.cross_entropy(outputs, label, label_smoothing=0.2)
    torch.testing.assert_close(compute_loss(loss, outputs, label.float()), expected)


def test_custom_loss_is_called_once_per_step(discs):
    shapes = []

    def record_shapes(logits, label):
        shapes.append((logits.shape, label.shape))
        return functional.binary_cross_entropy_with_logits(logits, label)

    fit(replace(RECIPE, loss=record_shapes, schedule=Schedule(steps=2, batch_size=8)), discs)
    assert shapes == [((8,), (8,))] * 2


def test_cross_entropy_accepts_single_logit(discs):
    model = fit(
        replace(RECIPE, network=make_constant_network(1.0), loss=nn.CrossEntropyLoss()), discs
    )
    assert model.history.losses[0] == pytest.approx(CROSS_ENTROPY)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.BCELoss(), "BCELoss does not take logits"),
        (functional.binary_cross_entropy, "binary_cross_entropy does not take logits"),
        (nn.SoftMarginLoss(), "SoftMarginLoss does not take logits and class labels"),
        (nn.CrossEntropyLoss(reduction="none"), r"scalar tensor, got shape \(8,\)"),
        (DiceLoss(to_onehot_y=True), "DiceLoss gets logits, so it needs softmax=True"),
        (ContrastiveLoss(), "ContrastiveLoss does not take logits"),
        (lambda logits, label: 1.0, "scalar tensor, got 1.0"),
    ],
)
def test_unsupported_loss_is_rejected(discs, loss, message):
    with pytest.raises(lungbook.InputError, match=message):
        fit(replace(RECIPE, loss=loss), discs)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda discs: fit(RECIPE, discs.with_labels(discs.rows % 6)),
        lambda discs: fit(RECIPE, discs, discs.with_labels(discs.label - 1)),
        lambda discs: lungbook.fit_memory_network(np.eye(6), 2 * np.arange(6), steps=1),
        lambda discs: lungbook.MemoryNetwork(2)(torch.ones(1, 6, 2), torch.arange(6.0)[None]),
        lambda discs: Schedule(steps=0),
        lambda discs: Schedule(steps=1, learning_rate=np.nan),
        lambda discs: replace(RECIPE, views=9),
        lambda discs: Frame(32, -1),
        lambda discs: Window(400, -1000),
    ],
)
def test_invalid_arguments_are_rejected(discs, attempt):
    with pytest.raises(lungbook.InputError):
        attempt(discs)


@pytest.mark.parametrize("name", ["alexnet_2d", "resnet_2d", "alexnet_3d", "resnet_3d"])
def test_partial_batches_train_and_score(name, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    patches = make_discs(3, 3, dims=3)
    model = fit(lungbook.recipe(name, patches, "smoke"), patches)
    assert model(patches[:1]) == pytest.approx(model(patches)[:1], abs=1e-2)


def test_calibration_is_independent_of_prevalence():
    rng = np.random.default_rng(0)
    label = (rng.random(40_000) < 0.1).astype(int)
    evidence = rng.normal(2 * label - 1)  # The balanced log-odds are exactly twice this.
    slope, intercept = fit_calibration(3 * evidence - 4, label)
    assert expit(slope * (3 * np.array([0, 1]) - 4) + intercept) == pytest.approx(
        expit([0, 2]), abs=0.02
    )


def test_training_preserves_global_random_state(discs):
    before = torch.get_rng_state()
    fit(replace(RECIPE, schedule=Schedule(steps=2)), discs)
    assert torch.equal(torch.get_rng_state(), before)


def test_wrong_output_count_is_rejected(discs):
    wide = replace(RECIPE, network=lambda: nn.Sequential(nn.Flatten(), nn.Linear(256, 10)))
    with pytest.raises(lungbook.InputError, match="10 values"):
        fit(wide, discs)


def test_float32_can_be_forced(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Hardware.detect().bfloat16
    assert not Hardware.detect(float32=True).bfloat16


def test_network_learns_in_bfloat16(discs):
    model = fit(RECIPE, discs, hardware=replace(Hardware.detect(), bfloat16=True))
    assert roc_auc_score(discs.label, model(discs)) == 1


def test_recipe_accepts_network_instance_and_transform_list(discs):
    network = CompactNet(2, [4, 8])
    before = network.head[1].weight.clone()
    model = fit(replace(RECIPE, network=network, augment=[RandTurn(90)]), discs)
    assert roc_auc_score(discs.label, model(discs)) == 1
    assert torch.equal(network.head[1].weight, before)


def test_three_channel_network_is_rejected(discs):
    with pytest.raises(lungbook.InputError, match=r"\(8, 1, 16, 16\).*one input channel"):
        fit(replace(RECIPE, network=nn.Conv2d(3, 1, 16)), discs)


@pytest.mark.parametrize("name", ["alexnet_3d", "resnet_3d", "recommended"])
def test_accelerated_3d_networks_run_in_bfloat16(name, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    patches = make_discs(1, 2, dims=3)
    recipe = replace(lungbook.recipe(name, patches), schedule=Schedule(steps=1, batch_size=2))
    model = fit(recipe, patches, hardware=replace(Hardware.detect(), bfloat16=True))
    exact = fit(recipe, patches, hardware=replace(model.hardware, bfloat16=False))
    assert model(patches) == pytest.approx(exact(patches), abs=0.05)


def test_bug_in_a_network_keeps_its_exception(discs):
    class Broken(torch.nn.Linear):
        def forward(self, image):
            return image @ image.double()

    recipe = lungbook.Recipe(network=Broken(2, 1), dims=2, schedule=lungbook.Schedule(steps=1))
    with pytest.raises(RuntimeError, match="expected"):
        lungbook.fit(recipe, discs)
