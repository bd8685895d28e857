"""A self-contained HTML report of one scan. It gives measurements and no diagnosis."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from scipy.ndimage import binary_dilation

from lungbook import __version__
from lungbook.ct.hounsfield import DISPLAY_WINDOWS, to_8_bit
from lungbook.ct.outline import Outline
from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan
from lungbook.screening.detection import REPORT_THRESHOLD, Findings
from lungbook.screening.networks import ModelCard

PAGE_TEMPLATE = Template(Path(__file__).with_suffix(".html").read_text("utf-8"))
CONTOUR_COLOUR, AXIS_COLOUR = (255, 160, 0), (0, 110, 255)
IMAGE_SIZE = 160
MAX_ILLUSTRATED = 12
NO_FINDING = "<p>No finding scored 0.5 or more. That does not rule a nodule out.</p>"
LISTED_COLUMNS = {
    "finding": "finding",
    "side": "side",
    "diameter_mm": "diameter (mm)",
    "max_diameter_mm": "longest (mm)",
    "texture": "texture",
    "slice": "slice",
    "instance_number": "instance",
}
ROLE_NAMES = {
    "detector": "Detector",
    "classifier": "Classifier",
    "outliner": "Outliner",
    "masses": "Mass finder",
}
PLANES = {
    # The LPS directions down and across the image, and its side labels clockwise from the top.
    "axial": ([0, 1, 0], [1, 0, 0], "ALPR"),
    "coronal": ([0, 0, -1], [1, 0, 0], "HLFR"),
    "sagittal": ([0, 0, -1], [0, 1, 0], "HPFA"),
}
REGIONS = {"both lungs": "", "right": "_right", "left": "_left"}
REGIONS |= {"upper third": "_upper", "middle third": "_middle", "lower third": "_lower"}


def render_report(
    name: str,
    scan: Scan,
    findings: Findings,
    densities: Mapping[str, float],
    notes: Sequence[str],
    cards: Sequence[ModelCard],
) -> str:
    """Render one scan's report.

    Args:
        name: The patient's id.
        scan: The scan.
        findings: Its findings. The likely and the possible ones are shown.
        densities: The result of `densitometry.compute_densities`.
        notes: The limitations of these results.
        cards: The networks that were used.

    Returns:
        A self-contained HTML page.
    """
    slices_mm, row_mm, column_mm = scan.spacing
    kernel = scan.metadata.kernel
    geometry = f"{len(scan.hu)} slices, {slices_mm:.3g} mm apart; pixels of {column_mm:.2g} by "
    geometry += f"{row_mm:.2g} mm" + (f"; kernel {kernel}" if kernel else "")
    return PAGE_TEMPLATE.substitute(
        name=escape(name),
        geometry=escape(geometry),
        notes="".join(f"<li>{escape(note)}</li>" for note in notes),
        count=f"{findings.likely_count:,}",
        findings=_render_findings(findings.likely, findings, scan, findings.notes) or NO_FINDING,
        possible_count=f"{len(findings.possible):,}",
        possible=_render_findings(findings.possible, findings, scan),
        threshold=REPORT_THRESHOLD,
        densities=format_density_table(densities).to_html(border=0),
        models="".join(f"<li>{escape(_describe_model(card))}</li>" for card in cards),
        version=__version__,
    )


def _describe_model(card: ModelCard) -> str:
    origin = "shipped with lungbook" if card.is_shipped else "a custom model"
    return (
        f"{ROLE_NAMES[card.role]}: {origin}, trained on {card.training_data}. "
        f"Checksum {card.checksum}."
    )


def _render_findings(
    rows: pd.DataFrame, findings: Findings, scan: Scan, notes: Sequence[str] = ()
) -> str:
    if rows.empty:
        return ""
    illustrated = rows.nlargest(MAX_ILLUSTRATED, "diameter_mm").sort_index()
    html = "".join(
        _render_finding(row, findings.outlines[row.finding - 1], scan)
        for row in illustrated.itertuples()
    )
    if len(rows) == len(illustrated):
        return html
    remaining = rows.drop(illustrated.index).dropna(axis="columns", how="all")
    remaining = remaining.filter(LISTED_COLUMNS).rename(columns=LISTED_COLUMNS)
    table = remaining.to_html(index=False, border=0, float_format="%.1f")
    summary = " ".join([*notes, f"The {len(illustrated)} largest are pictured."])
    return f"""<p>{summary}</p>{html}
<details><summary>The other {len(remaining):,}</summary><div class="wide">{table}</div></details>"""


def format_density_table(densities: Mapping[str, float]) -> pd.DataFrame:
    """Format lung densitometry for display.

    Args:
        densities: The result of `densitometry.compute_densities`.

    Returns:
        Text cells, with a row for each of `REGIONS`. A value that is not finite is left empty.
    """
    columns = {
        "litres": ("litres", "{:.1f}"),
        "LAA-950": ("laa950", "{:.1%}"),
        "LAA-950, normalised": ("laa950_normalised", "{:.1%}"),
        "Perc15": ("perc15", "{:.0f} HU"),
        "Perc15, normalised": ("perc15_normalised", "{:.0f} HU"),
    }
    table = pd.DataFrame("", list(REGIONS), list(columns))
    for region, suffix in REGIONS.items():
        for heading, (key, number_format) in columns.items():
            if np.isfinite(value := densities[key + suffix]):
                table.loc[region, heading] = number_format.format(value)
    return table


def render_planes(
    scan: Scan, outline: Outline, window: tuple[int, int] = DISPLAY_WINDOWS["lung"]
) -> tuple[np.ndarray, float]:
    """Render a lesion's largest cross-section in each of `PLANES`.

    Args:
        scan: The scan.
        outline: The segmentation. Its contour is drawn, and its axes on the axial image.
        window: The HU of black and of white.

    Returns:
        RGB images of shape (3, IMAGE_SIZE, IMAGE_SIZE, 3), and their width in mm.
    """
    width_mm = 10 * np.ceil(max(40, 2.5 * outline.diameter_mm, 1.2 * outline.max_diameter_mm) / 10)
    offsets = (np.arange(IMAGE_SIZE) - (IMAGE_SIZE - 1) / 2) * width_mm / IMAGE_SIZE
    images = []
    for plane, (down, across, _) in PLANES.items():
        centre = outline.locate_section(int(np.abs(np.cross(down, across)).argmax()))
        points = centre + offsets[:, None, None] * down + offsets[:, None] * across
        pixels = to_8_bit(sample_points(scan, points), window)[..., None].repeat(3, -1)
        inside = outline.contains(points)
        pixels[binary_dilation(inside) & ~inside] = CONTOUR_COLOUR
        image = Image.fromarray(pixels)
        for axis in outline.axial_axes if plane == "axial" else ():
            ends = (np.array(axis) - points[0, 0])[:, :2] * IMAGE_SIZE / width_mm
            ImageDraw.Draw(image).line(ends.round().ravel().tolist(), AXIS_COLOUR)
        images.append(image)
    return np.array(images), float(width_mm)


def _render_finding(row: Any, outline: Outline, scan: Scan) -> str:
    images, width_mm = render_planes(scan, outline)
    figures = ""
    for pixels, (plane, (_, _, sides)) in zip(images, PLANES.items(), strict=True):
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "png", compress_level=1)
        data_uri = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        side_labels = "".join(f"<b>{side}</b>" for side in sides)
        image = f'<img src="{data_uri}" alt="Finding {row.finding}, {plane}, with its contour">'
        caption = plane
        if plane == "axial":
            caption += f", {_describe_slice(scan, outline.axial_axes[0].start)}"
        figures += (
            f"<figure><div>{side_labels}{image}</div><figcaption>{caption}</figcaption></figure>"
        )
    return f"""<section class="finding">{figures}<p>
<strong>{row.finding}. {row.side.capitalize()} {row.kind}, {row.diameter_mm:.1f} mm</strong><br>
axial axes {row.long_axis_mm:.1f} by {row.short_axis_mm:.1f} mm<br>
longest in any plane {row.max_diameter_mm:.1f} mm<br>
{row.volume_mm3:,.0f} mm³; mean {row.mean_hu:.0f} HU{f"; {row.texture}" if row.texture else ""}<br>
centre in {_describe_slice(scan, outline.centre)}<br>
LPS ({row.x:.0f}, {row.y:.0f}, {row.z:.0f}) mm<br>
score {row.score:.2f}; each picture is {width_mm:.0f} mm wide</p></section>"""


def _describe_slice(scan: Scan, position: np.ndarray) -> str:
    index, instance_number = scan.locate_slice(position)
    return f"slice {index}" if instance_number is None else f"instance {instance_number}"
