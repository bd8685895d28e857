"""Nodule and mass detection: candidates, false positive reduction, segmentation, suppression."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.outline import Outline
from lungbook.ct.resample import extract_patches
from lungbook.ct.scan import Scan, ScanInput
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.scan_list import Source
from lungbook.screening.measurement import measure_lesion
from lungbook.screening.networks import Networks
from lungbook.training.classifier import Classifier
from lungbook.training.detector import Detector
from lungbook.training.segmentation import Outliner
from lungbook.utils.hardware import keep_freed_memory

BRIEF_COLUMNS = [*POSITION_COLUMNS, "diameter_mm", "score"]
COLUMNS = ["finding", *POSITION_COLUMNS, "slice", "side", "kind", "diameter_mm", "volume_mm3"]
COLUMNS += ["long_axis_mm", "short_axis_mm", "mean_hu", "texture", "score"]
COLUMNS += ["max_diameter_mm", "instance_number"]
MIN_MASS_DIAMETER_MM = 30.0
MAX_REFINED_DIAMETER_MM = 40.0
"""Smaller masses are segmented again, on the nodule segmenter's finer grid."""
MIN_REFINED_RATIO = 0.75
"""A mass keeps its coarse mask if the finer one has less than this fraction of its diameter."""
LIKELY_THRESHOLD = 0.5
REPORT_THRESHOLD = 0.2
"""The report shows findings from this score on: under 1 false positive per scan in validation."""
LUNG_MARGIN_MM = 12.0
"""The margin of the detector's input around the lungs' bounding box."""
MAX_LUNG_DISTANCE_MM = 2.0
"""The maximum distance between a candidate's surface and the lung mask."""
MIN_SEGMENTED = 16
"""The minimum number of segmented candidates. At least half as many are not in the report."""
MIN_REJECTED = 24
"""Candidates are classified in batches until this many score below `LIKELY_THRESHOLD`."""
MAX_FINDINGS = 1000
"""If more findings are likely, the largest are listed."""


class Detection(NamedTuple):
    """A segmented lesion and its score."""

    outline: Outline
    score: float


@dataclass(frozen=True, eq=False)
class Findings:
    """One scan's detections.

    Attributes:
        table: `COLUMNS`, in decreasing order of score.
        outlines: The segmentation of each row.
        candidates: The result of `score_candidates`.
        omitted_count: The number of likely findings beyond `MAX_FINDINGS`, which have no row.
    """

    table: pd.DataFrame
    outlines: list[Outline]
    candidates: pd.DataFrame
    omitted_count: int

    @property
    def likely(self) -> pd.DataFrame:
        """The rows of `table` that score at least `LIKELY_THRESHOLD`."""
        return self.table[self.table["score"] >= LIKELY_THRESHOLD]

    @property
    def possible(self) -> pd.DataFrame:
        """The other rows of `table` that score at least `REPORT_THRESHOLD`."""
        return self.table[self.table["score"].between(REPORT_THRESHOLD, LIKELY_THRESHOLD, "left")]

    @property
    def likely_count(self) -> int:
        """The number of likely findings, including the omitted ones."""
        return len(self.likely) + self.omitted_count

    @property
    def notes(self) -> tuple[str, ...]:
        """A note if findings were omitted; otherwise empty."""
        if not self.omitted_count:
            return ()
        return (
            f"{self.likely_count:,} findings are likely. Only the {len(self.likely):,} largest "
            "are listed.",
        )


def detect_findings(scan: Scan, lungs: Lungs, networks: Networks) -> Findings:
    """Generate, score, segment and measure the candidates of one scan.

    Args:
        scan: The scan.
        lungs: Its lung mask.
        networks: The four networks.

    Returns:
        The findings.
    """
    keep_freed_memory()
    candidates = score_candidates(scan, detect_candidates(scan, lungs, networks.detector), networks)
    return segment_findings(scan, lungs, candidates, networks.masses(lungs), networks.outliner)


def detect_candidates(scan: Scan, lungs: Lungs, detector: Detector) -> pd.DataFrame:
    """Run the first stage, and keep the candidates that touch the lungs.

    A lesion on the pleura, the hilum or the mediastinum can have its centre outside the lung mask.

    Args:
        scan: The scan.
        lungs: Its lung mask.
        detector: The candidate detector.

    Returns:
        `x, y, z` in LPS mm, `diameter_mm` and `logit`, in decreasing order of logit.
    """
    table = detector(scan, lungs.get_bounds(LUNG_MARGIN_MM))
    radii = table["diameter_mm"].to_numpy() / 2 + MAX_LUNG_DISTANCE_MM
    return table[lungs.touches_spheres(table[POSITION_COLUMNS].to_numpy(), radii)]


def score_candidates(scan: Scan, candidates: pd.DataFrame, networks: Networks) -> pd.DataFrame:
    """Run the second stage, false positive reduction, on the best candidates.

    Args:
        scan: The scan.
        candidates: The result of `detect_candidates`.
        networks: Its classifier is used, and its detector's calibration.

    Returns:
        The classified candidates in decreasing order of `score`, the probability of a nodule. Its
        log-odds are the detector's calibrated logit plus the classifier's `log_odds`.
    """
    slope, intercept = networks.detector.calibration
    prior = slope * candidates["logit"].to_numpy() + intercept
    positions, log_odds = candidates[POSITION_COLUMNS].to_numpy(), np.empty(0)
    scores = expit(log_odds)
    while len(scores) < len(candidates):
        missing_count = MIN_REJECTED - np.sum(scores < LIKELY_THRESHOLD)
        if missing_count <= 0:
            break
        batch = positions[len(scores) :][:missing_count]
        log_odds = np.append(log_odds, compute_log_odds(networks.classifier, scan, batch))
        scores = expit(prior[: len(log_odds)] + log_odds)
    scored = candidates[: len(scores)].assign(log_odds=log_odds, score=scores)
    return scored.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def compute_log_odds(classifier: Classifier, scan: Scan, positions: np.ndarray) -> np.ndarray:
    """Apply a patch classifier at points in a scan.

    Args:
        classifier: A nodule classifier. A 2D one is averaged over three orthogonal slices.
        scan: The scan.
        positions: LPS coordinates in mm, shape (n, 3) with n >= 1.

    Returns:
        The calibrated log-odds, shape (n,).
    """
    patches = _extract_inputs(classifier, scan, positions)
    return classifier.log_odds(patches).reshape(len(positions), -1).mean(1)


def segment_findings(
    scan: Scan,
    lungs: Lungs,
    ranked: pd.DataFrame,
    lesions: list[tuple[Outline, float]],
    outliner: Outliner,
) -> Findings:
    """Segment and measure the best candidates, and suppress duplicates.

    Args:
        scan: The scan.
        lungs: Its lung mask.
        ranked: The result of `score_candidates`.
        lesions: The mass segmenter's segmentations, each with its log-odds.
        outliner: The nodule segmenter.

    Returns:
        Every likely finding up to `MAX_FINDINGS`, and the best few below `LIKELY_THRESHOLD`.
    """
    count = max((ranked["score"] >= REPORT_THRESHOLD).sum() + MIN_SEGMENTED // 2, MIN_SEGMENTED)
    positions = ranked[POSITION_COLUMNS].to_numpy()[:count]
    outlines = outliner.at([scan] * len(positions), positions, views=2)
    detections = list(map(Detection, outlines, ranked["score"]))
    for lesion, log_odds in lesions:
        mass = _refine_mass(lesion, scan, outliner)
        if mass.diameter_mm >= MIN_MASS_DIAMETER_MM:  # The two stages are more specific below it.
            detections.append(Detection(mass, expit(log_odds)))

    detections = _merge_overlaps(detections)
    likely = [detection for detection in detections if detection.score >= LIKELY_THRESHOLD]
    omitted_count = max(0, len(likely) - MAX_FINDINGS)
    if omitted_count:
        detections = sorted(likely, key=lambda item: item.outline.diameter_mm)[omitted_count:]
    detections.sort(key=lambda detection: -detection.score)
    rows = [
        {"finding": number, "score": score} | _measure_finding(outline, scan, lungs)
        for number, (outline, score) in enumerate(detections, 1)
    ]
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"instance_number": "Int64"})
    return Findings(table, [outline for outline, _ in detections], ranked, omitted_count)


def _refine_mass(coarse: Outline, scan: Scan, outliner: Outliner) -> Outline:
    if not MIN_MASS_DIAMETER_MM <= coarse.diameter_mm < MAX_REFINED_DIAMETER_MM:
        return coarse
    [fine] = outliner.at([scan], coarse.centre, views=2)
    return fine if fine.diameter_mm >= MIN_REFINED_RATIO * coarse.diameter_mm else coarse


def _measure_finding(outline: Outline, scan: Scan, lungs: Lungs) -> dict[str, object]:
    slice_index, instance_number = scan.locate_slice(outline.centre)
    return {
        **dict(zip(POSITION_COLUMNS, outline.centre, strict=True)),
        "slice": slice_index,
        "instance_number": instance_number,
        "side": "left" if outline.centre[0] > lungs.midline_x else "right",
        "kind": "mass" if outline.diameter_mm >= MIN_MASS_DIAMETER_MM else "nodule",
        "max_diameter_mm": outline.max_diameter_mm,
        **measure_lesion(outline, scan),
    }


def _merge_overlaps(detections: list[Detection]) -> list[Detection]:
    """Apply non-maximum suppression, but keep the largest likely segmentation of each lesion.

    A part of a large lesion can score higher than the whole, which then takes that score.
    """

    def get_priority(detection: Detection) -> tuple[bool, float]:
        is_likely = detection.score >= LIKELY_THRESHOLD
        return is_likely, detection.outline.diameter_mm if is_likely else detection.score

    retained: list[Detection] = []
    for outline, score in sorted(detections, key=get_priority, reverse=True):
        for index, other in enumerate(retained):
            if outline.overlaps(other.outline):
                retained[index] = Detection(other.outline, max(score, other.score))
                break
        else:
            retained.append(Detection(outline, score))
    return retained


def _extract_inputs(classifier: Classifier, scan: Scan, positions: np.ndarray) -> PatchSet:
    """Extract patches of the training shape, clipping the scan's spacing to the training range.

    For a 2D classifier, each position gives an axial, a coronal and a sagittal slice.
    """
    shape = classifier.trained_on["shape"]
    spacing_range = np.array(classifier.trained_on["spacing_mm"])
    scan_spacing = scan.reorient_to_lps().spacing[3 - len(shape) :]
    if np.isnan(spacing_range).all():
        voxel_mm, spacing = scan_spacing if len(shape) == 2 else np.ones(3), {}
    else:
        voxel_mm = scan_spacing.clip(*spacing_range)
        voxel_mm[-2] = voxel_mm[-1]
        spacing = {"spacing_xy": voxel_mm[-1], "spacing_z": voxel_mm[0]}
    if len(shape) == 3:
        hu = extract_patches(scan, positions, voxel_mm, tuple(shape))
    else:
        planes = [(*shape[:axis], 1, *shape[axis:]) for axis in range(3)]
        slices = [
            extract_patches(scan, positions, voxel_mm[-1], plane).reshape(-1, *shape)
            for plane in planes
        ]
        hu = np.stack(slices, 1).reshape(-1, *shape)
    return PatchSet.of(hu, pd.DataFrame(spacing, range(len(hu))), Origin())


def find_nodules(
    model: Classifier | Outliner | None,
    scan: ScanInput,
    series: str | None = None,
    *,
    lungs: str | Path | None = None,
    allow_synthetic: bool = False,
    trust_orientation: bool = False,
) -> pd.DataFrame:
    """Detect the nodules of one scan. For all measurements, masks and a report, use `scan`.

    Args:
        model: A custom `Classifier` or `Outliner`, or None for the shipped networks.
        scan: A scan's path, or a tensor from `read_ct`.
        series: For a directory with several series, part of one's description, kernel or UID.
        lungs: The file of a lung mask from another tool.
        allow_synthetic: Accept a model that was trained on synthetic images only.
        trust_orientation: Accept the header's orientation even if the anatomy contradicts it.

    Returns:
        `x, y, z` in LPS mm, `diameter_mm` and `score`, in decreasing order of score.
        `attrs["models"]` names the networks. `attrs["notes"]` lists the result's limitations,
        each of which is also issued as a warning.

    Example:
        >>> import lungbook
        >>> from lungbook.datasets.synthetic.chest import make_phantom_chest
        >>> chest, _ = make_phantom_chest()  # Or the path of a scan.
        >>> findings = lungbook.find_nodules(None, chest)
        >>> len(findings.query("score >= 0.5 and diameter_mm > 13"))
        1
    """
    networks = Networks.load_shipped().replace_model(model, allow_synthetic)
    source = Source.from_input(scan, series, lungs, trust_orientation)
    volume = source.read()
    mask = source.segment_lungs(volume)
    findings = detect_findings(volume, mask, networks)
    notes = findings.notes + volume.metadata.notes + mask.notes
    for note in notes:
        warnings.warn(f"{source.path}: {note}", stacklevel=2)
    table = findings.table[BRIEF_COLUMNS]
    table.attrs = {"notes": notes, "models": networks.format_checksums()}
    return table
