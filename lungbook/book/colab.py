"""Open the notebooks on Colab, which requires the project's public GitHub URL."""

import re

from lungbook.utils.files import get_shipped_directory

URL_SETTING = re.compile(r'(?m)^(repository:\n  url: )"(.*)"')
GITHUB_URL = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")


def format_colab_link(chapter: str) -> str:
    """Format a link that opens a chapter on Colab.

    Args:
        chapter: the chapter's name.

    Returns:
        Markdown, or "" if `book/_config.yml` has no GitHub URL.
    """
    setting = URL_SETTING.search((get_shipped_directory("book") / "_config.yml").read_text("utf-8"))
    if not (match := GITHUB_URL.fullmatch(setting[2] if setting else "")):
        return ""
    notebook = f"{match[1]}/blob/main/notebooks/{chapter}.ipynb"
    return f"[Open this notebook on Colab](https://colab.research.google.com/github/{notebook})"
