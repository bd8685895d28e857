import copy
import os
import pickle
import shutil
import subprocess
import sys
import time
import types
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import version

import numpy as np
import pytest
import torch
from conftest import make_discs
from torch import nn

from lungbook import InputError, Recipe, Schedule, cli, fit
from lungbook.adaptation.adaptation import minimize_entropy
from lungbook.augment import Frame
from lungbook.ct.scan import check_scan
from lungbook.data.cohort import _measure_scan
from lungbook.datasets.cohorts import make_phantom_cohort
from lungbook.screening.analysis import _analyse_cached
from lungbook.training import presets
from lungbook.training import trainer as training
from lungbook.training.episodes import fit_memory_network
from lungbook.utils import cache, fingerprint
from lungbook.utils.files import PACKAGE, write_atomically
from lungbook.utils.fingerprint import UnhashableError, compute_fingerprint

pytestmark = pytest.mark.usefixtures("fresh_home")


def test_notebook_code_has_no_fingerprint():
    namespace = {"__name__": "a_notebook", "nn": nn}
    exec("class Net(nn.Module): pass\ndef loss(logit, label): pass", namespace)
    with pytest.raises(UnhashableError, match="Net is your own code"):
        compute_fingerprint(nn.Sequential(namespace["Net"]()))
    with pytest.raises(UnhashableError, match="loss is your own code"):
        compute_fingerprint(partial(namespace["loss"]))


def test_fingerprint_depends_on_layer_order_and_not_on_identity():
    layers = {"a": nn.ReLU(), "b": nn.Linear(2, 2)}
    forward, backward = (
        nn.Sequential(OrderedDict(order(layers.items()))) for order in (list, reversed)
    )
    assert compute_fingerprint(forward) == compute_fingerprint(copy.deepcopy(forward))
    assert compute_fingerprint(forward) != compute_fingerprint(backward)


def test_edited_source_disables_the_cache_and_changes_the_key(tmp_path, monkeypatch):
    source = tmp_path / "module.py"
    source.write_text("GAIN = 1")
    monkeypatch.setattr(fingerprint, "SOURCE_FILES", [source])
    monkeypatch.setattr(fingerprint, "_STAMPS_AT_IMPORT", [source.stat().st_mtime_ns])
    monkeypatch.setattr(
        fingerprint, "_hash_installation", fingerprint._hash_installation.__wrapped__
    )
    before = cache.Entry.from_key("kind", 1).name
    source.write_text("GAIN = 2")
    os.utime(source, ns=(0, 0))
    assert (
        cache.Entry.from_key("kind", 1).reason
        == "lungbook's source has changed since it was imported"
    )
    monkeypatch.setattr(fingerprint, "_STAMPS_AT_IMPORT", [0])
    assert cache.Entry.from_key("kind", 1).name not in (before, "")


@pytest.mark.integration
def test_training_is_shared_between_processes():
    code = (
        "import lungbook; from lungbook.datasets.synthetic.nodules import make_phantoms;"
        "patches = make_phantoms(4); recipe = lungbook.recipe('resnet_2d', patches, 'smoke');"
        "print(lungbook.fit(recipe, patches).history.seconds)"
    )
    runs = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"]
    first, second = (float(run.communicate()[0]) for run in runs)
    assert first == second


def test_every_cached_function_has_a_fingerprint():
    sources = (path for path in PACKAGE.rglob("*.py") if "cache" in path.read_text("utf-8"))
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in sources]
    members = [item for name in names for item in vars(import_module(name)).values()]
    wrapper = cache.cached(len).__code__
    functions = [item for item in members if getattr(item, "__code__", None) is wrapper]
    functions += [
        fit,
        fit_memory_network,
        minimize_entropy,
        _analyse_cached,
        _measure_scan,
        check_scan,
    ]
    assert len({compute_fingerprint(function) for function in functions}) >= 25


def compute_square(number, log):
    with open(log, "a") as file:
        file.write("x")
    time.sleep(0.1)
    return number**2


@pytest.fixture
def square(tmp_path, monkeypatch):
    """A function that returns the cached square of 3, and the number of computations so far."""
    monkeypatch.setitem(fingerprint.LIBRARIES, __name__, "pytest")
    log = tmp_path / "log"
    return lambda _=None: (cache.cached(compute_square)(3, log), len(log.read_text()))


def test_concurrent_callers_compute_once(square):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(square, "ab")) == [(9, 1), (9, 1)]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:6],
        lambda data: data.replace(b"K\x09", b"K\x00"),  # Still a pickle, of another number.
        lambda _: (
            cache._compute_checksum(b"cnot_installed\nTable\n.") + b"cnot_installed\nTable\n."
        ),
        lambda _: pickle.dumps(4),
    ],
)
def test_corrupt_entry_is_recomputed(square, corrupt):
    square()
    [entry] = (path for path in cache.get_directory().glob("compute_square/*") if not path.suffix)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert square() == square() == (9, 2)


def test_the_cache_can_be_switched_off(square, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    assert [square(), square()] == [(9, 1), (9, 2)]
    assert make_phantom_cohort((1, 0, 0)).load_volume(0)[0].shape == (35, 128, 128)
    assert not cache.get_directory().exists()
    monkeypatch.setenv("LUNGBOOK_CACHE", "of")
    with pytest.raises(InputError, match="Did you mean 'off'"):
        square()


def test_cache_command_reports_sizes_and_keeps_downloads(fresh_home, capsys):
    cache.Entry.from_key("networks", 1).store(bytes(2_500_000))
    (fresh_home / "downloads").mkdir()
    assert cli.main(["cache"]) == cli.main(["cache", "clear"]) == cli.main(["cache"]) == 0
    output = capsys.readouterr().out
    assert (
        output.index("2.5 MB  networks")
        < output.index("Removed 2.5 MB")
        < output.index("holds 0.0")
    )
    assert (fresh_home / "downloads").exists()


def make_small_recipe(network, **changes):
    schedule = Schedule(steps=3, batch_size=4, learning_rate=0.05)
    return Recipe(network=network, dims=2, frame=Frame(8), schedule=schedule, **changes)


def make_plain_network():
    body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
    return nn.Sequential(body, nn.Flatten(), nn.Linear(72, 1))


def test_frozen_layers_change_the_key_and_keep_their_statistics(discs):
    network = make_plain_network()
    network[0].requires_grad_(False)
    frozen = fit(make_small_recipe(network), discs).network
    torch.testing.assert_close(frozen[0].state_dict(), network[0].state_dict())
    assert not torch.equal(frozen[2].weight, network[2].weight)
    unfrozen = fit(make_small_recipe(network.requires_grad_(True)), discs).network
    assert not torch.equal(unfrozen[0][0].weight, network[0][0].weight)
    assert unfrozen[0][1].running_mean.any()
    with pytest.raises(InputError, match="no weight to train"):
        fit(make_small_recipe(network.requires_grad_(False)), discs)


@dataclass(eq=False)
class Scaled(nn.Module):
    width: int = 64

    def __post_init__(self):
        super().__init__()
        self.layer, self.settings = nn.Linear(self.width, 1), types.ModuleType("settings")
        self.settings.gain = 1

    def forward(self, image):
        return self.layer(image.flatten(1)) * self.settings.gain


def test_scores_reflect_changes_to_a_custom_network(discs):
    model = fit(make_small_recipe(Scaled), discs)
    before = model.logits(discs)
    model.network.settings.gain = 2
    assert model.logits(discs) == pytest.approx(2 * before)
    model.network.layer.bias.data += 1
    assert model.logits(discs) == pytest.approx(2 * before + 2, abs=1e-5)


def test_custom_loss_bypasses_cache(discs, tmp_path):
    def compute_loss(logit, label):
        weight = float((tmp_path / "weight").read_text())
        return weight * nn.functional.binary_cross_entropy_with_logits(logit, label)

    first_losses = []
    for weight in "13":
        (tmp_path / "weight").write_text(weight)
        first_losses.append(
            fit(make_small_recipe(make_plain_network, loss=compute_loss), discs).history.losses[0]
        )
    assert first_losses[1] == pytest.approx(3 * first_losses[0])


def test_hooks_patches_and_in_place_edits_invalidate_scores(discs, monkeypatch):
    model = fit(make_small_recipe(make_plain_network), discs)
    before = model.logits(discs)
    with model.network.register_forward_hook(lambda _, __, output: output + 1):
        assert model.logits(discs) == pytest.approx(before + 1, abs=1e-5)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", lambda _, x: x[:, :1] * 0)
        assert not model.logits(discs).any()
    discs.pixels[0] = discs.pixels[1]
    assert model.logits(discs)[0] == pytest.approx(before[1])


@pytest.mark.parametrize("name", presets.NAMES)
def test_preset_networks_are_cached(name):
    patches = make_discs(1, 2, dims=3)
    recipe = replace(presets.recipe(name, patches), schedule=Schedule(steps=1, batch_size=2))
    first = fit(recipe, patches)
    first(patches)
    assert fit(recipe, patches).history.seconds == first.history.seconds
    assert {"networks", "compute_outputs"} <= set(cache.get_sizes())


def test_cache_can_be_deleted_while_in_use(discs, monkeypatch):
    cohort = make_phantom_cohort((2, 0, 0))
    before = cohort.load_volume(1)[0]
    shutil.rmtree(cache.get_directory())
    assert np.array_equal(cohort.load_volume(1)[0], before)

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: cache.clear_cache())
    assert len(fit(make_small_recipe(make_plain_network), discs).history.losses) == 3


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(OSError, match="full"),
        write_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.write_text("ne")
        raise OSError("The disk is full.")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_library_version_is_part_of_every_key(monkeypatch):
    monkeypatch.setattr(
        fingerprint, "_hash_installation", fingerprint._hash_installation.__wrapped__
    )
    before = cache.Entry.from_key("kind", 1).name
    monkeypatch.setattr(
        fingerprint, "version", lambda name: "0" if name == "monai" else version(name)
    )
    assert cache.Entry.from_key("kind", 1).name not in (before, "")
