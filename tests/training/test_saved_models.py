from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import make_discs, write_volume
from monai.networks import nets
from monai.networks.layers import Conv, Pool
from monai.transforms import Compose
from safetensors.torch import load_file, save_file
from torch import nn

import lungbook
from lungbook import InputError, fit, load_model, save_model
from lungbook.ct.lungs.mask import find_lungs
from lungbook.data.origin import Origin
from lungbook.datasets.synthetic.chest import make_phantom_chest
from lungbook.models.pretrained import PretrainedResNet
from lungbook.screening.detection import detect_findings
from lungbook.screening.networks import Networks
from lungbook.training import lineage, presets, serialization

PATCHES_2D, PATCHES_3D = make_discs(4), make_discs(2, 2, dims=3)
FORMAT_1 = Path(__file__).parents[1] / "model-format-1.safetensors"
MONAI_NETWORK = partial(nets.Classifier, (1, 32, 32), 2, channels=(2, 4), strides=(2, 2))


@pytest.fixture(autouse=True)
def disable_cache(monkeypatch):
    """Hashing and storing these networks takes longer than their one training step."""
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")


def train_model(name="resnet_2d", patches=PATCHES_2D, **changes):
    recipe = lungbook.recipe(name, patches, "smoke")
    schedule = lungbook.Schedule(steps=1, batch_size=4)
    return fit(replace(recipe, schedule=schedule, **changes), patches, patches)


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name, "patches": PATCHES_3D} for name in presets.NAMES),
        {"network": partial(PretrainedResNet, None)},
        {"network": MONAI_NETWORK},
    ],
)
def test_round_trip_preserves_scores(options, tmp_path):
    model, patches = train_model(**options), options.get("patches", PATCHES_2D)
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    np.testing.assert_allclose(loaded(patches), model(patches), atol=1e-6)
    assert loaded.trained_on["dataset"] == "discs"
    assert loaded.trained_on["patches"] == [len(patches) // 2] * 2
    assert loaded.trained_on["patients"] == len(set(patches.patient))


def test_format_1_file_loads():
    """Saved by release 0.2.0, from a tiny network trained on the synthetic discs."""
    assert load_model(FORMAT_1)(PATCHES_2D[:2]) == pytest.approx([0.171, 0.981], abs=0.02)


@pytest.mark.parametrize(("dims", "width"), [(2, 1 / 2), (3, 1 / 2), (2, 0.3), (2, 1)])
def test_resnet_loads_with_legacy_widths(tmp_path, dims, width):
    """Up to 0.4.0, ResNet50 was MONAI's ResNet with a custom stem, as built here."""
    legacy = lungbook.ResNet50(dims, width)
    legacy.features = nets.ResNet(
        "bottleneck", [3, 4, 6, 3], [16, 32, 64, 128], dims, 1,
        widen_factor=width, feed_forward=False, bias_downsample=False,
    )  # fmt: skip
    stem = legacy.features.conv1.out_channels
    legacy.features.conv1 = Conv["conv", dims](1, stem, 4, stride=2, padding=1, bias=False)
    legacy.features.maxpool = Pool["max", dims](2)
    legacy.head[0] = nn.Linear(legacy.features.in_planes, 50)
    model = train_model(f"resnet_{dims}d", PATCHES_3D, network=legacy)
    spec = {"class": "ResNet50", "args": [dims, width], "keywords": {}}
    with mock.patch.object(serialization, "_get_network_spec", return_value=spec):
        save_model(model, tmp_path / "earlier")

    with_factory = load_model(tmp_path / "earlier", network=lambda: lungbook.ResNet50(dims, width))
    save_model(load_model(tmp_path / "earlier"), tmp_path / "again")
    for loaded in (with_factory, load_model(tmp_path / "again")):
        np.testing.assert_allclose(loaded(PATCHES_3D), model(PATCHES_3D), atol=1e-5)


def test_centred_net_loads_under_legacy_class_name(tmp_path):
    model = train_model("compact_2d")
    spec = lineage.get_lineage(model.network).network | {"class": "SliceTwin"}
    with mock.patch.object(serialization, "_get_network_spec", return_value=spec):
        save_model(model, tmp_path / "earlier")
    np.testing.assert_allclose(
        load_model(tmp_path / "earlier")(PATCHES_2D), model(PATCHES_2D), atol=1e-6
    )


def test_custom_code_must_be_passed_and_match(tmp_path):
    preprocess = Compose([lambda image: image / 1000])
    model = train_model(network=lambda: MONAI_NETWORK(), preprocess=preprocess)
    save_model(model, path := tmp_path / "model")
    with pytest.raises(InputError, match="network="):
        load_model(path)
    with pytest.raises(InputError, match="preprocess="):
        load_model(path, network=MONAI_NETWORK)
    with pytest.raises(InputError, match="does not reproduce the logits"):
        load_model(path, network=MONAI_NETWORK, preprocess=Compose([]))
    with pytest.raises(InputError, match="another network"):
        load_model(path, network=partial(MONAI_NETWORK, channels=(3, 4)), preprocess=preprocess)
    np.testing.assert_allclose(
        load_model(path, network=MONAI_NETWORK, preprocess=preprocess)(PATCHES_2D),
        model(PATCHES_2D),
    )


def test_invalid_files_are_rejected_and_not_overwritten(tmp_path):
    (tmp_path / "truncated").write_bytes(FORMAT_1.read_bytes()[:-9])
    save_file(load_file(FORMAT_1), tmp_path / "foreign")
    (tmp_path / "newer").write_bytes(
        FORMAT_1.read_bytes().replace(b'format\\": 1', b'format\\": 9')
    )
    for name, message in {
        "truncated": "cut off",
        "foreign": "not a model",
        "newer": "Upgrade",
    }.items():
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)
    with pytest.raises(InputError, match="already exists"):
        save_model(load_model(FORMAT_1), tmp_path / "truncated")


def test_checksum_detects_modified_file(tmp_path):
    save_model(
        replace(train_model("compact_2d"), calibration=(1.25, 0.5)), path := tmp_path / "model"
    )
    data = path.read_bytes()
    for changed in (
        data.replace(b"1.25, 0.5", b"1.25, 0.9"),
        data.replace(b"checksum", b"checksun"),
        data.replace(b"synthetic", b"real CT  "),
        data[:-1] + bytes([data[-1] ^ 1]),
    ):
        path.write_bytes(changed)
        with pytest.raises(InputError, match="changed or damaged"):
            load_model(path)


def test_fine_tuning_records_both_trainings(tmp_path):
    first = load_model(FORMAT_1)
    user_patches = replace(PATCHES_2D, origin=Origin())
    fine_tuned = fit(
        replace(first.recipe, network=first.network, schedule=presets.SMOKE_SCHEDULE), user_patches
    )
    save_model(fine_tuned, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    np.testing.assert_allclose(loaded(PATCHES_2D), fine_tuned(PATCHES_2D), atol=1e-6)
    assert loaded.trained_on["dataset"] == "your data"
    assert [training["dataset"] for training in loaded.trained_on["earlier"]] == ["discs"]

    first.network.head = nn.Sequential(first.network.head, nn.Tanh())
    save_model(
        fit(replace(fine_tuned.recipe, network=first.network), user_patches), tmp_path / "altered"
    )
    with pytest.raises(InputError, match="network="):
        load_model(tmp_path / "altered")


def test_find_nodules_with_saved_model_matches_detector(tmp_path, monkeypatch):
    monkeypatch.delenv("LUNGBOOK_CACHE")
    scan, model = make_phantom_chest()[0], load_model(FORMAT_1)
    with pytest.raises(InputError, match="synthetic images alone"):
        lungbook.find_nodules(model, write_volume(scan, tmp_path / "a.nii"))
    findings = lungbook.find_nodules(model, tmp_path / "a.nii", allow_synthetic=True)
    expected = detect_findings(
        scan, find_lungs(scan), Networks.load_shipped().replace_model(model, True)
    ).table
    assert list(findings) == ["x", "y", "z", "diameter_mm", "score"]
    np.testing.assert_allclose(findings, expected[list(findings)], atol=1e-3)
    image = lungbook.read_ct(tmp_path / "a.nii")
    np.testing.assert_allclose(lungbook.find_nodules(model, image, allow_synthetic=True), findings)
    with pytest.raises(InputError, match="not CT in Hounsfield units"):
        lungbook.find_nodules(model, image / 1000, allow_synthetic=True)
