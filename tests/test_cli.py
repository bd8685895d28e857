"""The command's error reporting, and its handling of Ctrl-C."""

import os
import signal
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import requests
import torch
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from lungbook import cli
from lungbook.errors import ExecutionError
from lungbook.utils import cache
from lungbook.utils.download import DownloadError


@pytest.mark.parametrize(
    "error", [RuntimeError("mat1 and mat2"), NotImplementedError(), FileNotFoundError(2, "absent")]
)
def test_unexpected_exception_propagates(monkeypatch, error):
    monkeypatch.setattr(cache, "get_sizes", Mock(side_effect=error))
    with pytest.raises(type(error)):
        cli.main(["cache"])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ExecutionError("A worker process was killed."), "A worker process was killed."),
        (DownloadError("Could not download."), "Could not download."),
        (PermissionError(13, "Denied", "scan.nii"), "[Errno 13] Denied: 'scan.nii'"),
        (torch.OutOfMemoryError("CUDA out of memory."), "CUDA out of memory."),
        (MemoryError(), "MemoryError"),
    ],
)
def test_expected_failure_prints_one_line(monkeypatch, capsys, error, message):
    monkeypatch.setattr(cache, "get_sizes", Mock(side_effect=error))
    assert cli.main(["cache"]) == 1
    assert capsys.readouterr().err == f"lungbook: {message}\n"


def read_until(stream, text):
    output = b""
    while text not in output:
        chunk = stream.read(4096)
        assert chunk, output.decode()
        output += chunk


@pytest.mark.integration
@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudoterminal.")
def test_ctrl_c_in_lab_asks_before_stopping_the_server(tmp_path, monkeypatch):
    for name in ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "lungbook", "lab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", f"--port={port}", "--LabApp.extension_manager=readonly"]
    session = requests.Session()  # The server logs its address before it listens.
    session.mount("http://", HTTPAdapter(max_retries=Retry(10, backoff_factor=0.1)))
    keyboard, terminal = os.openpty()
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, bufsize=0, start_new_session=True, **streams) as process:
        try:
            read_until(process.stdout, b"Control-C")
            assert session.get(f"http://127.0.0.1:{port}/api", timeout=60).ok
            os.killpg(process.pid, signal.SIGINT)
            read_until(process.stdout, b"resuming operation")  # The prompt has timed out.
            assert session.get(f"http://127.0.0.1:{port}/api", timeout=60).ok
            os.killpg(process.pid, signal.SIGINT)
            os.write(keyboard, b"y\n")
            process.communicate(timeout=60)
            assert process.returncode == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
