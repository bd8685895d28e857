"""Helpers that the tests of several dataset sources share."""

import hashlib
import io
import json
import zipfile
from dataclasses import replace
from functools import cache

from conftest import use_manifest

from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import lidc

LIDC_0001_SERIES = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
MEMOISED_LOADERS = {name: cache(getattr(lidc, name)) for name in ("load_scans", "load_annotations")}


def memoise_lidc_tables(monkeypatch):
    """Read LIDC's database once per process. It takes seconds, and each test has an empty cache."""
    for name, loader in MEMOISED_LOADERS.items():
        monkeypatch.setattr(lidc, name, loader)


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serve_zenodo_record(server, files):
    """Serve `files` and their checksums as Zenodo does, and return the record's URL."""
    listing = [
        {"key": name, "checksum": "md5:" + hashlib.md5(content).hexdigest()}
        for name, content in files.items()
    ]
    server.files["/api"] = json.dumps({"files": listing}).encode()
    server.files |= {f"/api/files/{name}/content": content for name, content in files.items()}
    return server.url + "/api"


def serve_dataset(server, monkeypatch, name, files):
    """Serve a dataset's files as one Zenodo record, and return its redirected manifest."""
    record_url, manifest = serve_zenodo_record(server, files), load_manifest(name)
    manifest = replace(manifest, files={key: {"zenodo": record_url} for key in manifest.files})
    use_manifest(monkeypatch, manifest)
    return manifest
