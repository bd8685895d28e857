"""The ImageNet weights, downloaded from a loopback mock of the model hub."""

import hashlib
import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

import lungbook
from lungbook.models import imagenet
from lungbook.models.pretrained import PretrainedResNet
from lungbook.utils.download import DownloadError

BODY = b"weights"
PATH = f"/{imagenet.REPO}/resolve/{imagenet.REVISION}/model.safetensors"


def compute_checksum(body):
    return "sha256:" + hashlib.sha256(body).hexdigest()


@pytest.fixture
def weights_path(fresh_home):
    return fresh_home / "downloads" / "originals" / "resnet18.safetensors"


@pytest.fixture
def hub(server, monkeypatch, tmp_path, fresh_home):
    # huggingface_hub has read its environment already.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(imagenet, "CHECKSUM", compute_checksum(BODY))
    server.headers = {"X-Repo-Commit": imagenet.REVISION, "ETag": '"tag"'}
    return server


def test_recommended_network_loads_imagenet_weights(hub, discs, monkeypatch):
    state = PretrainedResNet(None).features.state_dict()
    hub.files[PATH] = save(state | {"conv1.weight": torch.ones(64, 3, 7, 7)})
    monkeypatch.setattr(imagenet, "CHECKSUM", compute_checksum(hub.files[PATH]))
    features = lungbook.recipe("recommended", discs).network().features
    assert (features.conv1.weight == 3).all()
    assert torch.equal(features.layer3[1].conv2.weight, state["layer3.1.conv2.weight"])


def test_download_error_names_cause_and_workarounds(hub, weights_path):
    with pytest.raises(DownloadError, match=r"HTTP 404.*pretrained=False") as error:
        imagenet.fetch_imagenet_weights()
    assert str(weights_path) in str(error.value)
    hub.requests.clear()
    weights_path.parent.mkdir(parents=True, exist_ok=True)
    weights_path.write_bytes(BODY)
    assert imagenet.fetch_imagenet_weights() == weights_path
    assert not hub.requests


def test_checksum_mismatch_is_rejected(hub, weights_path):
    hub.files[PATH] = b"others"
    with pytest.raises(DownloadError, match="checksum"):
        imagenet.fetch_imagenet_weights()
    assert not weights_path.exists()


def test_hub_environment_variables_are_respected(hub, tmp_path):
    def run_download(name, offline):
        code = (
            "import pathlib, sys;"
            "from lungbook.utils.download import download_from_hub as fetch;"
            "fetch(*sys.argv[1:4], pathlib.Path(sys.argv[4]), sys.argv[5])"
        )
        arguments = [imagenet.REPO, imagenet.REVISION, "model.safetensors"]
        command = [sys.executable, "-c", code, *arguments, tmp_path / name, compute_checksum(BODY)]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        return subprocess.run(command, env=environment | settings, capture_output=True, text=True)

    hub.files[PATH] = BODY
    assert "HF_HUB_OFFLINE" in run_download("file", offline="1").stderr.splitlines()[-1]
    assert not hub.requests
    run_download("file", offline="0")
    assert (tmp_path / "file").read_bytes() == BODY
