"""The theme and sizes of all figures, with a colour-blind-safe palette."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 7.5
"""The width of the book's text column in inches, so that fonts are not scaled down."""
PHONE_WIDTH = 3.9
ON_A_PHONE = ContextVar("phone_layout", default=False)
PALETTE = sns.color_palette("colorblind")
BLUE, ORANGE, GREEN, RED, PURPLE, BROWN, PINK, GREY, _, SKY = PALETTE
MODEL_COLOURS = {
    "recommended": "black",
    "compact_2d": PURPLE,
    "central_mean": GREY,
    "blobness": BROWN,
    "radial": GREEN,
    "alexnet_2d": SKY,
    "alexnet_3d": BLUE,
    "resnet_2d": ORANGE,
    "resnet_3d": RED,
    "laa950": GREY,
    "perc15": BROWN,
    "conv_lstm": RED,
    "frozen": "black",
    "alexnet": SKY,
    "resnet": GREY,
    "mann": BROWN,
    "resnet_mann": RED,
    "frozen_mann": BLUE,
}


def apply_theme() -> None:
    """Set Matplotlib's global defaults to the book's theme."""
    # Disable mathtext, so that a "$" in a user's text is rendered literally.
    settings = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    sns.set_theme("paper", "ticks", PALETTE, font_scale=1.1, rc=settings)


def create_figure(height: float) -> Figure:
    """Create a figure as wide as the text column, or as a phone's screen.

    Args:
        height: in inches.

    Returns:
        An empty figure with constrained layout.
    """
    width = PHONE_WIDTH if ON_A_PHONE.get() else WIDTH
    return Figure(figsize=(width, height), layout="constrained")


def create_panels(count: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    """Create a figure with a row of panels, or a column in the phone layout.

    Args:
        count: the number of panels.
        height: of the row, in inches.
        **options: passed to `Figure.subplots`, such as `sharey`.

    Returns:
        The figure and its axes.
    """
    figure = create_figure(0.85 * height * count + 0.5 if ON_A_PHONE.get() else height)
    grid = (count, 1) if ON_A_PHONE.get() else (1, count)
    return figure, list(figure.subplots(*grid, squeeze=False, **options).flat)


@contextmanager
def use_phone_layout() -> Iterator[None]:
    """Create narrow figures within the block, so that their text is legible on a phone."""
    token = ON_A_PHONE.set(True)
    try:
        yield
    finally:
        ON_A_PHONE.reset(token)


def assign_colours(models: Iterable[str]) -> dict[str, object]:
    """Assign colours, using `MODEL_COLOURS` so that a model has the same one on every page.

    Args:
        models: the keys of the models in one figure.

    Returns:
        A colour for each. Unlisted models cycle through the unused colours.
    """
    models = list(models)
    used = [MODEL_COLOURS.get(model) for model in models]
    unused = [c for c in (BLUE, ORANGE, GREEN, PURPLE, RED, SKY, PINK, GREY) if c not in used]
    fallbacks = cycle(unused or [BLUE])
    return {model: MODEL_COLOURS.get(model) or next(fallbacks) for model in models}


def render_figure(figure: Figure, source_label: str) -> str:
    """Render a figure on white, so that it stays legible in a dark theme.

    Args:
        figure: modified in place; its layout is frozen.
        source_label: plain text for the lower right corner.

    Returns:
        A base64-encoded PNG.
    """
    # Freeze the layout first, or a legend would move down with the margin and cover the label.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine("none")
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)
    top = -0.04 / figure.get_figheight()
    figure.text(1, top, source_label, ha="right", va="top", size=8, color="0.3", parse_math=False)
    png = io.BytesIO()
    dpi = 190 if ON_A_PHONE.get() else 130
    figure.savefig(png, format="png", dpi=dpi, bbox_inches="tight", facecolor="white")
    return base64.b64encode(png.getvalue()).decode()
