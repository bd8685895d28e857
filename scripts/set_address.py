"""Set the project's GitHub URL, so that the notebooks run on Colab. Commit the result.

python scripts/set_address.py https://github.com/OWNER/NAME
"""

import argparse
from pathlib import Path

import nbformat

from lungbook.book.colab import GITHUB_URL, URL_SETTING
from lungbook.errors import InputError
from lungbook.utils.files import write_text

SETUP_SOURCE = """\
import sys

if "google.colab" in sys.modules:  # Colab starts with a bare machine.
    %pip install --quiet git+{address}"""


def set_address(address: str, repository: Path) -> None:
    """Write the URL to `book/_config.yml`, and add an installation cell to each notebook.

    Args:
        address: the project's URL on GitHub.
        repository: the root of the clone to modify.

    Raises:
        InputError: if `address` is not the URL of a GitHub repository.
    """
    if not (match := GITHUB_URL.fullmatch(address)):
        raise InputError(f"address must match https://github.com/OWNER/NAME, got {address!r}.")
    address = f"https://github.com/{match[1]}"
    config = repository / "book" / "_config.yml"
    write_text(config, URL_SETTING.sub(rf'\1"{address}"', config.read_text("utf-8")))
    for path in (repository / "notebooks").glob("*.ipynb"):
        notebook = nbformat.read(path, 4)
        cells = [cell for cell in notebook.cells if cell.id != "colab"]
        tags = [cell.metadata.get("tags", ()) for cell in cells]
        index = next(index for index, cell_tags in enumerate(tags) if "parameters" in cell_tags)
        setup = nbformat.v4.new_code_cell(SETUP_SOURCE.format(address=address), id="colab")
        setup.metadata["tags"] = ["remove-cell"]
        notebook.cells = [*cells[: index + 1], setup, *cells[index + 1 :]]
        write_text(path, nbformat.writes(notebook) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    set_address(parser.parse_args().address, Path(__file__).resolve().parents[1])
