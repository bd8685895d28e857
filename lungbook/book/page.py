"""Notebook outputs: prose, tables, source code and captioned figures."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd
from IPython.display import HTML, Markdown, display
from matplotlib.figure import Figure
from pandas.io.formats.style import Styler

from lungbook.book import exercises
from lungbook.utils.progress import IN_BUILD_VARIABLE
from lungbook.views import names, style


def literal(text: object) -> str:
    """Escape text so that Markdown renders it verbatim.

    Args:
        text: any value, such as a dataset name from the user.

    Returns:
        Its string form, with markup characters replaced by HTML entities.
    """
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};", str(text))


class Page:
    """The display methods of `Chapter` that need no state."""

    def say(self, text: str) -> None:
        """Display computed prose.

        Args:
            text: Markdown. Escape any text from the user with `literal`.
        """
        display(Markdown(text))

    def table(self, frame: pd.DataFrame | Styler, *, as_is: bool = False) -> None:
        """Display a table.

        Args:
            frame: the table.
            as_is: keep the row and column labels, instead of using their display names.
        """
        if isinstance(frame, Styler):
            display(HTML(f'<div class="lungbook-table lungbook-grid">{frame.to_html()}</div>'))
            return
        if not as_is:
            frame = frame.rename(index=names.get_display_name, columns=names.get_display_name)
        options = {"border": 0, "na_rep": "", "justify": "left", "sparsify": False}
        html = frame.to_html(float_format="{:.3g}".format, **options)
        # The style sheet wraps a confidence interval as one unit, below its value.
        html = re.sub(r" (\([^()<]+\))</td>", r" <small>\1</small></td>", html)
        display(HTML(f'<div class="lungbook-table">{html}</div>'))

    def source(self, *objects: Any) -> None:
        """Display source code from the installed package.

        Args:
            *objects: functions or classes of one module.
        """
        code = "\n\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects)
        self.say(f"From `{objects[0].__module__}`:\n\n```python\n{code}```")

    def check(self, exercise: Callable[[Any], None], answer: Any) -> None:
        """Display whether the reader's answer to an exercise is correct.

        Args:
            exercise: a check from `lungbook.book.exercises`.
            answer: the reader's function or value.
        """
        self.say(f"> **Check.** {literal(exercises.grade_exercise(exercise, answer))}")

    def diagram(self, figure: Figure, caption: str) -> None:
        """Display a figure that holds no data, and so has no source label.

        Args:
            figure: the diagram.
            caption: plain text, which is also the alt text.
        """
        self._display_figure(figure, caption, "")

    def _display_figure(
        self,
        figure: Figure,
        caption: str,
        source_label: str,
        redraw: Callable[[], Figure] | None = None,
    ) -> None:
        """Display a figure. In a build, `redraw` also provides a version for phones."""
        metadata = {"alt": caption}
        if redraw and os.environ.get(IN_BUILD_VARIABLE):
            with style.use_phone_layout():
                metadata["narrow"] = style.render_figure(redraw(), source_label)
        png = {"image/png": style.render_figure(figure, source_label)}
        display(png, metadata={"image/png": metadata}, raw=True)
        self.say(f"*{literal(caption)}*")
