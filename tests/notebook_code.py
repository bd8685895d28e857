"""Access to the notebooks' code, so that it can be tested without a kernel."""

import ast
from types import ModuleType

import nbformat

from lungbook.book import execution


def read_code_cells(chapter):
    cells = nbformat.read(execution.get_notebook_path(chapter), 4).cells
    # The cell that installs lungbook on Colab is not plain Python.
    return [cell.source for cell in cells if cell.cell_type == "code" and cell.id != "colab"]


def find_cell(chapter, fragment):
    return next(source for source in read_code_cells(chapter) if fragment in source)


def load_definitions(chapter):
    """Return a module with a notebook's top-level imports, functions and upper-case constants."""
    statements = ast.parse("\n".join(read_code_cells(chapter))).body
    tree = ast.Module(list(filter(is_definition, statements)), type_ignores=[])
    module = ModuleType(chapter)
    exec(compile(tree, f"<{chapter}>", "exec"), vars(module))
    return module


def is_definition(statement):
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0]).isupper()
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef)
