"""Progress bars and notices that show in a terminal, in JupyterLab and from a build's kernel."""

import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

IN_BUILD_VARIABLE = "LUNGBOOK_IN_BUILD"
NOTICE_PREFIX = "lungbook: "
_printed_notices: set[str] = set()
_collected_notices: ContextVar[list[str] | None] = ContextVar("collected_notices", default=None)


def print_notice(message: str) -> None:
    """Print a line to standard error, unless this process has printed it before.

    Args:
        message: the line, without `NOTICE_PREFIX`.
    """
    if (notices := _collected_notices.get()) is not None:
        notices.append(message)
    elif message not in _printed_notices:
        _printed_notices.add(message)
        print(f"{NOTICE_PREFIX}{message}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Collect notices instead of printing them, so that a worker can return them to its caller.

    Yields:
        The list to which `print_notice` appends within the block.
    """
    notices: list[str] = []
    token = _collected_notices.set(notices)
    try:
        yield notices
    finally:
        _collected_notices.reset(token)


def track_progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """Create a progress bar that appears only if the work takes over a second.

    Args:
        items: What to iterate over, or None for a bar that the caller updates.
        description: The bar's label.
        **options: Further arguments of `tqdm`.

    Returns:
        The `tqdm` instance.
    """
    # A build forwards its kernel's text to the terminal; a widget would not be displayed.
    if os.environ.get(IN_BUILD_VARIABLE):
        from tqdm import tqdm
    else:
        from tqdm.auto import tqdm  # type: ignore[assignment]
    if multiprocessing.parent_process():  # Several workers' bars would garble each other.
        options["disable"] = True
    return tqdm(items, desc=description, leave=False, delay=1, mininterval=1, **options)
