"""Resumable, verified downloads, from a loopback server."""

import hashlib
import socket
from dataclasses import replace

import numpy as np
import pytest
from dataset_helpers import serve_zenodo_record

from lungbook import __version__
from lungbook.datasets.manifests import load_manifest
from lungbook.utils.download import DownloadError, download_file, download_parts

BODY = np.random.default_rng(0).bytes(300_000)
CHECKSUM = "sha256:" + hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def url(server):
    server.files["/file"] = BODY
    return server.url + "/file"


def test_verified_file_is_downloaded_once(server, url, tmp_path):
    for _ in range(2):
        assert download_file(url, tmp_path / "file", CHECKSUM).read_bytes() == BODY
    assert len(server.requests) == 1


def test_checksum_mismatch_leaves_no_file(url, tmp_path):
    with pytest.raises(DownloadError, match="checksum"):
        download_file(url, tmp_path / "file", "md5:" + "0" * 32)
    assert not (tmp_path / "file").exists()
    assert not (tmp_path / "file.part").exists()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_truncated_download_fails_then_resumes(server, url, tmp_path, supports_ranges):
    server.cut_at, server.ranges = 70_000, supports_ranges
    server.files["/file"] = BODY * 2  # Too long to complete within the retries.
    with pytest.raises(DownloadError, match="resume"):
        download_file(url, tmp_path / "file", None)
    assert not (tmp_path / "file").exists()
    partial_size, server.cut_at = (tmp_path / "file.part").stat().st_size, None
    assert download_file(url, tmp_path / "file", None).read_bytes() == BODY * 2
    assert partial_size > 0
    assert server.requests[-1][1] == f"bytes={partial_size}-"


def test_complete_partial_file_is_accepted(server, url, tmp_path):
    (tmp_path / "file.part").write_bytes(BODY)
    assert download_file(url, tmp_path / "file", CHECKSUM).read_bytes() == BODY
    assert server.requests == [("/file", f"bytes={len(BODY)}-")]


def test_transient_statuses_and_dropped_connections_are_retried(server, url, tmp_path):
    server.errors, server.cut_at = [503, 429], 200_000
    assert download_file(url, tmp_path / "file", CHECKSUM).read_bytes() == BODY


def test_downloads_reuse_one_connection_and_set_user_agent(server, url, tmp_path):
    for number in range(5):
        download_file(url, tmp_path / str(number), CHECKSUM)
    assert [agent for _, agent in server.clients] == [f"lungbook/{__version__}"]


@pytest.mark.parametrize("status", [403, 503])
def test_error_names_status_and_target_path(server, url, tmp_path, status):
    server.errors = [status] * 20
    with pytest.raises(DownloadError, match=f"HTTP {status}") as error:
        download_file(url, tmp_path / "file", CHECKSUM)
    assert str(tmp_path / "file") in str(error.value)


@pytest.mark.usefixtures("server")
def test_connection_error_names_root_cause(tmp_path):
    with socket.socket() as bound_socket:  # It does not listen.
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/"
        with pytest.raises(DownloadError, match=r"refused|timed out"):
            download_file(url, tmp_path / "file", None)


def test_ipython_shows_message_without_traceback():
    assert DownloadError("Not found.")._render_traceback_() == ["Not found."]


def test_download_parts_stops_only_after_consecutive_failures():
    def download_part(name):
        if name == "broken":
            raise DownloadError(name)
        downloaded.append(name)

    downloaded = []
    assert download_parts(download_part, ["broken"] * 100, "parts") == ["broken"] * 5
    assert download_parts(download_part, ["broken", "a", "b", "broken"], "parts") == ["broken"] * 2
    assert sorted(downloaded) == ["a", "b"]


@pytest.fixture
def zenodo_manifest(server, fresh_home):
    """A manifest with the Zenodo files `a` and `b`. It has a checksum for `a` only."""
    entry = {"zenodo": serve_zenodo_record(server, {"a": BODY, "b": BODY})}
    files = {"a": entry | {"checksum": CHECKSUM}, "b": entry}
    manifest = replace(load_manifest("luna16"), files=files)
    manifest.originals_directory.mkdir(parents=True)
    return manifest


@pytest.mark.parametrize("name", "ab")
def test_manually_saved_file_needs_no_request(server, zenodo_manifest, name):
    server.errors, path = [403], zenodo_manifest.originals_directory / name
    with pytest.raises(DownloadError, match=f"{name}/content.*HTTP 403") as error:
        zenodo_manifest.fetch_file(name)
    assert f"manually as {path}." in str(error.value)
    path.write_bytes(BODY)
    assert zenodo_manifest.fetch_file(name).read_bytes() == BODY
    assert len(server.requests) == 1


def test_zenodo_checksums_are_saved(server, zenodo_manifest):
    path = zenodo_manifest.fetch_file("b")
    server.files.clear()
    assert zenodo_manifest.fetch_file("b") == path
    path.write_bytes(BODY[:-1])
    with pytest.raises(DownloadError, match=r"existing file.*wrong checksum"):
        zenodo_manifest.fetch_file("b")
    assert path.read_bytes() == BODY[:-1]
