"""Lung densitometry of a scan, and its robustness to noise and to the reconstruction kernel."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lungbook.ct import kernels
from lungbook.ct.densitometry import SLICE_STEP_MM, TISSUE_MIN_HU, compute_densities
from lungbook.ct.scan import Scan, ScanInput
from lungbook.data.readers.scan_list import ScanTable, Source, is_table
from lungbook.datasets.synthetic.emphysema import SyntheticChest
from lungbook.datasets.synthetic.tissue import blur_slices, make_correlated_noise
from lungbook.errors import InputError, raise_problems

NOISE_HU = 40
HOLE_FRACTION, HOLE_CORRELATION_MM = 0.1, 3.0
"""Thresholding correlated noise with these values gives holes of about 10 mm in diameter."""


def lung_density(
    scan: ScanInput,
    series: str | None = None,
    *,
    lungs: str | Path | None = None,
    expected_litres: float | None = None,
    trust_orientation: bool = False,
) -> pd.Series | pd.DataFrame:
    """Measure lung volume, LAA-950 and Perc15: in total, by side and by third.

    Args:
        scan: A scan's path, a tensor from `read_ct`, or the path of a table of scans.
        series: For a directory with several series, part of one's description, kernel or UID.
        lungs: The file of a lung mask from another tool. A table has the column `lungs` instead.
        expected_litres: The lung volume for the `_adjusted` values. A table's column overrides it.
        trust_orientation: Accept the header's orientation even if the anatomy contradicts it.

    Returns:
        A Series with the density columns of `scans.csv`, and any warnings in `attrs["notes"]`.
        For a table, a DataFrame indexed by data row, with `patient` and `notes` as columns.
        Volumes are in litres, LAA-950 is a fraction, and Perc15 is in HU.

    Example:
        >>> import nibabel
        >>> from lungbook.datasets.synthetic.chest import make_phantom_chest
        >>> chest = make_phantom_chest()[0]
        >>> lps_to_ras = np.diag([-1, -1, 1, 1])
        >>> nibabel.save(nibabel.Nifti1Image(chest.hu.T, lps_to_ras @ chest.affine), "chest.nii")
        >>> densities = lung_density("chest.nii")
        >>> bool(densities["laa950"] < 0.05 and densities["perc15"] > -950)
        True
    """
    if expected_litres is not None and not 0.5 <= expected_litres <= 12:
        raise InputError(f"expected_litres must be in [0.5, 12], got {expected_litres}.")
    if not is_table(scan):
        source = Source.from_input(scan, series, lungs, trust_orientation)
        return _measure_density(source, expected_litres)
    if lungs:
        raise InputError(
            f"lungs is one mask, but {scan} is a table of scans. Add a column `lungs` instead."
        )
    table = ScanTable(
        Path(str(scan)).expanduser(), series=series or "", trust_orientation=trust_orientation
    )
    litres = table.parse_expected_litres()
    raise_problems(table.problems)
    jobs = {
        row: {"expected_litres": litres[row] or expected_litres}
        for row in table.list_distinct_rows()
    }
    rows = {}
    for row, values in table.read_each(_measure_density, jobs):
        patient = table.cells.loc[row].filter(["patient"])
        rows[row] = {**patient, **values, "notes": " ".join(values.attrs["notes"])}
    raise_problems(table.problems)
    return pd.DataFrame.from_dict(rows, "index")


def _measure_density(source: Source, expected_litres: float | None) -> pd.Series:
    scan = source.read()
    lungs = source.segment_lungs(scan)
    sides = lungs.rasterise_sides(scan)
    values = pd.Series(compute_densities(scan, sides, lungs.litres, expected_litres or np.nan))
    values.attrs["notes"] = scan.metadata.notes + lungs.notes
    return values


class RobustnessResult(NamedTuple):
    """One scan's densitometry under perturbations.

    Attributes:
        changes: The density measures, with a row for the original scan and each perturbation.
        histograms: The fraction of lung voxels in each 10 HU bin, `raw` and `normalised`.
        notes: Warnings about the scan and its lung mask.
    """

    changes: pd.DataFrame
    histograms: pd.DataFrame
    notes: str


def measure_robustness(source: Source | SyntheticChest) -> RobustnessResult:
    """Measure a scan's densities before and after each perturbation of `iterate_perturbations`.

    Args:
        source: A scan or a phantom. The perturbations use slices about `SLICE_STEP_MM` apart.

    Returns:
        The densities, histograms and warnings.
    """
    full_scan = source.read().reorient_to_lps()
    lungs = source.segment_lungs(full_scan)
    slice_step = max(1, round(SLICE_STEP_MM / full_scan.spacing[0]))
    affine = full_scan.affine @ np.diag([1, 1, slice_step, 1])
    scan = Scan(full_scan.hu[::slice_step].astype(np.float32), affine)
    sides = lungs.rasterise_sides(scan)
    rows = {
        "as it is": compute_densities(full_scan, lungs.rasterise_sides(full_scan), lungs.litres)
    }
    for name, hu in iterate_perturbations(scan, sides > 0):
        rows[name] = compute_densities(replace(scan, hu=hu), sides, lungs.litres)

    histograms, edges = {}, np.arange(-1055, -690, 10)
    normalised_hu, _ = kernels.normalise_kernel(scan.hu, scan.spacing[1:], sides > 0)
    for name, hu in {"raw": scan.hu, "normalised": normalised_hu}.items():
        tissue = hu[(sides > 0) & (hu < TISSUE_MIN_HU)]
        histograms[name] = np.histogram(tissue, edges)[0] / len(tissue)
    fractions = pd.DataFrame(histograms, edges[:-1] + 5)
    notes = " ".join(full_scan.metadata.notes + lungs.notes)
    return RobustnessResult(pd.DataFrame(rows).T, fractions, notes)


def iterate_perturbations(scan: Scan, lung: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Add noise, sharpen, and insert emphysema. A robust measure responds only to the last.

    Args:
        scan: The scan, with floating-point HU.
        lung: A boolean lung mask of the same shape.

    Yields:
        Each perturbation's name, and the perturbed volume in HU.
    """
    hu, rng = scan.hu, np.random.default_rng(0)
    detail = hu - blur_slices(hu, 1)
    yield "noisier", hu + NOISE_HU * rng.standard_normal(hu.shape, np.float32)
    yield "sharper", hu + 1.5 * detail
    tissue = lung & (hu < TISSUE_MIN_HU)
    field = make_correlated_noise(hu.shape, HOLE_CORRELATION_MM / scan.spacing[-1], rng)
    holes = tissue & (field > np.quantile(field[tissue], 1 - HOLE_FRACTION))
    yield "with holes", np.where(holes, -1000 + detail.clip(-50, 50), hu)
