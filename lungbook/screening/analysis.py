"""Per-scan results for evaluation, computed in one pass so that no volume stays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct import candidates
from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.ct.hounsfield import WINDOW
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.resample import extract_patches, sample_points
from lungbook.ct.scan import Scan
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.scan_list import Source, get_volume_name, map_scans
from lungbook.datasets.sources import named_scans
from lungbook.screening.detection import Findings, detect_findings
from lungbook.screening.networks import Networks
from lungbook.utils import cache

MAX_MATCH_ERROR_HU = 60.0
MAX_REVIEWED = 30


@dataclass(frozen=True, eq=False)
class ScanAnalysis:
    """One scan's findings, with what is needed to evaluate and review them.

    Attributes:
        series: The series UID.
        digest: The scan's digest.
        notes: The limitations of the findings, the image and the lung mask.
        bounds: The scan's minimum and maximum LPS coordinates in mm, shape (2, 3).
        findings: The findings.
        dense: The candidates of the paper's threshold and size filter, as a baseline.
        blobs: The candidates of the blob detector, as a baseline.
        cubes: HU at 1 mm around each of the first `MAX_REVIEWED` findings, shape (N, 32, 32, 32).
    """

    series: str
    digest: str
    notes: tuple[str, ...]
    bounds: np.ndarray
    findings: Findings
    dense: pd.DataFrame
    blobs: pd.DataFrame
    cubes: np.ndarray

    def make_review_patches(self, *, synthetic: bool = False) -> PatchSet:
        """Convert the highest-scoring findings to a patch set for review.

        Args:
            synthetic: Whether the scan is synthetic.

        Returns:
            Unlabelled patches, with a patient id derived from the scan's digest.
        """
        columns = {"patient": f"scan-{self.digest}", "spacing_xy": 1.0, "spacing_z": 1.0}
        index = self.findings.table[[*POSITION_COLUMNS, "diameter_mm"]][:MAX_REVIEWED].assign(
            **columns
        )
        return PatchSet.of(self.cubes, index, Origin("reviewed candidates", synthetic=synthetic))


def analyse_scan(scan: Scan, lungs: Lungs, networks: Networks) -> ScanAnalysis:
    """Detect one scan's findings and the baselines' candidates.

    Args:
        scan: The scan.
        lungs: Its lung mask.
        networks: The four networks.

    Returns:
        The analysis, which holds no reference to the volume.
    """
    findings = detect_findings(scan, lungs, networks)
    grid = candidates.resample_lungs(scan, lungs)
    dense, blobs = (
        candidates.detect_dense_components(grid, lungs),
        candidates.detect_blobs(grid, lungs),
    )
    cubes = extract_patches(scan, findings.table[POSITION_COLUMNS].to_numpy(float)[:MAX_REVIEWED])
    notes = findings.notes + scan.metadata.notes + lungs.notes
    return ScanAnalysis(
        scan.series, scan.compute_digest(), notes, scan.get_bounds(), findings, dense, blobs, cubes
    )


class ScanAnalyses(Sequence[ScanAnalysis]):
    """The analyses of one scan, or of a table of scans.

    The constructor processes every scan, and raises one error for all that are unusable. Results
    are loaded from the cache on access, so memory does not grow with the number of scans.

    Args:
        path: A scan, a table of scans, or a named set. A table's column `model` selects a
            saved model for one scan, as cross-validation needs.
        networks: The default networks.
        series: For a directory with several series, part of one's description, kernel or UID.
        skip_unusable: Skip a table's unusable scans instead of raising.

    Attributes:
        listed: A row for each scan, with a table's `image`, `series` and `patient`.
        origin: The provenance of the scans.
        sources: The source of each scan.
        models: The file of each scan's model, or None.
    """

    def __init__(
        self, path: str | Path, networks: Networks, series: str = "", *, skip_unusable: bool = False
    ) -> None:
        self.listed = map_scans(
            named_scans.resolve_scan_parameter(path),
            _analyse_cached,
            series=series,
            skip_unusable=skip_unusable,
            files=["model"],
            networks=networks,
        )
        self.origin = named_scans.get_scan_origin(path, self.listed.attrs["left_out"])
        self.networks, self.sources = networks, list(self.listed.pop("source"))
        self.entries, self.models = map(list, zip(*self.listed.pop("result"), strict=True))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> ScanAnalysis:  # type: ignore[override]
        source = self.sources[index]
        result = self.entries[index].load()
        if result is None:  # The cache has been cleared, or could not be written.
            result = _analyse_source(source, self.networks.replace_model(self.models[index]))
        return replace(result, series=result.series or get_volume_name(source.path))


def _analyse_source(source: Source, networks: Networks) -> ScanAnalysis:
    scan = source.read()
    return analyse_scan(scan, source.segment_lungs(scan), networks)


def _analyse_cached(
    source: Source, networks: Networks, model: Path | None = None
) -> tuple[cache.Entry, Path | None]:
    networks = networks.replace_model(model)
    with cache.lock_entry("surveys", source, networks) as entry:
        if entry.load() is None:
            entry.store(_analyse_source(source, networks))
        return entry, model


def find_source_patients(source: Source, training: PatchSet) -> frozenset[str]:
    """Read a scan, and apply `find_scan_patients`.

    Args:
        source: The scan's source.
        training: The training patches.

    Returns:
        The ids of the matching patients.
    """
    return find_scan_patients(source.read(), training)


def find_scan_patients(scan: Scan, training: PatchSet) -> frozenset[str]:
    """Detect data leakage: find the training patients with patches from this scan.

    Patches are matched by series UID and by pixels, since a converted copy of a scan has no UID.

    Args:
        scan: The scan.
        training: The training patches. Matching by pixels needs their `x, y, z` and spacing.

    Returns:
        The ids of the matching patients.
    """
    index, patients = training.index, set()
    if scan.series and "series" in index:
        patients.update(index["patient"][index["series"] == scan.series])
    if set(POSITION_COLUMNS) <= set(index) and not np.isnan(training.spacing).any():
        positions = np.column_stack([training.get_numbers(axis) for axis in POSITION_COLUMNS])
        if (in_bounds := scan.contains(positions)).any():
            is_match = _match_pixels(scan, training[in_bounds], positions[in_bounds])
            match_counts = pd.Series(is_match).groupby(training.patient[in_bounds]).sum()
            patch_counts = index.groupby("patient").size()[match_counts.index]
            # Few patches match in a noisy scan, but two matches are unlikely by chance.
            patients.update(match_counts.index[match_counts >= np.minimum(2, patch_counts / 2)])
    return frozenset(patients)


def _match_pixels(scan: Scan, patches: PatchSet, positions: np.ndarray) -> np.ndarray:
    """Compare a 7 x 7 lattice of each patch's central axial slice with the scan at `positions`."""
    slices = patches.plane("axial")
    shape = np.array(slices.pixels.shape[1:])
    lattice = np.stack(np.meshgrid(*[np.linspace(1, n - 2, 7).astype(int) for n in shape]), -1)
    lattice = lattice.reshape(-1, 2)
    stored = slices.pixels[slices.rows[:, None], lattice[:, 0], lattice[:, 1]].clip(*WINDOW)
    offsets = ((lattice - shape / 2) * slices.spacing[:, None])[..., ::-1]
    sampled = sample_points(scan, positions[:, None] + np.pad(offsets, [(0, 0), (0, 0), (0, 1)]))
    # Homogeneous regions match in any scan, so also bound the error relative to the contrast.
    error = np.abs(sampled.clip(*WINDOW) - stored).mean(1)
    return error < np.minimum(MAX_MATCH_ERROR_HU, 0.35 * stored.std(1))
