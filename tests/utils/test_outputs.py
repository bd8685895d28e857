"""The directory `out`: lungbook touches only what it wrote."""

from pathlib import Path

import pytest

from lungbook import Chapter, InputError
from lungbook.metrics import Estimate
from lungbook.utils.outputs import Output


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    files = (
        path for path in directory.rglob("*") if path.is_file() and ".lungbook" not in path.parts
    )
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def test_only_unmodified_files_are_replaced_or_deleted(tmp_path):
    output = Output(tmp_path)
    output.write({"html/a": b"1", "html/b": b"1", "html/c": b"1", "results/d": b"1"})
    write_files(tmp_path, {"html/c": "edited", "html/.git/HEAD": "mine"})
    output.write({"html/a": b"2"}, replacing=("html/",))
    expected = {"html/a": "2", "html/c": "edited", "html/.git/HEAD": "mine", "results/d": "1"}
    assert read_files(tmp_path) == expected
    for name in ("html/c", "html/.git/HEAD", "html/.git", "html/a/below"):
        with pytest.raises(InputError, match="is in the way"):
            output.write({"html/a": b"3", name: b"3"})
    assert read_files(tmp_path) == expected


def test_both_files_are_recognised_after_an_interrupted_write(tmp_path, monkeypatch):
    Output(tmp_path).write({"a": b"1", "b": b"1"})
    replace = Path.replace

    def interrupt_at_b(source, target):
        if target.name == "b":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_at_b)
        Output(tmp_path).write({"a": b"2", "b": b"2"})
    assert Output(tmp_path).read_unmodified("?") == {"a": b"2", "b": b"1"}


def test_chapter_does_not_overwrite_user_files(tmp_path):
    write_files(tmp_path, {"results/data.csv": "mine"})
    with pytest.raises(InputError, match=r"data\.csv is in the way"):
        Chapter("data", {"out": tmp_path})
    with pytest.raises(InputError, match=r"data\.csv is in the way"):
        Chapter("data", {"out": tmp_path / "results" / "data.csv"})
    for value in (1, 2):
        run = Chapter("mine", {"out": tmp_path})
        run.record("model", "auc", Estimate(value))
        run.finish()
    assert "source not stated,model,given,auc,2" in read_files(tmp_path)["results/mine.csv"]
    assert read_files(tmp_path)["results/data.csv"] == "mine"
