"""`lungbook scan`: inference on whole scans, with tables, masks, markups and a report as output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lungbook.ct.densitometry import compute_densities
from lungbook.ct.io.nifti_writer import encode_nifti, remove_shear
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.lungs.notes import MASS_NOTE
from lungbook.ct.scan import Scan, ScanInput
from lungbook.data.readers.scan_list import ScanTable, Source, is_table
from lungbook.errors import raise_problems
from lungbook.screening.detection import COLUMNS, Findings, detect_findings
from lungbook.screening.markups import encode_markups
from lungbook.screening.networks import Networks
from lungbook.screening.report import render_report
from lungbook.screening.scan_output import FINDINGS_FILE, MARKUPS_FILE, ScanOutput, encode_table
from lungbook.training.serialization import Model
from lungbook.utils import cache, inputs

MAX_THIN_SLICE_MM = 3.0
MAX_SOFT_KERNEL_NOISE_HU = 28.0
"""A limit on `noise_hu`. Soft kernels gave 12 to 18 HU, and two sharp kernels 36 and 47 HU."""
FAILURE_NOTE = "This scan could not be used. The command printed the reason."
DECIMALS = dict.fromkeys(["x", "y", "z", "diameter_mm"], 2) | {"mean_hu": 0, "volume_mm3": 1}
DECIMALS |= dict.fromkeys(["long_axis_mm", "short_axis_mm", "max_diameter_mm"], 1)
FINDING_COLUMNS = ["patient", "row", *COLUMNS, "folder", "models"]


class ScanTables(NamedTuple):
    """One call's rows of `scans.csv` and of `findings.csv`."""

    scans: pd.DataFrame
    findings: pd.DataFrame


@dataclass(frozen=True)
class _ScanResult:
    summary: dict[str, Any]
    findings: pd.DataFrame
    files: dict[str, bytes]


def scan(
    path: ScanInput,
    out: str | Path = "_scans",
    *,
    model: Model | str | Path | None = None,
    series: str | None = None,
    allow_synthetic: bool = False,
    trust_orientation: bool = False,
) -> ScanTables:
    """Detect and measure the nodules of a scan, or of a table of scans, and write the results.

    An unusable scan in a table is reported and skipped; its row has no `folder`. Finished scans
    are cached, so a second call resumes.

    Args:
        path: A scan's path, a tensor from `read_ct`, or the path of a table of scans.
        out: The output directory. Its tables keep the scans of earlier calls.
        model: A custom `Classifier` or `Outliner`, or its file, to replace the shipped one.
        series: For a directory with several series, part of one's description, kernel or UID.
        allow_synthetic: Accept a model that was trained on synthetic images only.
        trust_orientation: Accept the header's orientation even if the anatomy contradicts it.

    Returns:
        The DataFrames `(scans, findings)`, with the rows of this call only.

    Example:
        >>> import lungbook
        >>> from lungbook.datasets.synthetic.chest import make_phantom_chest
        >>> chest, _ = make_phantom_chest()  # Or the path of a scan.
        >>> scans, findings = lungbook.scan(chest, out="_scans")
        >>> findings.loc[findings["diameter_mm"].idxmax(), ["side", "kind"]].tolist()
        ['right', 'nodule']
    """
    output = ScanOutput(Path(out).expanduser())
    networks = Networks.load_shipped().replace_model(model, allow_synthetic)
    process = partial(_process_cached, networks=networks, allow_synthetic=allow_synthetic)
    tables = []

    def add_result(row: int, result: _ScanResult) -> None:
        keys = {"patient": result.summary["patient"], "row": row, "folder": None}
        name = output.add_scan(keys | result.summary, result.files)
        tables.append(result.findings.assign(row=row, folder=name))

    try:
        if is_table(path):
            table = ScanTable(
                Path(str(path)).expanduser(),
                skip_unusable=True,
                series=series or "",
                trust_orientation=trust_orientation,
            )
            for row, result in table.read_each(process, _list_jobs(table)):
                add_result(row, result)
            for row in table.left_out:
                keys = {"patient": table.cells.loc[row].get("patient", ""), "row": row}
                output.rows.append(keys | {"notes": FAILURE_NOTE})
        else:
            add_result(0, process(Source.from_input(path, series, None, trust_orientation)))
    finally:
        if tables:
            output.write_tables(FINDING_COLUMNS)
    scans = pd.DataFrame(output.rows).sort_values("row", ignore_index=True)
    return ScanTables(scans, pd.concat(tables, ignore_index=True)[FINDING_COLUMNS])


def _list_jobs(table: ScanTable) -> dict[int, dict[str, Any]]:
    """Return the keyword arguments of `_process_cached` for each distinct row."""
    cells = table.cells.reindex(columns=["patient", "model"], fill_value="")
    expected_litres = table.parse_expected_litres()
    raise_problems(table.problems)
    jobs = {}
    for row in table.list_distinct_rows():
        patient, model = cells.loc[row]
        jobs[row] = {"patient": patient, "expected_litres": expected_litres[row]}
        jobs[row]["model"] = table.resolve_path(model) if model else None
    return jobs


def _process_cached(
    source: Source,
    networks: Networks,
    allow_synthetic: bool,
    model: Path | None = None,
    patient: str = "",
    expected_litres: float | None = None,
) -> _ScanResult:
    networks = networks.replace_model(model, allow_synthetic)
    file_stats = [(str(file.resolve()), inputs.stat_files(file)) for file in source.list_files()]
    options = source.series, source.trust_orientation, patient, expected_litres
    key = networks.cache_key, file_stats, source.volume, options
    with cache.lock_entry("scans", *key) as entry, cache.disable_cache():
        if (result := entry.load()) is None:
            result = _process_scan(source, networks, patient, expected_litres)
            entry.store(result)
        return result


def _process_scan(
    source: Source, networks: Networks, patient: str, expected_litres: float | None
) -> _ScanResult:
    scan = source.read()
    lungs = source.segment_lungs(scan)
    findings = detect_findings(scan, lungs, networks)
    sides = lungs.rasterise_sides(scan)
    density = compute_densities(scan, sides, lungs.litres, expected_litres or np.nan)
    notes = _list_limitations(scan, lungs, findings, density["noise_hu"])

    # `compute_digest` only samples the voxels. Their sum distinguishes scans that differ in a few.
    image_digest = f"{scan.compute_digest()[:8]}-{round(scan.hu.sum(dtype=float)) % 2**32:08x}"
    patient = patient or f"scan-{image_digest[:8]}"
    summary = {
        "patient": patient,
        "kernel": scan.metadata.kernel,
        "thickness_mm": _get_thickness_mm(scan),
        "likely_findings": findings.likely_count,
        "notes": " ".join(notes),
        **{name: round(value, 5) for name, value in density.items()},
        "image_digest": image_digest,
        "models": networks.format_checksums(),
    }
    table = findings.table.round(DECIMALS).assign(models=summary["models"])
    table.insert(0, "patient", patient)
    checksums = " ".join(["models", *(card.checksum for card in networks.cards)])
    report = render_report(patient, scan, findings, density, notes, networks.cards)
    files = {
        "report.html": report.encode(),
        FINDINGS_FILE: encode_table(table),
        MARKUPS_FILE: encode_markups(table[: len(findings.likely)]),
        "lungs.nii.gz": encode_nifti(sides, scan.affine),
        "nodules.nii.gz": encode_nifti(_label_nodules(scan, findings), scan.affine, checksums),
    }
    return _ScanResult(summary, table, files)


def _get_thickness_mm(scan: Scan) -> float:
    """Return the header's slice thickness, or else the spacing of axial slices."""
    return scan.metadata.thickness_mm or round(float(scan.reorient_to_lps().spacing[0]), 3)


def _label_nodules(scan: Scan, findings: Findings) -> np.ndarray:
    """Label each likely finding's voxels with its number. The higher score wins an overlap."""
    mask = np.zeros(scan.hu.shape, np.min_scalar_type(len(findings.likely)))
    for number in range(len(findings.likely), 0, -1):
        mask[tuple(findings.outlines[number - 1].voxels(scan).T)] = number
    return mask


def _list_limitations(scan: Scan, lungs: Lungs, findings: Findings, noise_hu: float) -> list[str]:
    """List the notes on the reliability of this scan's results."""
    has_mass = (findings.likely["kind"] == "mass").any()
    notes = [*findings.notes, *scan.metadata.notes]
    notes += [note for note in lungs.notes if not (has_mass and note.startswith(MASS_NOTE))]
    if has_mass:
        notes.append(
            "A mass is outlined coarsely, and cannot be told from collapsed or fluid-filled lung."
        )
    thickness = max(_get_thickness_mm(scan), scan.spacing.max())
    if thickness > MAX_THIN_SLICE_MM:
        notes.append(
            f"The slices are thick ({thickness:.3g} mm). Small nodules are missed or mismeasured, "
            "and solid ones can pass for ground glass."
        )
    if not np.allclose(remove_shear(scan.affine), scan.affine, atol=0.01):
        notes.append(
            "The gantry was tilted. The masks match the scan voxel for voxel, but a viewer that "
            "ignores the tilt shows both away from the findings' positions."
        )
    if noise_hu > MAX_SOFT_KERNEL_NOISE_HU:
        notes.append(
            "The kernel is sharp or the scan is noisy, which raises the raw LAA-950. Use the "
            "normalised figure."
        )
    return notes
