"""Fit the scores' calibration on validation patients, at the prevalence of whole scans.

A score is the probability that a radiologist marks a finding as a nodule. So beside LUNA16's
nodules, which three or four radiologists marked, the positives include those of `MINORITY_LABEL`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.scan import Scan
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import luna16_3d
from lungbook.screening.detection import compute_log_odds, detect_candidates
from lungbook.screening.froc import compute_hit_matrix
from lungbook.training.classifier import Classifier
from lungbook.training.detector import Detector
from lungbook.training.mass_segmentation import MIN_DIAMETER_MM, VOXEL_MM, MassFinder, find_lesions
from lungbook.utils.progress import track_progress
from shipped_weights.classifier_training import MINED_PER_CROP, score_candidates
from shipped_weights.crops import LUNG_RANGE_HU, MASK_VOXEL_MM, Crop
from shipped_weights.detector_training import find_candidates, is_interior, is_negative
from shipped_weights.mass_training import Backgrounds

LUNA16_SCAN_COUNT = 888
MINORITY_LABEL = 2
"""The label of a nodule of 3 mm or more that one or two radiologists marked."""
MAX_SCAN_CANDIDATES = 100
MASS_SAMPLE_COUNTS = (400, 800, 100)
"""The number of validation samples from each field of `Backgrounds`."""


@cache
def _load_reference_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    return luna16_3d.load_reference_tables(load_manifest("luna16-3d"))


def _select_minority_hits(candidates: pd.DataFrame, series: str) -> pd.DataFrame:
    """Select the best candidate on each nodule that fewer than three radiologists marked."""
    nodules, excluded = (table[table["series"] == series] for table in _load_reference_tables())
    candidates = candidates[~compute_hit_matrix(candidates, nodules).any(1)]
    hits = compute_hit_matrix(candidates, excluded[excluded["diameter_mm"] > 0])
    rows = sorted({column.argmax() for column in hits.T if column.any()})
    return candidates.iloc[rows].assign(label=MINORITY_LABEL)


def score_crops(detector: Detector, classifier: Classifier, crops: list[Crop]) -> pd.DataFrame:
    """Apply both stages to crops.

    Args:
        detector: the first stage.
        classifier: the second stage.
        crops: the validation crops.

    Returns:
        The rows of `find_candidates` for each nodule's best candidate and for the best negatives,
        with the classifier's uncalibrated `log_odds`.
    """
    table = find_candidates(detector, crops)
    negatives = table.query("label == 0").nlargest(MINED_PER_CROP * len(crops), "logit")
    parts = [table.query("label == 1").drop_duplicates("crop"), negatives]
    for index, crop in enumerate(crops):
        rows = table[(table["crop"] == index) & (table["label"] == -1)]
        rows = rows[is_interior(crop, rows[POSITION_COLUMNS].to_numpy())]
        parts.append(_select_minority_hits(rows, crop.row["series"]))
    table = pd.concat(parts)
    uncalibrated = replace(classifier, calibration=(1.0, 0.0))
    return table.assign(log_odds=score_candidates(uncalibrated, table, crops))


def score_scan(
    detector: Detector, classifier: Classifier, scan: Scan, lesions: pd.DataFrame, lungs: Lungs
) -> pd.DataFrame:
    """Apply both stages to a whole scan, and keep the false positives and the minority's nodules.

    Args:
        detector: the first stage.
        classifier: the second stage.
        scan: a scan of LUNA16 or of the ten.
        lesions: `x, y, z, diameter_mm` of its nodules and masses.
        lungs: its lung mask.

    Returns:
        The columns `logit`, `log_odds` and `label`.
    """
    _, excluded = _load_reference_tables()
    findings = pd.concat([lesions, excluded[excluded["series"] == scan.series]])
    table = detect_candidates(scan, lungs, detector)[:MAX_SCAN_CANDIDATES]
    negatives = table[~compute_hit_matrix(table, findings).any(1)].assign(label=0)
    table = pd.concat([negatives, _select_minority_hits(table, scan.series)])
    uncalibrated = replace(classifier, calibration=(1.0, 0.0))
    log_odds = compute_log_odds(uncalibrated, scan, table[POSITION_COLUMNS].to_numpy())
    return table.assign(log_odds=log_odds)


def measure_searched_litres(crops: list[Crop]) -> float:
    """Measure the lung volume in which a candidate counts as a false positive.

    Args:
        crops: the crops.

    Returns:
        The volume in litres.
    """
    count = sum(is_negative(crop, crop.lung_points[0]).sum() for crop in crops)
    return float(count * MASK_VOXEL_MM**3 / 1e6)


def fit_logistic(
    table: pd.DataFrame, lesion_count: int, scan_count: float, min_diameter_mm: float = 0.0
) -> list[float]:
    """Fit a logistic regression, with the lesions weighted to their frequency in LUNA16's scans.

    Args:
        table: a `label` and one or more features for each candidate. Only label 1 is reweighted.
        lesion_count: the number of lesions in the images, detected or not.
        scan_count: the lung volume that the negatives are from, in mean scans.
        min_diameter_mm: the size from which a nodule of LUNA16 counts as a lesion.

    Returns:
        The slope of each feature, then the intercept.
    """
    nodules, _ = _load_reference_tables()
    lesions_per_scan = (nodules["diameter_mm"] >= min_diameter_mm).sum() / LUNA16_SCAN_COUNT
    weights = np.where(table["label"] == 1, lesions_per_scan * scan_count / lesion_count, 1)
    regression = LogisticRegression(C=np.inf, max_iter=1000)
    regression.fit(table.drop(columns="label"), table["label"] > 0, weights)
    return [*regression.coef_[0].tolist(), regression.intercept_.item()]


def calibrate_mass_finder(
    model: MassFinder, backgrounds: Backgrounds, scan_litres: float
) -> MassFinder:
    """Calibrate the mass segmenter's logit on samples like those of its training.

    Args:
        model: the trained segmenter.
        backgrounds: the validation images.
        scan_litres: the mean lung volume of a scan.

    Returns:
        The calibrated model.
    """
    rng, rows, lesion_count, litres = np.random.default_rng(0), [], 0, 0.0
    for part, count in zip(backgrounds, MASS_SAMPLE_COUNTS, strict=True):
        for index in track_progress(rng.integers(len(part), size=count), "masses"):
            hu, mass, valid = part[index].sample_example(rng).numpy()
            lesion_count += bool((mass * valid > 0.5).any())
            is_lung = (hu > LUNG_RANGE_HU[0]) & (hu < LUNG_RANGE_HU[1])
            litres += (is_lung * valid).sum() * VOXEL_MM**3 / 1e6
            for mask, logit in find_lesions(model.predict_logits(hu)):
                if valid[mask].mean() > 0.5:
                    rows.append({"logit": logit, "label": int(mass[mask].mean() > 0.25)})
    table = pd.DataFrame(rows)
    slope, intercept = fit_logistic(table, lesion_count, litres / scan_litres, MIN_DIAMETER_MM)
    counts = table[expit(slope * table["logit"] + intercept) >= 0.5]["label"].value_counts()
    print(
        f"masses: {counts.get(1, 0)} of {lesion_count} lesions are likely, and {counts.get(0, 0)} "
        f"of {(table['label'] == 0).sum()} false components in {litres:.0f} litres."
    )
    return replace(model, calibration=(slope, intercept))
