"""GPU detection, with mocked devices."""

import warnings
from unittest.mock import Mock

import pytest
import torch

from lungbook.utils import hardware, progress


@pytest.fixture(autouse=True)
def reset_notices(monkeypatch):
    monkeypatch.setattr(progress, "_printed_notices", set())


@pytest.mark.parametrize(
    ("capability", "build"),
    [((7, 0), "cu126"), ((6, 1), "cu126"), ((12, 0), "cu130"), ((8, 9), None)],
)
def test_gpu_is_used_only_if_a_kernel_runs(monkeypatch, capsys, capability, build):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(
        torch, "ones", Mock(return_value=torch.ones(1), side_effect=build and error)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    devices = {hardware.Hardware.detect().device for _ in range(2)}
    lines = capsys.readouterr().err.splitlines()
    assert devices == {"cpu" if build else "cuda"}
    assert [f"whl/{build}" in line for line in lines] == ([True] if build else [])


def warn_of_old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=1)
    return False


def fail_to_initialize(*_, **__):
    raise RuntimeError("The NVIDIA driver on your system is too old")


@pytest.mark.parametrize(
    ("is_available", "device_count", "line_count"),
    [
        (lambda: False, 1, 1),
        (warn_of_old_driver, 0, 1),
        (lambda: True, 1, 1),
        (lambda: False, 0, 0),
    ],
    ids=["counted by NVML", "torch warns", "initialization fails", "no GPU"],
)
def test_a_gpu_that_cannot_start_is_reported_once(
    monkeypatch, capsys, is_available, device_count, line_count
):
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch, "ones", fail_to_initialize)
    assert [hardware.Hardware.detect().device for _ in range(2)] == ["cpu", "cpu"]
    lines = capsys.readouterr().err.splitlines()
    assert ["update the driver" in line for line in lines] == [True] * line_count
