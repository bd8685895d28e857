"""A notebook's parameters: their declarations, their conversion, and their redaction."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from lungbook.datasets.sources.named_scans import PATIENT_NUMBERS
from lungbook.errors import InputError
from lungbook.utils.choices import BOOLEAN_WORDS, PROFILES, check_choice
from lungbook.utils.files import get_shipped_directory

WITHHELD = "(your own)"
DIRECTORIES = ("out", "results")
"""These locate files and do not affect results. A build sets them itself."""
PUBLIC_MARKER = "(public)"
"""Ends the comment of a text parameter whose value is never a path or a patient's name."""


@dataclass(frozen=True)
class NotebookSource:
    """The parameters and code of a notebook file.

    Attributes:
        defaults: the default of each parameter, by name. Its type is the parameter's type.
        public_names: the parameters whose comment ends with `PUBLIC_MARKER`.
        code_cells: the source of each code cell.
    """

    defaults: dict[str, Any]
    public_names: set[str]
    code_cells: list[str]

    @classmethod
    def from_file(cls, path: Path) -> "NotebookSource":
        """Inspect a notebook, whose cell with the tag `parameters` declares them.

        Args:
            path: an `.ipynb` file.

        Returns:
            Its parameters and code.
        """
        # Not `papermill.inspect_notebook`, which treats the path as a format string.
        from papermill.translators import PythonTranslator

        defaults, public_names, code_cells = {}, set(), []
        for cell in json.loads(path.read_bytes())["cells"]:
            source = "".join(cell["source"])
            if cell["cell_type"] == "code":
                code_cells.append(source)
            if "parameters" in cell["metadata"].get("tags", ()):
                for parameter in PythonTranslator.inspect({"source": source}):
                    defaults[parameter.name] = _parse_literal(parameter.default)
                    if parameter.help.endswith(PUBLIC_MARKER):
                        public_names.add(parameter.name)
        return cls(defaults, public_names, code_cells)

    def list_variables(self) -> set[str]:
        """Return the names that the code cells assign."""
        nodes: list[ast.AST] = []
        for source in self.code_cells:
            with suppress(SyntaxError):  # A cell with an IPython magic.
                nodes += ast.walk(ast.parse(source))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def parse_assignments(source: str) -> dict[str, Any]:
    """Parse the top-level assignments of a cell.

    Args:
        source: Python code.

    Returns:
        Each value by name. An expression that is not a literal is returned as its source text.
    """
    return {
        ast.unparse(statement.targets[0]): _parse_literal(ast.unparse(statement.value))
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign)
    }


def check_spelling(variables: Mapping[str, Any], parameter_names: Collection[str]) -> None:
    """Refuse a variable that is probably a misspelt parameter.

    Args:
        variables: the variables to check. Only numbers, text and paths are considered.
        parameter_names: the declared parameters.

    Raises:
        InputError: a name is close to a parameter's, without being one or extending one as
            `seed2` and `scan_path` do.
    """
    for name, value in variables.items():
        stem = re.split(r"(?<=[a-z])(?=\d|_)", name)[0]
        is_scalar = isinstance(value, str | int | float | Path)
        if not is_scalar or name in parameter_names or stem in parameter_names:
            continue
        if matches := get_close_matches(name.lower(), parameter_names, n=1, cutoff=0.75):
            raise InputError(
                f"Unknown parameter {name!r}. Did you mean {matches[0]!r}? Correct the name; in "
                f"JupyterLab, also run `del {name}` or restart the kernel."
            )


def convert_parameter(name: str, value: Any, default: Any) -> Any:
    """Convert a value to the type of the parameter's default.

    Args:
        name: the parameter.
        value: from the command line, from papermill or from an edited cell.
        default: the declared default. If it is not a str, bool, int or float, any value passes.

    Returns:
        The converted value, such as False for "false".

    Raises:
        InputError: the value has no such conversion, or is out of range.
    """
    if isinstance(default, str):
        text = _convert_text(name, value)
        return check_choice(name, text, PROFILES) if name == "profile" else text
    if not isinstance(default, int | float):
        return value
    is_count = isinstance(default, int) and default >= 0
    with suppress(KeyError, ValueError):
        if isinstance(default, bool):
            return BOOLEAN_WORDS[str(value).strip().lower()]
        number = type(default)(str(value))
        if (0 <= number < 2**31) if is_count else math.isfinite(number):
            return number
    expected = {
        bool: "true or false",
        int: "an integer in [0, 2**31)" if is_count else "an integer",
        float: "a finite number",
    }[type(default)]
    raise InputError(f"The parameter {name} must be {expected}, got {reprlib.repr(value)}.")


def redact_parameter(name: str, value: Any) -> Any:
    """Withhold a value that could be a path or a patient's name.

    Args:
        name: the parameter.
        value: its value.

    Returns:
        The value if it is a number, a flag, a profile, a public dataset's name or a shipped
        notebook's default, or if such a notebook marks the parameter public. Otherwise `WITHHELD`.
    """
    manifests = get_shipped_directory("data_manifests").glob("*.toml")
    public_values = [None, "", "none", "semi-synthetic", *PATIENT_NUMBERS, *PROFILES]
    public_values += [path.stem for path in manifests]
    notebooks = _read_shipped_notebooks()
    public_values += [notebook.defaults.get(name) for notebook in notebooks]
    is_public = (
        isinstance(value, int | float)
        or any(type(value) is type(public) and value == public for public in public_values)
        or any(name in notebook.public_names for notebook in notebooks)
    )
    return value if is_public else WITHHELD


@cache
def _read_shipped_notebooks() -> list[NotebookSource]:
    return list(map(NotebookSource.from_file, get_shipped_directory("notebooks").glob("*.ipynb")))


def _parse_literal(source: str) -> Any:
    try:
        return ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return source


def _convert_text(name: str, value: Any) -> str:
    if not isinstance(value, str | Path):
        # The text cannot be recovered: papermill parses both 7 and 007 as the number 7.
        raise InputError(
            f"The parameter {name} must be text, got {reprlib.repr(value)}. In a notebook, put it "
            f"in quotes. With papermill, write `-r {name} VALUE`, since -p turns 007 into 7."
        )
    if value == WITHHELD:
        raise InputError(f"The parameter {name} was redacted from this copy. Set it again.")
    return str(value)
