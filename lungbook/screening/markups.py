"""Findings as a point list for 3D Slicer."""

import json

import pandas as pd

SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/"
    "Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
)


def encode_markups(findings: pd.DataFrame) -> bytes:
    """Encode findings as a `.mrk.json` file.

    Args:
        findings: Rows of `findings.csv`, with positions in LPS mm.

    Returns:
        The file's bytes.
    """
    points = []
    for row in findings.to_dict("records"):
        description = f"{row['kind']}, score {row['score']:.2f}. Not for clinical use."
        point = {
            "id": str(row["finding"]),
            "label": f"{row['finding']}: {row['diameter_mm']:.1f} mm",
            "description": f"{description} Models: {row['models']}.",
            "position": [row["x"], row["y"], row["z"]],
        }
        points.append(point)
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    return json.dumps({"@schema": SCHEMA, "markups": [markup]}, indent=1).encode()
