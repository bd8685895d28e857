"""The script `run`, in a temporary directory and with pip mocked."""

import os
import runpy
import shutil
import signal
import sys
import tomllib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
check_pins = runpy.run_path(str(ROOT / "scripts" / "check_pins.py"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The script as a module. `installs` lists its calls of `pip install`, which succeed."""
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    script = ModuleType("run")
    script.__file__ = str(tmp_path / "run")
    SourceFileLoader("run", script.__file__).exec_module(script)
    script.installs = []
    script._install_packages = lambda *arguments: script.installs.append(arguments[-1]) or True
    monkeypatch.setattr(
        script.venv, "create", lambda directory, **_: directory.mkdir(exist_ok=True)
    )
    monkeypatch.setenv("LUNGBOOK_TORCH_INDEX", "")
    return script


def test_installed_pins_allow_every_supported_python():
    assert check_pins["check_python_ranges"]() == []


def test_run_and_the_package_support_the_same_pythons(run, monkeypatch):
    supported = check_pins["list_supported_pythons"]()
    assert {"3.11.0", "3.11.2", "3.14.2"} <= set(supported)
    for version in ("3.10.9", "3.11.0", "3.13.1", "3.14.0", "3.14.1", "3.14.2", "3.15.0"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "version_info", tuple(map(int, version.split("."))))
            if version in supported:
                run._check_python()
            else:
                with pytest.raises(SystemExit, match=r"3\.11 to 3\.14"):
                    run._check_python()


def test_missing_ensurepip_names_the_package_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    with pytest.raises(SystemExit, match=r"apt install python3\.\d+-venv"):
        run._update_venv()
    assert not run.VENV.exists()


@pytest.mark.parametrize("venv_exists", [False, True])
def test_failed_install_removes_only_a_new_venv(run, venv_exists):
    run._install_packages = lambda *arguments: False
    if venv_exists:
        run.VENV.mkdir()
        run._query_pip = lambda *arguments: "pip 24"
    with pytest.raises(SystemExit, match="Could not install"):
        run._update_venv()
    assert run.VENV.exists() == venv_exists


def test_only_an_unreachable_torch_index_falls_back_to_the_default(run, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_TORCH_INDEX", "an-index")
    run._query_pip = lambda *arguments: ""
    run._install_all()
    assert run.installs == [".[dev]"]
    run._query_pip = lambda *arguments: "torch (2.13.0)"
    run._install_packages = lambda *arguments: "torch" not in arguments
    with pytest.raises(SystemExit, match="Could not install torch"):
        run._install_all()


@pytest.mark.parametrize(
    ("system", "gpu", "build"),
    [
        ("linux", None, "cpu"),
        ("linux", "7.0, 580.65.06", "cu126"),
        ("linux", "8.6, 550.54.15", "cu126"),
        ("linux", "8.6, 580.65.06", ""),
        ("linux", "12.0, 570.86.10", ""),
        ("win32", "6.1, 581.15", "cu126"),
        ("win32", "8.9, 581.15", "cu130"),
        ("win32", None, ""),
        ("darwin", None, ""),
    ],
)
def test_torch_build_matches_the_gpu_and_driver(run, monkeypatch, system, gpu, build):
    monkeypatch.delenv("LUNGBOOK_TORCH_INDEX")
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(shutil, "which", lambda name: gpu)
    run._capture_output = lambda *command: gpu
    assert run._select_torch_index().rpartition("/")[2] == build


@pytest.mark.parametrize(
    ("gpu", "min_driver"),
    [("12.0, 570.86.10", 580), ("10.0, 575.57", 580), ("8.6, 515.43", 525)],
)
def test_outdated_driver_is_reported(run, capsys, gpu, min_driver):
    run._capture_output = lambda *command: gpu
    run._select_cuda_build()
    [line] = capsys.readouterr().err.splitlines()
    assert f"driver {min_driver} or newer" in line
    assert "update the driver" in line


@pytest.mark.parametrize("gpu", ["12.0, 580.65.06", "8.6, 550.54.15", ""])
def test_sufficient_driver_is_not_reported(run, capsys, gpu):
    run._capture_output = lambda *command: gpu
    run._select_cuda_build()
    assert capsys.readouterr().err == ""


def test_dependency_ranges_include_colab_versions():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {item.name: item.specifier for item in map(Requirement, dependencies)}
    assert "2.14.1+cu130" in ranges["torch"]
    assert "6.17.1" in ranges["ipykernel"]
    assert "7.7.1" in ranges["ipywidgets"]


def test_on_windows_ctrl_c_is_left_to_the_child_process(run, monkeypatch):
    def call_with_interrupt(command):
        signal.raise_signal(signal.SIGINT)
        return 7

    run.WINDOWS, run._update_venv = True, lambda: None
    monkeypatch.setattr(run.subprocess, "call", call_with_interrupt)
    previous_handler = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises((SystemExit, KeyboardInterrupt)) as raised:
            run.main()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert raised.value.args == (7,)


def test_too_long_windows_path_is_reported_before_installing(run, monkeypatch):
    def touch_with_limit(path):
        if len(str(path)) > 259:
            raise FileNotFoundError

    monkeypatch.setattr(Path, "touch", touch_with_limit)
    run.ROOT = Path("x" * 62)
    run._check_windows_path()
    run.ROOT = Path("x" * 65)
    with pytest.raises(SystemExit, match=r"x{65} is 3 characters too long.*long paths"):
        run._check_windows_path()


def capture_command(run, monkeypatch, *arguments):
    """Return the arguments with which `run` would start the Python of .venv."""
    execv = Mock()
    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.setattr(sys, "argv", ["run", *arguments])
    run.main()
    return execv.call_args.args[1][1:]


@pytest.mark.skipif(os.name == "nt", reason="Windows starts a child process instead.")
def test_working_directory_is_not_on_the_import_path(run, monkeypatch):
    assert capture_command(run, monkeypatch, "--version") == ["-P", "-m", "lungbook", "--version"]


@pytest.mark.skipif(os.name == "nt", reason="Windows starts a child process instead.")
def test_marker_option_is_passed_to_pytest(run, monkeypatch):
    monkeypatch.chdir(ROOT)  # `main` changes the directory, which the fixture then restores.
    command = capture_command(run, monkeypatch, "test", "-m", "integration")
    assert command == ["-P", "-m", "pytest", *run.XDIST_OPTIONS, "-m", "integration"]
    assert Path.cwd() == run.ROOT
