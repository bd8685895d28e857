"""Training on a CUDA GPU. These tests are skipped without one."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import make_discs
from monai import transforms as mt
from monai.losses import DiceLoss, FocalLoss
from monai.transforms import Compose

import lungbook
from lungbook import Schedule, fit
from lungbook.augment import BatchTransform, RandTurn, Window
from lungbook.datasets.cohorts import load_volumes
from lungbook.datasets.registry import load_masked_nodules
from lungbook.models.compact import CompactNet
from lungbook.models.fast.graphs import CudaGraphStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
SHORT = Schedule(steps=12, batch_size=4)
SCAN_RECIPES = ("conv_lstm", "mil_product", "cnn_3d")


def get_training_losses(name):
    if name == "mann":
        inputs = np.random.default_rng(0).normal(size=(40, 16))
        return lungbook.fit_memory_network(inputs, np.arange(40) % 2, steps=12).history.losses
    if name == "unet":
        return lungbook.fit_outliner(
            load_masked_nodules("phantoms", "smoke"), steps=12
        ).history.losses
    cases = load_volumes(profile="smoke") if name in SCAN_RECIPES else make_discs(dims=3)
    return fit(replace(lungbook.recipe(name, cases), schedule=SHORT), cases).history.losses


@pytest.mark.parametrize(
    "name", ["alexnet_2d", "resnet_3d", "recommended", "mann", "unet", *SCAN_RECIPES]
)
def test_cuda_graph_matches_eager_training(name, fresh_home, tmp_path, monkeypatch):
    replayed = get_training_losses(name)
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(CudaGraphStep, "WARM_UP_STEPS", SHORT.steps)
    assert replayed == get_training_losses(name)


def test_custom_transform_runs_at_every_step(discs, fresh_home):
    calls = []

    class CountingTransform(BatchTransform):
        def apply_to_batch(self, data):
            calls.append(1)
            return data

    recipe = lungbook.recipe("alexnet_2d", discs)
    fit(replace(recipe, schedule=SHORT, augment=Compose([CountingTransform()])), discs)
    assert len(calls) == SHORT.steps


def test_model_saved_on_gpu_scores_the_same_on_cpu(discs, tmp_path, monkeypatch):
    recipe = replace(lungbook.recipe("alexnet_2d", discs), schedule=SHORT)
    model = fit(recipe, discs)
    expected = model(discs)
    lungbook.save_model(model, tmp_path / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = lungbook.load_model(tmp_path / "model.safetensors")
    assert loaded.hardware.device == "cpu"
    assert loaded(discs) == pytest.approx(expected, abs=0.02)


def make_modified_network():
    network = CompactNet(2, [4, 8])
    network.head.append(torch.nn.BatchNorm1d(1, momentum=None))
    return network


@pytest.mark.parametrize(
    ("changes", "is_captured"),
    [
        ({}, True),
        ({"augment": [mt.RandFlip(0.5), mt.RandZoom(0.5), mt.CropForeground()]}, True),
        ({"augment": [mt.OneOf([RandTurn(90), mt.RandAffine(1, 0.5)])]}, True),
        ({"preprocess": [Window(), mt.Resize((12, 20)), mt.Rotate(0.4)]}, True),
        ({"loss": FocalLoss(alpha=0.25)}, False),
        ({"loss": FocalLoss(weight=[1.0, 2.0])}, False),
        ({"loss": DiceLoss(softmax=True, weight=[1.0, 2.0])}, False),
        ({"loss": torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))}, False),
        ({"network": make_modified_network}, False),
    ],
)
def test_library_components_train_as_without_capture(changes, is_captured, discs, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    recipe = replace(lungbook.recipe("alexnet_2d", discs), schedule=SHORT, **changes)
    with mock.patch.object(torch.cuda, "graph", wraps=torch.cuda.graph) as capture:
        losses = fit(recipe, discs).history.losses
    assert capture.called == is_captured
    monkeypatch.setattr(CudaGraphStep, "WARM_UP_STEPS", SHORT.steps)
    assert losses == pytest.approx(fit(recipe, discs).history.losses, rel=1e-3)


def test_batch_of_another_shape_bypasses_the_graph():
    step = CudaGraphStep(lambda values: values.sum())
    sizes = [4, 4, 4, 1, 4, 7]
    assert [step(torch.ones(size, device="cuda")).item() for size in sizes] == sizes
