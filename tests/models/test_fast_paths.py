"""`accelerate` preserves a network's function and gradients."""

import copy
import json

import pytest
import torch
from dicom_files import SCAN, write_series
from torch import nn

from lungbook import Hardware, ResNet50, accelerate, cli, fit, recipe
from lungbook.models.compact import CompactNet
from lungbook.models.fast.small_maps import SmallMapConv3d

DEVICE = Hardware.detect().device


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_equivalent(plain, image):
    """Compare the outputs, first and second derivatives, and BatchNorm statistics."""
    plain = plain.double().to(DEVICE)
    trained = copy.deepcopy(plain)
    results = []
    for network in (plain, accelerate(trained)):
        inputs = image.double().to(DEVICE).requires_grad_()
        output = network(inputs)
        weighted_sum = (
            output * torch.arange(output.numel()).cos().view(output.shape).to(DEVICE)
        ).sum()
        first = torch.autograd.grad(
            weighted_sum, [inputs, *network.parameters()], create_graph=True
        )
        second = torch.autograd.grad(first[0].square().sum(), next(network.parameters()))
        results.append([output, *first, *second])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(trained.state_dict(), plain.state_dict())
    assert results[0][1].abs().max() > 1e-4


@pytest.mark.parametrize("shape", [(32, 32, 32), (16, 24, 32)])
def test_accelerated_resnet_matches_plain(shape):
    plain = ResNet50(3, 0.125)
    for name, weight in plain.named_parameters():
        if "bn3.weight" in name:  # Initialised to zero, which would disable every residual.
            nn.init.normal_(weight)
    plain.head[2].p = 0
    assert_equivalent(plain, torch.randn(4, 1, *shape))


def test_accelerated_compact_net_matches_plain():
    plain = CompactNet(3, (4, 4, 4))
    plain.head[0].p = 0
    assert_equivalent(plain, torch.randn(3, 1, 16, 16, 16))


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2}, {"groups": 2}, {"stride": (1, 2, 2)}, {"bias": True}, {"padding": 2}],
)
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("side", [1, 2])
def test_small_map_convolution_matches_conv3d(options, kernel, side):
    plain = nn.Conv3d(6, 4, kernel, **{"padding": kernel // 2, "bias": False} | options)
    assert_equivalent(plain, torch.randn(2, 6, side, side, side))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_accelerate_supports_weight_normalisation():
    plain, image = nn.utils.weight_norm(nn.Conv3d(2, 3, 1, bias=False)), torch.randn(1, 2, 2, 2, 2)
    torch.testing.assert_close(accelerate(plain)(image), plain(image))


def test_accelerate_and_fit_leave_network_layers_unchanged(discs):
    plain = ResNet50(3, 0.25)
    assert any(type(layer) is SmallMapConv3d for layer in accelerate(plain).modules())
    assert not any(type(layer) is SmallMapConv3d for layer in plain.modules())
    model = fit(recipe("resnet_2d", discs, "smoke"), discs)
    assert repr(model.network) == repr(model.recipe.network())


def test_bench_command_writes_json(tmp_path, capsys):
    write_series(SCAN, tmp_path / "series", InstanceNumber=1)  # MONAI requires this tag.
    options = ["--scan", str(tmp_path / "series"), "--json", str(tmp_path / "bench.json")]
    assert cli.main(["bench", "read_ct", *options]) == 0
    [record] = json.loads((tmp_path / "bench.json").read_text())
    assert list(record) == ["name", "stock", "ours", "unit", "ratio", "peak_share"]
    assert record["ratio"] == pytest.approx(record["ours"] / record["stock"])
    assert cli.main(["bench", "resnet"]) == 2
    assert "Did you mean 'resnet3d'" in capsys.readouterr().err
