"""Run a chapter's notebook with papermill."""

import io
import logging
import os
import re
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import nbformat

from lungbook.book import parameters
from lungbook.book.sharing import make_shareable
from lungbook.errors import EXPECTED_FAILURES, ExecutionError, InputError, SeriesChoiceError
from lungbook.utils.choices import check_choice
from lungbook.utils.files import get_shipped_directory
from lungbook.utils.outputs import Output
from lungbook.utils.progress import IN_BUILD_VARIABLE, NOTICE_PREFIX, print_notice

_PAGES = re.findall(r"file: (\w+)", (get_shipped_directory("book") / "_toc.yml").read_text("utf-8"))
CHAPTERS = tuple(
    page for page in _PAGES if (get_shipped_directory("notebooks") / f"{page}.ipynb").exists()
)
"""The pages of the table of contents that are notebooks."""
RECORD_VARIABLE = "LUNGBOOK_RECORD"
"""The environment variable that names the recorded run from which a kernel renders its chapter."""
LIVE_TAG = "live"
"""The tag of the cells that need data or networks. Rendering a recorded run skips them."""
_KERNEL_MANAGERS: "WeakSet[Any]" = WeakSet()


class _KernelStderr(io.TextIOBase):
    """Forwards a kernel's standard error. A notice that several kernels print appears once."""

    def write(self, text: str) -> int:
        for line in text.splitlines(keepends=True):
            if line.startswith(NOTICE_PREFIX):
                print_notice(line.removeprefix(NOTICE_PREFIX).rstrip())
            else:
                print(line, end="", file=sys.stderr, flush=True)
        return len(text)


def get_notebook_path(chapter: str) -> Path:
    """Locate a chapter's notebook.

    Args:
        chapter: one of `CHAPTERS`.

    Returns:
        The path of the shipped `.ipynb` file.
    """
    check_choice("chapter", chapter, CHAPTERS)
    return get_shipped_directory("notebooks") / f"{chapter}.ipynb"


def read_declared_parameters(chapter: str) -> dict[str, Any]:
    """Read a chapter's parameters cell.

    Args:
        chapter: one of `CHAPTERS`.

    Returns:
        The default of each parameter, by name.
    """
    return parameters.NotebookSource.from_file(get_notebook_path(chapter)).defaults


def plan_build(chapters: list[str], values: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Assign each parameter to the chapters that declare it.

    Args:
        chapters: the chapters to build; empty means all.
        values: the parameters from the command line.

    Returns:
        The converted values for each chapter.

    Raises:
        InputError: no chapter declares a parameter, or a value does not fit its type.
    """
    declared = {chapter: read_declared_parameters(chapter) for chapter in chapters or CHAPTERS}
    all_names = dict.fromkeys(name for defaults in declared.values() for name in defaults)
    for name in values:
        check_choice("parameter", name, [n for n in all_names if n not in parameters.DIRECTORIES])
    return {
        chapter: {
            name: parameters.convert_parameter(name, value, defaults[name])
            for name, value in values.items()
            if name in defaults
        }
        for chapter, defaults in declared.items()
    }


def execute_chapter(
    chapter: str,
    values: Mapping[str, Any],
    scratch_directory: Path,
    input_files: Mapping[str, bytes] | None = None,
    *,
    record: str = "",
    thread_count: int = 0,
) -> dict[str, bytes]:
    """Execute a chapter's notebook in a new kernel.

    Args:
        chapter: one of `CHAPTERS`.
        values: its parameters.
        scratch_directory: where the chapter may write while it runs.
        input_files: other chapters' results files that this one reads, by relative path.
        record: a recorded run to render, instead of running the study.
        thread_count: a limit for a chapter that runs concurrently with others; 0 means none.

    Returns:
        The executed notebook and its results files, by their paths under an output directory.

    Raises:
        InputError: the notebook raised one.
        ExecutionError: a cell failed, or the kernel died.
    """
    defaults = read_declared_parameters(chapter)
    values = {name: value for name, value in values.items() if value != defaults[name]}
    input_files = input_files or {}
    environment = {RECORD_VARIABLE: record, IN_BUILD_VARIABLE: "1"}
    if thread_count:  # The progress bars of concurrent chapters would overwrite each other.
        environment |= {"OMP_NUM_THREADS": str(thread_count), "TQDM_DISABLE": "1"}
    status = "drawing its recorded run" if record else "running"
    print(f"{chapter}: {status}\n", end="", flush=True)  # A single write is thread-safe.
    directory = scratch_directory.absolute() / f"{chapter}-{uuid.uuid4().hex[:8]}"
    Output(directory).write(input_files)
    notebook = _run_papermill(chapter, values, directory, environment)
    if record:  # Live prose describes images that a record lacks. Live code stays, to be read.
        notebook.cells = [
            cell
            for cell in notebook.cells
            if cell.cell_type == "code" or LIVE_TAG not in cell.metadata.get("tags", ())
        ]
    make_shareable(notebook)
    paths = {path.relative_to(directory).as_posix(): path for path in directory.glob("[!.]*/*")}
    files = {name: path.read_bytes() for name, path in paths.items() if name not in input_files}
    return files | {f"notebooks/{chapter}.ipynb": f"{nbformat.writes(notebook)}\n".encode()}


def stop_kernels() -> None:
    """Kill the kernels that `execute_chapter` has started in other threads."""
    for manager in list(_KERNEL_MANAGERS):
        if process := getattr(manager.provisioner, "process", None):
            process.kill()


def _run_papermill(
    chapter: str, values: Mapping[str, Any], directory: Path, environment: Mapping[str, str]
) -> nbformat.NotebookNode:
    import papermill
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from nbclient.exceptions import DeadKernelError

    class CurrentPythonKernelManager(AsyncKernelManager):
        """Ignores installed kernels: a user's "python3" may be another environment."""

        def __init__(self, **options: Any) -> None:
            if sys.platform == "linux":  # A TCP port can be taken between its choice and its use.
                options |= {"transport": "ipc", "ip": f"@lungbook-{uuid.uuid4().hex}"}
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            _KERNEL_MANAGERS.add(self)
            await super().start_kernel(**options | {"env": {**os.environ, **environment}})

    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # Its errors are reported below.
    try:
        # papermill gets no path, since it would treat one as a format string.
        return papermill.execute_notebook(
            nbformat.read(get_notebook_path(chapter), 4),
            None,
            parameters={**values, "out": str(directory)},
            kernel_name="python3",
            kernel_manager_class=CurrentPythonKernelManager,
            skip_cells_with_tag=LIVE_TAG if environment[RECORD_VARIABLE] else "skip-execution",
            progress_bar=False,
            request_save_on_cell_execute=False,
            stderr_file=_KernelStderr(),
            # A file in the user's working directory must not shadow a library.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL", "--IPKernelApp.ignore_cwd=True"],
        )
    except DeadKernelError:
        raise ExecutionError(
            f"The kernel of chapter {chapter!r} was killed, possibly for lack of memory. The same "
            "command resumes."
        ) from None
    except papermill.PapermillExecutionError as error:
        if error.ename in (InputError.__name__, SeriesChoiceError.__name__):
            raise InputError(error.evalue) from None
        if error.ename in EXPECTED_FAILURES:
            raise ExecutionError(
                f"Chapter {chapter!r} failed: {error.evalue or error.ename}"
            ) from None
        raise ExecutionError(
            "\n".join(error.traceback) + f"\nChapter {chapter!r} failed in cell {error.exec_count} "
            f"({error.source.strip().splitlines()[0]}): {error.ename}: {error.evalue}"
        ) from None
