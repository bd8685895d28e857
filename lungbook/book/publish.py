"""Render executed notebooks as the book. A failed build leaves the previous book unchanged."""

import errno
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import distribution
from pathlib import Path

import nbformat
import pandas as pd
from filelock import FileLock
from sphinx_external_toc.parsing import parse_toc_yaml

from lungbook.book import colab, execution, pages, scheduling
from lungbook.book.sharing import is_private
from lungbook.data.readers.tables import format_csv
from lungbook.errors import ExecutionError
from lungbook.utils.files import STATE_DIRECTORY, get_shipped_directory, report_write_errors
from lungbook.utils.outputs import Output

CHAPTER_FILES = (
    "notebooks/{}.ipynb",
    "results/{}.csv",
    "cases/{}.csv",
    "curves/{}.csv",
    "runs/{}.json",
)
TIMINGS = "results/timings.csv"
MATHJAX = "sphinx-mathjax-offline/static/mathjax/tex-svg.js"
STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def build_book(plan: scheduling.Plan, out: Path, *, live: bool = False) -> Path:
    """Execute the planned chapters, and publish them with those that were built earlier.

    Args:
        plan: the parameters of each chapter to execute.
        out: the output directory.
        live: run every study, instead of rendering those without parameters from their records.

    Returns:
        The path of the book's front page.
    """
    output = Output(out)
    names = [name.format(chapter) for chapter in plan for name in CHAPTER_FILES]
    output.check([*names, TIMINGS, "html/index.html"])
    with _lock_stage(out) as stage:
        previous_files: dict[str, bytes] = {}
        for pattern in ("notebooks/*", "results/*", "runs/*"):
            previous_files |= output.read_unmodified(pattern)
        others = {chapter: values for chapter, values in plan.items() if chapter != "findings"}
        new_files = scheduling.execute_plan(others, stage, live=live)
        if "findings" in plan:
            inputs = _select_findings_inputs(previous_files | new_files)
            new_files |= execution.execute_chapter("findings", plan["findings"], stage, inputs)
        print("publishing", flush=True)
        files = previous_files | new_files
        notebooks = {chapter: _load_notebook(chapter, files) for chapter in execution.CHAPTERS}
        private = [chapter for chapter, notebook in notebooks.items() if is_private(notebook)]
        with report_write_errors(out):
            html = _render_html(notebooks, private, stage)
        new_files[TIMINGS] = _format_timings(files)
        output.write(new_files | html, replacing=("html/", *names))
    if private:
        print(f"These pages show your own data: {', '.join(private)}. Think before you share them.")
    return out / "html" / "index.html"


@contextmanager
def _lock_stage(out: Path) -> Iterator[Path]:
    """Wait for other builds into `out`, and yield a directory for intermediate files."""
    stage = out / STATE_DIRECTORY / "stage"
    with ExitStack() as stack:
        with report_write_errors(out):
            stack.enter_context(FileLock(out / STATE_DIRECTORY / "lock"))
        shutil.rmtree(stage, ignore_errors=True)  # A killed build leaves it behind.
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        yield stage


def _select_findings_inputs(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the other chapters' results and run metadata, which `findings` reads."""
    others = [chapter for chapter in execution.CHAPTERS if chapter != "findings"]
    names = [name for c in others for name in (f"results/{c}.csv", f"runs/{c}.json")]
    return {name: files[name] for name in names if name in files}


def _format_timings(files: Mapping[str, bytes]) -> bytes:
    rows = []
    for name in sorted(name for name in files if name.startswith("runs/")):
        for task, seconds in json.loads(files[name])["seconds"].items():
            rows.append((Path(name).stem, task, round(seconds, 1)))
    return format_csv(pd.DataFrame(rows, columns=["chapter", "task", "seconds"])).encode()


def _add_privacy_warning(front_page: Path, private: list[str]) -> None:
    title, text = front_page.read_text("utf-8").split("\n", 1)
    links = ", ".join(f"[{chapter}]({chapter}.ipynb)" for chapter in private)
    warning = f"These pages show your own data: {links}. Think before you share this book."
    front_page.write_text(f"{title}\n\n:::{{warning}}\n{warning}\n:::\n{text}", "utf-8")


def _render_html(
    notebooks: Mapping[str, nbformat.NotebookNode], private: list[str], stage: Path
) -> dict[str, bytes]:
    """Run Jupyter Book, and return its files by their paths under the output directory."""
    source = stage / "source"
    shutil.copytree(
        get_shipped_directory("book"), source, ignore=shutil.ignore_patterns("recorded", "_build")
    )
    chapter_by_page = {}
    for chapter, notebook in notebooks.items():
        folded = chapter in (*scheduling.RECORDS, "findings")
        links = colab.format_colab_link(chapter)
        # Placeholders first: a notebook that an earlier release built may lack some pages.
        placeholder = _load_notebook(chapter, {})
        chapter_pages = pages.build_pages(chapter, placeholder, source, folded=False)
        chapter_pages |= pages.build_pages(chapter, notebook, source, folded=folded, links=links)
        for name, page in chapter_pages.items():
            nbformat.write(page, source / f"{name}.ipynb")
            chapter_by_page[name] = chapter
    if private:
        _add_privacy_warning(source / "index.md", private)
    # Jupyter Book would exclude these with a glob, which fails if the path has brackets.
    site_map = parse_toc_yaml(source / "_toc.yml")
    for path in [*source.glob("*.md"), *source.glob("*.ipynb")]:
        if path.stem not in site_map and path.name not in site_map:
            path.unlink()
    main = "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", main, "build"]
    command += [str(source), "-W", "--keep-going", "--quiet"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if process.returncode:
        log = process.stdout + process.stderr
        for code in STORAGE_ERRNOS:
            if f"[Errno {code}]" in log:
                raise OSError(code, os.strerror(code))
        raise ExecutionError(f"Jupyter Book failed: {log}")
    html = source / "_build" / "html"
    # Outside _static, whose scripts Jupyter Book would load on every page.
    mathjax = distribution("sphinx-mathjax-offline").locate_file(MATHJAX)
    shutil.copy(str(mathjax), html / "mathjax.js")
    for name, chapter in chapter_by_page.items():
        _write_download(execution.get_notebook_path(chapter), html / "_sources" / f"{name}.ipynb")
    files = (path for path in sorted(html.rglob("*")) if path.is_file())
    return {path.relative_to(html.parent).as_posix(): path.read_bytes() for path in files}


def _write_download(notebook: Path, target: Path) -> None:
    """Copy the whole notebook, also as a script: a `file:` page cannot fetch other files."""
    shutil.copyfile(notebook, target)
    script = (
        f"lungbookSave({json.dumps(notebook.name)}, {json.dumps(notebook.read_text('utf-8'))});"
    )
    target.with_suffix(".js").write_text(script, "utf-8")


def _load_notebook(chapter: str, files: Mapping[str, bytes]) -> nbformat.NotebookNode:
    """Return the executed notebook in `files`, or else one with a placeholder for each page."""
    if executed := files.get(f"notebooks/{chapter}.ipynb"):
        return nbformat.reads(executed.decode(), 4)
    notebook = nbformat.read(execution.get_notebook_path(chapter), 4)
    notebook.cells = [cells[0] for cells in pages.split_pages(chapter, notebook.cells).values()]
    for cell in notebook.cells:
        title = cell.source.splitlines()[0]
        cell.source = f"{title}\n\nThis chapter has not been built. Run `lungbook build {chapter}`."
    return notebook
