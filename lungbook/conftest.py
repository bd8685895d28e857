"""Isolate the doctests from the user's cache and working directory."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def isolate_doctest(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Run each doctest in an empty directory, with an empty cache."""
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
