"""Full, read-only and uncreatable directories; killed and concurrent writers."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from conftest import write_volume
from small_chest import make_chest

from lungbook import InputError, cli
from lungbook.data.readers.scan_list import Source
from lungbook.datasets.cohorts import make_phantom_cohort
from lungbook.errors import WriteError
from lungbook.utils import cache
from lungbook.utils.download import download_file
from lungbook.utils.files import write_text
from lungbook.utils.fingerprint import compute_fingerprint
from lungbook.utils.outputs import Output

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.usefixtures("fresh_home")
BLOCKED_WRITER = """
import os, sys
from pathlib import Path
from lungbook.utils import cache, files, outputs
os.fsync = lambda _: (print("writing", flush=True), sys.stdin.read())
directory = Path(sys.argv[1])
"""
WRITE_STATEMENTS = {
    "cache": "cache.Entry.from_key('scores', 1).store(2)",
    "file": "files.write_text(directory / 'model', 'weights')",
    "output": "outputs.Output(directory).write({'html/index.html': b'page'})",
    "dataset": (
        "from lungbook.datasets import downloads, manifests\n"
        "with downloads._create_staging_directory(manifests.load_manifest('luna16-3d')) as path:\n"
        "    files.write_text(path / 'index.csv', 'rows')"
    ),
}


@contextmanager
def limit_file_size(max_bytes):
    """Larger writes fail with EFBIG, as they would with ENOSPC on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def start_blocked_writer(kind, directory):
    """Yield a process that is in the middle of a write, and continues once its stdin is closed."""
    command = [sys.executable, "-c", BLOCKED_WRITER + WRITE_STATEMENTS[kind], directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        yield process


def list_temporary_files(directory):
    return sorted(directory.rglob(".draft-*"))


def test_a_full_cache_keeps_the_value_in_memory_and_reports_once(fresh_home, capsys):
    with limit_file_size(1_000_000), cache.lock_entry("networks", 1) as entry:
        for checkpoint in (b"first", bytes(2_000_000), bytes(3_000_000), b"last"):
            entry.store(checkpoint)
            assert entry.load() == checkpoint
    assert cache.Entry.from_key("networks", 1).load() == b"last"
    [line] = capsys.readouterr().err.splitlines()
    assert f"without the cache, since {fresh_home / 'cache'} cannot be written" in line
    assert list_temporary_files(fresh_home) == []


def test_a_read_only_cache_is_still_read(monkeypatch, capsys):
    def refuse_lock(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.Entry.from_key("scores", 1).store("stored")
    monkeypatch.setattr("filelock.BaseFileLock.acquire", refuse_lock)
    with cache.lock_entry("scores", 1) as entry:
        assert entry.load() == "stored"
    with cache.lock_entry("scores", 2) as entry:
        entry.store("new")
        assert entry.load() == "new"
    assert "(Read-only file system)" in capsys.readouterr().err


def test_scan_and_cohorts_work_with_an_uncreatable_cache(fresh_home, tmp_path, capsys):
    fresh_home.write_text("not a directory")
    assert make_phantom_cohort((1, 0, 0)).load_volume(0)[0].shape == (35, 128, 128)
    path = write_volume(make_chest(), tmp_path / "scan.nii")
    assert cli.main(["scan", str(path), "--out", str(tmp_path / "out")]) == 0
    assert len(list((tmp_path / "out").glob("*/report.html"))) == 1
    assert capsys.readouterr().err.count("without the cache") == 1


def test_a_replaced_scan_gets_another_cache_key(tmp_path):
    keys = []
    for content in (b"1", b"2"):
        (tmp_path / "new").write_bytes(content)
        os.utime(tmp_path / "new", (0, 0))
        (tmp_path / "new").replace(tmp_path / "scan.nii")
        keys.append(compute_fingerprint(Source(tmp_path / "scan.nii")))
    assert keys[0] != keys[1]


def test_a_full_output_directory_is_named_and_keeps_all_its_files(tmp_path):
    output = Output(tmp_path / "out")
    expected = {"a.csv": b"1", "html/b": b"1", "html/c": b"1"}
    output.write(expected)
    with limit_file_size(1_000_000), pytest.raises(WriteError) as raised:
        output.write({"a.csv": b"2", "html/b": bytes(2_000_000)}, replacing=("html/",))
    assert str(raised.value).startswith(f"Cannot write {tmp_path / 'out'}: File too large.")
    assert output.read_unmodified() == expected
    assert list_temporary_files(tmp_path) == []


def test_a_failed_write_names_its_target_and_keeps_the_old_content(tmp_path):
    write_text(tmp_path / "model", "old")
    with limit_file_size(1_000_000), pytest.raises(WriteError) as raised:
        write_text(tmp_path / "model", "x" * 2_000_000)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "model"))
    assert (tmp_path / "model").read_text() == "old"


@pytest.mark.parametrize("command", [["scan", "scan.nii"], ["build", "data"]])
def test_a_read_only_output_directory_is_refused_before_any_work(
    tmp_path, monkeypatch, capsys, command
):
    monkeypatch.setattr(os, "access", lambda path, mode, **_: path != tmp_path)
    assert cli.main([*command, "--out", str(tmp_path / "out")]) == 1
    captured = capsys.readouterr()
    [line] = captured.err.splitlines()
    assert f"Cannot write {tmp_path / 'out'}: Permission denied." in line
    assert captured.out == ""


def test_a_download_to_a_full_disk_names_its_target_and_resumes(server, tmp_path):
    server.files["/data"] = bytes(2_000_000)
    with limit_file_size(1_000_000), pytest.raises(WriteError) as raised:
        download_file(f"{server.url}/data", tmp_path / "data", None)
    assert raised.value.filename == str(tmp_path / "data")
    assert download_file(f"{server.url}/data", tmp_path / "data", None).stat().st_size == 2_000_000
    assert server.requests[-1] == ("/data", "bytes=1000000-")


def test_clearing_a_read_only_cache_is_an_error(monkeypatch, capsys):
    cache.Entry.from_key("scores", 1).store(2)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert cli.main(["cache", "clear"]) == 1
    assert "Removed" not in capsys.readouterr().out


@pytest.mark.parametrize("kind", WRITE_STATEMENTS)
def test_a_rerun_removes_the_temporary_files_of_a_killed_writer(tmp_path, kind):
    with start_blocked_writer(kind, tmp_path) as process:
        process.kill()
    assert list_temporary_files(tmp_path)
    with start_blocked_writer(kind, tmp_path) as process:
        process.communicate()
    assert process.returncode == 0
    assert list_temporary_files(tmp_path) == []


def test_the_temporary_files_of_a_running_writer_are_kept_at_any_age(tmp_path):
    with start_blocked_writer("file", tmp_path) as process:
        expected = list_temporary_files(tmp_path)
        for path in expected:
            os.utime(path, (0, 0))
        write_text(tmp_path / "other", "text")
        assert list_temporary_files(tmp_path) == expected
        process.communicate()
    assert (tmp_path / "model").read_text() == "weights"


def test_old_temporary_files_of_release_0_7_are_removed_and_a_users_files_are_not(tmp_path):
    for name in (".draft-0123abcd-model", ".draft-notes", ".draft-notes.lock"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / ".draft-4567abcd-model").touch()
    write_text(tmp_path / "model", "text")
    names = [path.name for path in list_temporary_files(tmp_path)]
    assert names == [".draft-4567abcd-model", ".draft-notes", ".draft-notes.lock"]


def test_concurrent_writers_never_take_each_others_files_for_the_users(tmp_path):
    def write_repeatedly(writer):
        for index in range(25):
            Output(tmp_path).check(["shared"])
            Output(tmp_path).write({"shared": bytes([writer, index]), f"{writer}-{index}": b""})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_repeatedly, range(4)))
    assert len(Output(tmp_path).read_unmodified()) == 4 * 25 + 1


def test_ownership_is_checked_again_after_waiting_for_the_lock(tmp_path, monkeypatch):
    output = Output(tmp_path)
    output.write({"table": b"1"})
    monkeypatch.setattr(output, "check", lambda _: (tmp_path / "table").write_text("edited"))
    with pytest.raises(InputError, match="is in the way"):
        output.write({"table": b"2"})
    assert (tmp_path / "table").read_text() == "edited"
