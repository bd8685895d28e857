"""Link the first occurrence of each glossary term on a page."""

import re
from functools import cache

from nbformat import NotebookNode

from lungbook.utils.files import get_shipped_directory

NOT_PROSE = re.compile(
    r"(^[#|].*$|```.*?```|\$\$[^$]*\$\$|\$[^$]*\$|`[^`]*`|\[[^]]*\]\([^)]*\)|<summary>.*$|<[^>]*>)",
    re.MULTILINE,
)
"""Headings, tables, code, equations, links and HTML."""
AMBIGUOUS_TERMS = ("score", "precision", "recall", "window")
"""These are also ordinary words, so they are linked only where they are emphasised."""


@cache
def _load_terms() -> list[str]:
    """Return the terms longest first, so that "average precision" matches before "precision"."""
    text = (get_shipped_directory("book") / "glossary.md").read_text("utf-8")
    return sorted(re.findall(r"(?m)^\w.*(?=\n(?:\w.*\n)*  \S)", text), key=len, reverse=True)


def link_terms(cells: list[NotebookNode]) -> None:
    """Wrap the first occurrence of each glossary term in a MyST `term` role.

    Args:
        cells: the Markdown cells of one page, which are modified in place.
    """
    for term in _load_terms():
        lookbehind = r"(?<=\*)" if term in AMBIGUOUS_TERMS else r"(?<![\w-])"
        pattern = re.compile(rf"{lookbehind}{re.escape(term)}s?(?![\w-])", re.IGNORECASE)
        for cell in cells:
            if _link_first_match(cell, pattern, term):
                break


def _link_first_match(cell: NotebookNode, pattern: re.Pattern[str], term: str) -> bool:
    segments = NOT_PROSE.split(cell.source)  # Prose is at the even indices.
    for index in range(0, len(segments), 2):
        segments[index], count = pattern.subn(
            rf"{{term}}`\g<0> <{term}>`", segments[index], count=1
        )
        if count:
            cell.source = "".join(segments)
            return True
    return False
