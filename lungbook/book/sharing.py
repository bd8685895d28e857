"""Redact the user's paths from executed notebooks, and detect pages with private data."""

import ast
import json

import nbformat

from lungbook.book import parameters

PRIVATE_DATA_NOTICE = "This page shows your own data."
PARAMETER_TAGS = {"parameters", "injected-parameters"}


def make_shareable(notebook: nbformat.NotebookNode) -> None:
    """Remove private parameter values, papermill's notebook metadata and standard error output.

    The parameter `out` becomes relative, so that a rerun from `OUT/notebooks` writes to `OUT`.

    Args:
        notebook: an executed notebook, which is modified in place.
    """
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec", "language_info")}
    for cell in notebook.cells:
        tags = set(cell.metadata.get("tags", ()))
        if PARAMETER_TAGS & tags:
            cell.source = _redact_parameters(cell.source, "injected-parameters" in tags)
        if cell.cell_type == "code":  # Warnings and progress bars can contain paths.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _redact_parameters(source: str, injected: bool) -> str:
    lines, values = source.splitlines(), parameters.parse_assignments(source)
    for statement in reversed(ast.parse(source).body):
        if not isinstance(statement, ast.Assign):
            continue
        name = ast.unparse(statement.targets[0])
        value = values[name]
        redacted = parameters.redact_parameter(name, value)
        if name == "out":
            redacted = ".." if injected else "_build"
        if redacted != value:
            assignment = f"{name} = {json.dumps(redacted)}"
            lines[statement.lineno - 1 : statement.end_lineno] = [assignment]
    return "\n".join(lines)


def is_private(notebook: nbformat.NotebookNode) -> bool:
    """Check whether a notebook displays the user's data.

    Args:
        notebook: an executed notebook, from this or an earlier release.

    Returns:
        Whether an output contains the notice `PRIVATE_DATA_NOTICE`, or an earlier wording of it.
    """
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    texts = (output.get("data", {}).get("text/markdown", "") for output in outputs)
    return any("your own data.**" in text for text in texts)
