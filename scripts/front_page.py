"""Write the recorded results into the README and the front page. Run it after recording."""

import base64
import re
from pathlib import Path

import numpy as np

from headlines import compute_headlines
from lungbook import load_nodules
from lungbook.adaptation.shifts import Shift, apply_shift
from lungbook.book import recorded
from lungbook.utils.files import get_shipped_directory
from lungbook.views import galleries, style

PAGES = (
    get_shipped_directory("book").parent / "README.md",
    get_shipped_directory("book") / "index.md",
)
GENERATED_BLOCK = r"(?s)(<!-- From scripts/front_page.py -->).*(<!-- to here. -->)"
SHIFTS = {
    "as trained": Shift("clean"),
    "dead pixels": Shift("pepper", 0.5),
    "noise": Shift("gaussian", 0.3),
    "blur": Shift("blur", 3),
    "coarse pixels": Shift("resolution", 3),
    "rings (blind)": Shift("rings", 0.2),
}
METHODS = {
    "frozen": ("the network, left alone", style.GREY),
    "robust": ("robust training", style.ORANGE),
    "imitation": ("and then an imitation of the scanner", style.BLUE),
}


def with_headlines(page: Path) -> str:
    """Regenerate a page's table of headline results. In the book, each row links to its chapter.

    Args:
        page: one of `PAGES`.

    Returns:
        The page's text, with the block between its two marker comments replaced.
    """
    lines = ["| question | answer |", "|---|---|"]
    for question, answer, chapter in compute_headlines():
        cell = question if page.name == "README.md" else f"[{question}]({chapter}.ipynb)"
        lines.append(f"| {cell} | {answer} |")
    table = "\n".join(lines)
    return re.sub(
        GENERATED_BLOCK,
        lambda match: f"{match[1]}\n\n{table}\n\n{match[2]}",
        page.read_text("utf-8"),
    )


def write_figure() -> None:
    """Plot the recorded accuracy under each domain shift to `book/_static/front.png`."""
    run = recorded.load_record("adaptation-luna16-3d")
    phantoms = load_nodules(profile="smoke")
    nodule = phantoms[phantoms.index["kind"] == "spiculated"][:1].plane("axial")
    style.apply_theme()
    figure = style.create_figure(3.7)
    image_panels, bar_panels = figure.subplots(2, len(SHIFTS), sharey="row", height_ratios=[1, 1.5])
    columns = zip(image_panels, bar_panels, SHIFTS.items(), strict=True)
    for image_axes, axes, (title, shift) in columns:
        galleries.draw_hu(image_axes, apply_shift(nodule, shift).hu[0])
        image_axes.set_title(title)
        for index, (model, (label, colour)) in enumerate(METHODS.items()):
            estimate = run.get_estimate(model, "balanced_accuracy", str(shift))
            value, low, high = 100 * np.array([estimate.value, estimate.low, estimate.high])
            axes.bar(index, value, color=colour, label=label if axes is bar_panels[0] else None)
            axes.plot([index, index], [low, high], color="black", linewidth=0.8)
        axes.set(xticks=[], ylim=(50, 100))
    bar_panels[0].set_ylabel("balanced accuracy (%)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    png = style.render_figure(
        figure, "pictures: synthetic. Bars: real CT (luna16-3d), simulated shifts"
    )
    (get_shipped_directory("book") / "_static" / "front.png").write_bytes(base64.b64decode(png))


if __name__ == "__main__":
    write_figure()
    for path in PAGES:
        path.write_text(with_headlines(path), "utf-8")
