"""The build, on a notebook of three cells. All real builds but one are integration tests."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import CompletedProcess

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from safetensors.torch import save_file

from lungbook import cli
from lungbook.book import execution, lab, publish
from lungbook.book.page import literal

TOC = "{format: jb-book, root: index, chapters: [{file: data}, {file: comparison}]}"
BODY = """
from pathlib import Path
import lungbook
text = Path(source).read_text()
if text == "bad":
    raise lungbook.InputError("The input is invalid.")
print("result", 1 / int(text), flag)
"""
SPECIAL_CHARACTERS = "{a} {0} {} }{ %s 100% $HOME 'b' [c]* é肺 #&;" + '"d"'


def write_notebook(path, body):
    declared = new_code_cell(
        'out = ""\nsource = ""\nflag = True', metadata={"tags": ["parameters"]}
    )
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [new_markdown_cell("# Tiny"), declared, new_code_cell(body)]
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


@pytest.fixture
def build_tiny_book(tmp_path, monkeypatch, fresh_home):
    """Build a one-chapter book whose result is the reciprocal of the number in a file."""
    write_notebook(tmp_path / "t.ipynb", BODY)
    get_shipped_notebook = execution.get_notebook_path
    monkeypatch.setattr(
        execution,
        "get_notebook_path",
        lambda c: tmp_path / "t.ipynb" if c == "data" else get_shipped_notebook(c),
    )
    # Without the manual, whose pages take most of the time to publish.
    book = tmp_path / "book"
    book.mkdir()
    shutil.copy(publish.get_shipped_directory("book") / "_config.yml", book)
    (book / "index.md").write_text("# Tiny\n")
    (book / "_toc.yml").write_text(TOC)
    monkeypatch.setattr(publish, "get_shipped_directory", lambda _: book)
    source = tmp_path / "a földer" / "number"
    source.parent.mkdir()

    def run_build(text=None):
        if text:
            source.write_text(text)
        options = ["-p", "source", str(source), "-p", "flag", "false"]
        return cli.main(["build", "data", *options, "--out", str(tmp_path / "out")])

    return run_build


def test_build_publishes_executed_notebook(build_tiny_book, tmp_path):
    assert build_tiny_book("4") == 0
    page = tmp_path / "out" / "html" / "data.html"
    assert "result 0.25 False" in page.read_text("utf-8")
    assert "has not been built" in page.with_name("comparison.html").read_text("utf-8")
    assert str(tmp_path) not in page.read_text("utf-8")


@pytest.mark.integration
def test_rebuild_follows_input_and_failure_keeps_previous_book(build_tiny_book, tmp_path, capsys):
    page = tmp_path / "out" / "html" / "data.html"
    assert build_tiny_book("4") == 0
    capsys.readouterr()

    assert build_tiny_book("0") == 1
    assert "Chapter 'data' failed in cell 3" in capsys.readouterr().err
    assert build_tiny_book("bad") == 2
    assert capsys.readouterr().err == "lungbook: The input is invalid.\n"
    assert "result 0.25" in page.read_text("utf-8")

    assert build_tiny_book("8") == 0
    assert "result 0.125" in page.read_text("utf-8")
    publish.build_book({}, tmp_path / "out")
    assert "result 0.125" in page.read_text("utf-8")


@pytest.mark.integration
def test_full_disk_gives_one_line_and_writes_nothing(
    build_tiny_book, tmp_path, capsys, monkeypatch
):
    log = "Traceback\n  File x\nOSError: [Errno 28] No space left on device\nSphinx says more"
    monkeypatch.setattr(
        publish.subprocess, "run", lambda *_, **__: CompletedProcess([], 1, "", log)
    )
    assert build_tiny_book("4") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"Cannot write {tmp_path / 'out'}: No space left on device." in line
    assert {path.name for path in (tmp_path / "out").rglob("*")} <= {
        ".lungbook",
        "lock",
        "written.lock",
    }


@pytest.mark.integration
def test_user_files_under_out_are_preserved(build_tiny_book, tmp_path, capsys):
    out = tmp_path / "out"
    names = ["html/thesis.html", "html/CNAME", "html/.git/HEAD", "runs/exp1.json", "results/a.csv"]
    assert build_tiny_book("bad") == 2
    for name in [*names, "notebooks/data.ipynb"]:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    capsys.readouterr()
    assert build_tiny_book("4") == 2
    assert "running" not in capsys.readouterr().out
    assert (out / "notebooks" / "data.ipynb").read_text() == "mine"
    (out / "notebooks" / "data.ipynb").unlink()
    assert build_tiny_book("4") == 0
    assert {(out / name).read_text() for name in names} == {"mine"}


@pytest.mark.integration
def test_replacing_a_model_file_reruns_the_page(build_tiny_book, tmp_path):
    """safetensors opens the file in native code, where Python cannot observe it."""
    body = (
        "import lungbook, safetensors.numpy\n"
        "run = lungbook.Chapter('mine', {'out': out})\n"
        "print('weight', safetensors.numpy.load_file(source)['weight'])\n"
        "run.finish()"
    )
    write_notebook(tmp_path / "t.ipynb", body)
    for weight in (3, 7):
        save_file({"weight": torch.tensor([weight])}, tmp_path / "model")
        files = execution.execute_chapter(
            "data", {"source": str(tmp_path / "model")}, tmp_path / "scratch"
        )
        assert f"weight [{weight}]" in files["notebooks/data.ipynb"].decode()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids some of the characters.")
@pytest.mark.integration
def test_paths_may_contain_special_characters(build_tiny_book, tmp_path, monkeypatch):
    directory = tmp_path / SPECIAL_CHARACTERS
    directory.mkdir()
    (directory / "number").write_text("4")
    get_notebook = execution.get_notebook_path
    monkeypatch.setattr(
        execution,
        "get_notebook_path",
        lambda name: Path(shutil.copy(get_notebook(name), directory)),
    )
    monkeypatch.setenv("LUNGBOOK_HOME", str(directory / "home"))
    options = ["-p", "source", str(directory / "number"), "--out", str(directory / "out")]
    assert cli.main(["build", "data", *options]) == 0
    assert "result 0.25 True" in (directory / "out" / "html" / "data.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import os\nos._exit(1)", "The kernel of chapter 'data' was killed"),
        (
            "from lungbook.errors import ExecutionError\nraise ExecutionError('No worker.')",
            "Chapter 'data' failed: No worker.",
        ),
    ],
)
@pytest.mark.integration
def test_expected_chapter_failure_gives_one_line(
    build_tiny_book, tmp_path, capfd, caplog, body, message
):
    write_notebook(tmp_path / "t.ipynb", body)
    assert build_tiny_book("4") == 1
    [line] = capfd.readouterr().err.splitlines() + caplog.messages
    assert message in line


@pytest.mark.integration
def test_several_kernels_report_an_unwritable_cache_once(
    build_tiny_book, tmp_path, fresh_home, capsys
):
    fresh_home.write_text("not a directory")
    body = "from lungbook.utils import cache\ncache.Entry.from_key('scores', 1).store(2)"
    write_notebook(tmp_path / "t.ipynb", body)
    for _ in range(2):
        execution.execute_chapter("data", {}, tmp_path / "scratch")
    [line] = capsys.readouterr().err.splitlines()
    assert f"without the cache, since {fresh_home / 'cache'} cannot be written" in line


@pytest.mark.integration
def test_working_directory_does_not_shadow_libraries(build_tiny_book, tmp_path, monkeypatch):
    (tmp_path / "dl").mkdir()
    for name in ("filelock", "yaml", "pandas"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    assert build_tiny_book("4") == 0
    assert subprocess.call([sys.executable, "-m", "lungbook", "cache"]) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build -p sead 1", "Did you mean 'seed'"),
        ("build data -p folds 2", "Unknown parameter 'folds'"),
        ("build comparisn", "Did you mean 'comparison'"),
        ("build --profile quik", "Did you mean 'quick'"),
        ("build -p seed 1.5", "must be an integer"),
        ("build -p air_hu nan", "must be a finite number"),
        ("build -p seeds -3", "in [0, 2**31), got '-3'"),
        ("build -p float32 perhaps", "must be true or false"),
        ("build --profile smoke -p profile paper", "given twice"),
        ("data get luna16-slice", "Did you mean 'luna16-slices'"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_invalid_command_gives_one_line_and_status_2(command, message, capsys):
    assert cli.main(command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_parameter_is_assigned_only_to_declaring_chapters():
    plan = execution.plan_build(["data", "comparison"], {"folds": "2", "nodules": "007"})
    assert plan == {"data": {"nodules": "007"}, "comparison": {"folds": 2, "nodules": "007"}}


@pytest.mark.parametrize("chapter", execution.CHAPTERS)
def test_source_notebook_has_no_outputs(chapter):
    cells = nbformat.read(execution.get_notebook_path(chapter), 4).cells
    assert not any(cell.get("outputs") for cell in cells)


def test_literal_escapes_markdown_and_html():
    from markdown_it import MarkdownIt

    html = MarkdownIt().renderInline(literal("<b>*a*_b_ [c](d) `e`"))
    assert html == "&lt;b&gt;*a*_b_ [c](d) `e`"


def test_cli_and_publisher_do_not_import_torch():
    code = "import sys, lungbook.cli, lungbook.book.publish; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_lab_never_overwrites_an_edited_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lab, "is_checkout", lambda: False)
    directory = lab.prepare_notebooks()
    (directory / "data.ipynb").write_text("edited")
    assert (lab.prepare_notebooks() / "data.ipynb").read_text() == "edited"
    assert {path.stem for path in directory.glob("*.ipynb")} == set(execution.CHAPTERS)


@pytest.mark.parametrize("chapter", execution.CHAPTERS)
def test_chapter_text_is_plain_markdown_with_valid_links_in_lab(chapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lab, "is_checkout", lambda: False)
    directory = lab.prepare_notebooks()
    cells = nbformat.read(directory / f"{chapter}.ipynb", 4).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert not re.search(r":::|\{[\w:]+\}`", text)
    assert all((directory / link).exists() for link in re.findall(r"\]\(([\w./]+)\)", text))
