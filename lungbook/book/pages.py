"""Convert an executed notebook into the book's pages.

A notebook's cells are in execution order. A page is in reading order: the answer first, each
solution below its question, and the parameters in the footer.
"""

import base64
import hashlib
import re
from html import escape
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from lungbook.book import glossary

Cells = list[NotebookNode]
FOOTER_KEY = "lungbook_foot"
"""The metadata key that marks a chapter's footer output."""
PAGE_TAG_PREFIX = "page:"
"""A Markdown cell with the tag `page:NAME` starts the page NAME."""
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
FIGURE_DIRECTORY = "_static/figures"


def build_pages(
    chapter: str, notebook: NotebookNode, source: Path, *, folded: bool, links: str = ""
) -> dict[str, NotebookNode]:
    """Convert a chapter into page notebooks, and write its figures to files.

    Args:
        chapter: the chapter's name, which is also the name of its first page.
        notebook: the executed notebook. Its cells' outputs are modified in place.
        source: the Sphinx source directory, under which the figures are written.
        folded: whether to collapse all code cells, as in a study.
        links: Markdown for each page's footer.

    Returns:
        The pages by name.
    """
    cells = [c for c in notebook.cells if not _has_tag(c, "injected-parameters", "remove-cell")]
    for cell in _select_code_cells(cells):
        outputs = filter(_is_publishable, cell.outputs)
        cell.outputs = [_convert_figure(output, source) for output in outputs]
    footer = _extract_footer(cells, links)
    metadata = _select_keys(notebook.metadata, "kernelspec", "language_info")
    pages = {}
    for name, page_cells in split_pages(chapter, cells).items():
        page_cells = _move_answer_to_top(_interleave_solutions(page_cells))
        glossary.link_terms([cell for cell in page_cells if cell.cell_type == "markdown"])
        page_cells = [*(_collapse_code(page_cells) if folded else page_cells), *footer]
        pages[name] = new_notebook(cells=list(map(_clean_cell, page_cells)), metadata=metadata)
    return pages


def split_pages(chapter: str, cells: Cells) -> dict[str, Cells]:
    """Split cells into pages at each `page:NAME` tag.

    Args:
        chapter: the name of the first page.
        cells: the notebook's cells.

    Returns:
        Each page's cells, by page name.
    """
    pages: dict[str, Cells] = {chapter: []}
    name = chapter
    for cell in cells:
        for tag in cell.metadata.get("tags", ()):
            name = tag.removeprefix(PAGE_TAG_PREFIX) if tag.startswith(PAGE_TAG_PREFIX) else name
        pages.setdefault(name, []).append(cell)
    return pages


def _has_tag(cell: NotebookNode, *tags: str) -> bool:
    return bool(set(tags) & set(cell.metadata.get("tags", ())))


def _select_keys(metadata: NotebookNode, *keys: str) -> dict:
    return {key: metadata[key] for key in keys if key in metadata}


def _select_code_cells(cells: Cells) -> Cells:
    return [cell for cell in cells if cell.cell_type == "code"]


def _make_code_cell(source: str, outputs: list, tag: str, prompt: str = "") -> NotebookNode:
    cell = new_code_cell(source, outputs=outputs, metadata={"tags": [tag]})
    if prompt:
        cell.metadata["mystnb"] = {"code_prompt_show": prompt, "code_prompt_hide": "Hide it"}
    return cell


def _clean_cell(cell: NotebookNode) -> NotebookNode:
    """Copy a cell without papermill's metadata, and adapt its links to the book's flat layout."""
    if cell.cell_type == "markdown":
        return new_markdown_cell(cell.source.replace("](manual/", "]("))
    metadata = _select_keys(cell.metadata, "tags", "mystnb")
    source = cell.source or "pass"  # MyST-NB drops a cell with no code, and its outputs too.
    return new_code_cell(source, outputs=cell.outputs, metadata=metadata)


def _is_publishable(output: NotebookNode) -> bool:
    return output.get("name") != "stderr" and WIDGET_MIME_TYPE not in output.get("data", {})


def _convert_figure(output: NotebookNode, source: Path) -> NotebookNode:
    """Convert a PNG output to HTML with its alt text and any variant for narrow screens."""
    metadata = output.get("metadata", {}).get("image/png", {})
    if "alt" not in metadata:
        return output
    url = _save_figure(output.data["image/png"], source)
    html = f'<img src="{url}" alt="{escape(metadata["alt"])}">'
    if "narrow" in metadata:
        narrow_url = _save_figure(metadata["narrow"], source)
        html = f'<source media="(max-width: 600px)" srcset="{narrow_url}">{html}'
    html = f'<div class="lungbook-figure" tabindex="0"><picture>{html}</picture></div>'
    return new_output("display_data", {"text/html": html})


def _save_figure(png: str, source: Path) -> str:
    name = f"{FIGURE_DIRECTORY}/{hashlib.sha256(png.encode()).hexdigest()[:16]}.png"
    (source / FIGURE_DIRECTORY).mkdir(exist_ok=True)
    (source / name).write_bytes(base64.b64decode(png))
    return name


def _extract_footer(cells: Cells, links: str) -> Cells:
    """Remove the footer outputs and the parameters from `cells`, and return them as cells."""
    footer_outputs = []
    for cell in _select_code_cells(cells):
        footer_outputs += [
            output for output in cell.outputs if FOOTER_KEY in output.get("metadata", {})
        ]
        cell.outputs = [output for output in cell.outputs if output not in footer_outputs]
    footer = [new_markdown_cell(links)] if links else []
    footer.append(_make_code_cell("", footer_outputs, "remove-input"))
    footer[-1].metadata["tags"].append("foot")
    for cell in [cell for cell in cells if _has_tag(cell, "parameters")]:
        cells.remove(cell)
        prompt = "Show the parameters and their defaults"
        footer.append(_make_code_cell(cell.source, [], "hide-input", prompt))
    return footer


def _move_answer_to_top(cells: Cells) -> Cells:
    answers = [cell for cell in cells if _has_tag(cell, "answer")]
    if not answers:
        return cells
    title, _, introduction = cells[0].source.partition("\n")
    outputs = [output for cell in answers for output in cell.outputs]
    answer = _make_code_cell("", outputs, "remove-input")
    answer.metadata["tags"].append("answer")
    rest = [cell for cell in cells[1:] if not _has_tag(cell, "answer")]
    return [new_markdown_cell(title), answer, new_markdown_cell(introduction), *rest]


def _interleave_solutions(cells: Cells) -> Cells:
    """Move solution n before question n + 1, and the last solution to the end."""
    solutions: list[NotebookNode] = []
    for cell in (cell for cell in cells if _has_tag(cell, "solution")):
        prompt = f"Show the solution to {len(solutions) + 1}"
        solutions.append(_make_code_cell(cell.source, cell.outputs, "hide-cell", prompt))
    ordered: Cells = []
    for cell in (cell for cell in cells if not _has_tag(cell, "solution")):
        if cell.cell_type == "code":
            ordered.append(cell)
            continue
        for text in filter(None, re.split(r"(?m)^(?=\*\*\d+\.\*\*)", cell.source)):
            if solutions and re.match(r"\*\*(?!1\.)\d+\.\*\*", text):
                ordered.append(solutions.pop(0))
            ordered.append(new_markdown_cell(text))
    return ordered + solutions


def _collapse_code(cells: Cells) -> Cells:
    """Merge consecutive code cells into one collapsed cell, followed by all their outputs."""
    merged: Cells = []
    for cell in cells:
        if cell.cell_type != "code" or _has_tag(cell, "hide-cell", "answer"):
            merged.append(cell)
            continue
        if not (merged and _has_tag(merged[-1], "hide-input")):
            merged.append(_make_code_cell("", [], "hide-input", "Show the code"))
        if not _has_tag(cell, "remove-input"):
            merged[-1].source = f"{merged[-1].source}\n\n{cell.source}".strip()
        merged[-1].outputs += cell.outputs
    for cell in _select_code_cells(merged):
        if not cell.source and _has_tag(cell, "hide-input"):
            cell.metadata["tags"] = ["remove-input"]
    return merged
