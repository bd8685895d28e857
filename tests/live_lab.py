"""Run JupyterLab on loopback, with a notebook made from one code cell or a list of them."""

import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
import requests


@contextmanager
def jupyter_lab(directory, monkeypatch, code):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    sources = [code] if isinstance(code, str) else code
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=kernel)
    nbformat.write(notebook, directory / "live.ipynb")
    for name in ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(directory / ".jupyter"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, token = listener.getsockname()[1], secrets.token_hex()
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        *(f"--IdentityProvider.token={token}", f"--ServerApp.root_dir={directory}"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"),
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    lab = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], stderr=subprocess.DEVNULL
    )
    try:
        for _ in range(300):
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/api", timeout=10)
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/live.ipynb?token={token}"
    finally:
        lab.terminate()
        lab.wait(30)


def run_all(page, url):
    page.set_default_timeout(90_000)
    page.goto(url)
    page.get_by_text("| Idle").wait_for()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
