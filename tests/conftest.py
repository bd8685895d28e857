import hashlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nbformat
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from urllib3 import Retry

from lungbook.book import execution, pages
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.utils import download
from lungbook.utils.outputs import Output

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Workers that run side by side get a thread each."""
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "integration" or "browser" in item.fixturenames:
            item.add_marker("integration")


@pytest.fixture(scope="session", autouse=True)
def lungbook_home(tmp_path_factory):
    """No test touches the user's own cache or downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUNGBOOK_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def make_discs(patients=20, each=4, dims=2):
    """An easy synthetic set: label 1 has a bright centre."""
    count = patients * each
    hu = np.random.default_rng(0).normal(-850, 40, (count, *[16] * dims)).astype(np.int16)
    label = np.arange(count) % 2
    hu[(label == 1, *[slice(5, 11)] * dims)] += 800
    index = pd.DataFrame({"patient": [f"p{row // each}" for row in range(count)], "label": label})
    return PatchSet.of(hu, index, Origin("discs", synthetic=True))


@pytest.fixture
def discs():
    return make_discs()


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open.
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers.get("Range")))
        server.clients.add((self.client_address, self.headers["User-Agent"]))
        if server.errors:
            return self.send_error(server.errors.pop(0))
        if self.path not in server.files:
            return self.send_error(404)
        body, start = server.files[self.path], 0
        if server.ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if start >= len(body):
                return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        for name, value in server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[start:][: server.cut_at])
            self.close_connection = server.cut_at is not None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A loopback file server.

    It resumes if `ranges`, hangs up after `cut_at` bytes, and first answers with its `errors`.
    """
    monkeypatch.setattr(Retry, "get_backoff_time", lambda self: 0)
    download._get_session.cache_clear()
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as running:
        running.files, running.headers, running.errors = {}, {}, []
        running.ranges, running.cut_at = True, None
        running.requests, running.clients = [], set()
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def serve_bucket(server, bucket, prefix, files):
    """As S3 does: each file, and a listing with their MD5s."""
    listing = ""
    for name, body in files.items():
        server.files[f"/{bucket}/{prefix}{name}"] = body
        tag = hashlib.md5(body).hexdigest()
        listing += f'<Contents><Key>{prefix}{name}</Key><ETag>"{tag}"</ETag></Contents>'
    listing = f'<ListBucketResult xmlns="urn:s3">{listing}</ListBucketResult>'
    server.files[f"/{bucket}/?list-type=2&prefix={prefix}"] = listing.encode()


def run_chapter(chapter, parameters, out):
    Output(out).write(execution.execute_chapter(chapter, parameters, out / ".lungbook"))


def read_chapter_html(book, chapter):
    """All the pages of a chapter, as one text."""
    cells = nbformat.read(execution.get_notebook_path(chapter), 4).cells
    files = [book / "html" / f"{name}.html" for name in pages.split_pages(chapter, cells)]
    return "".join(file.read_text("utf-8") for file in files)


def use_manifest(monkeypatch, local):
    """Have every dataset's name stand for `local`, whose addresses are the test's server."""
    monkeypatch.setattr("lungbook.datasets.downloads.load_manifest", lambda name: local)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    paths = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(paths, None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def write_volume(scan, path, orientation="LPS"):
    """Through SimpleITK, with the axes stored in any order and direction."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(scan.hu.astype(np.int16))
    image.SetSpacing(scan.spacing[::-1].tolist())
    image.SetOrigin(scan.affine[:3, 3].tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), str(path))
    return path
