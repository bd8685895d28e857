"""`lungbook lab`: open the notebooks in JupyterLab."""

import shutil
from contextlib import suppress
from pathlib import Path

from lungbook.errors import InputError, WriteError
from lungbook.utils.files import get_shipped_directory, is_checkout, write_atomically
from lungbook.utils.outputs import Output


def prepare_notebooks() -> Path:
    """Provide editable notebooks, with the manual beside them. No notebook is overwritten.

    Returns:
        `notebooks/` in a checkout, or else a copy in `./lungbook-notebooks/`.
    """
    source = get_shipped_directory("notebooks")
    directory = source if is_checkout() else Path("lungbook-notebooks").resolve()
    for notebook in source.glob("*.ipynb"):
        if not (directory / notebook.name).exists():
            with write_atomically(directory / notebook.name) as temporary_path:
                shutil.copyfile(notebook, temporary_path)
    _copy_manual(directory / "manual")
    return directory


def _copy_manual(directory: Path) -> None:
    """Copy the pages that the chapters link to, since JupyterLab serves nothing above its root."""
    for page in get_shipped_directory("book").glob("*.md"):
        text = page.read_text("utf-8")
        for notebook in get_shipped_directory("notebooks").glob("*.ipynb"):
            text = text.replace(f"]({notebook.name}", f"](../{notebook.name}")
        # Skip pages that the user has edited, and tolerate a read-only checkout.
        with suppress(InputError, WriteError):
            Output(directory).write({page.name: text.encode()})


def launch_lab(options: list[str]) -> None:
    """Run JupyterLab in this process, so that it alone handles Ctrl-C and other signals.

    Args:
        options: JupyterLab's command-line options.
    """
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([f"--ServerApp.root_dir={prepare_notebooks()}", *options])
