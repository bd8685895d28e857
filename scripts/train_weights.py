"""Train the four networks that lungbook ships, from scratch. book/model_card.md describes them.

    python scripts/train_weights.py detector
    python scripts/train_weights.py classifier
    python scripts/train_weights.py calibration
    python scripts/train_weights.py outliner
    python scripts/train_weights.py masses

An interrupted command resumes from its last checkpoint. The result replaces the shipped weights,
unless `--out` names another directory. `--scans` takes a table of LIDC-IDRI-0001 to -0010, which
are otherwise downloaded.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

import lungbook
from lungbook import metrics
from lungbook.ct.lungs.mask import find_lungs
from lungbook.datasets.sources.named_scans import TEN_SCANS
from lungbook.screening import measurement
from lungbook.screening.detection import LIKELY_THRESHOLD, REPORT_THRESHOLD
from lungbook.training.lineage import Lineage
from lungbook.utils.files import WEIGHTS, write_atomically
from shipped_weights import calibration
from shipped_weights.classifier_training import fit_classifier
from shipped_weights.crops import make_crops
from shipped_weights.detector_training import find_candidates, fit_detector
from shipped_weights.mass_training import fit_mass_finder, make_backgrounds
from shipped_weights.patients import MASS_VALIDATION_PATIENTS, read_whole_scans, split_patients
from shipped_weights.segmenter_training import fit_segmenter

SCORE_BINS = (0, REPORT_THRESHOLD, 0.3, LIKELY_THRESHOLD, 0.7, 1)
Models = dict[str, Any]


def train_detector(_: argparse.Namespace) -> Models:
    """Train the candidate detector.

    Returns:
        The model, by its role.
    """
    training, _validation = split_patients(lungbook.load_nodules("luna22-crops"))
    trained_on = Lineage().record_training(training).trained_on
    return {"detector": replace(fit_detector(make_crops(training)), trained_on=trained_on)}


def train_classifier(arguments: argparse.Namespace) -> Models:
    """Train the false positive reduction network on the errors of the detector in `--out`.

    Args:
        arguments: the parsed command line.

    Returns:
        The model, by its role.
    """
    training, _ = split_patients(lungbook.load_nodules("luna22-crops"))
    detector, crops = _load_role(arguments.out, "detector"), make_crops(training)
    candidates = find_candidates(detector, crops)
    return {"classifier": fit_classifier(detector, candidates, crops, training)}


def train_outliner(_: argparse.Namespace) -> Models:
    """Train the nodule segmenter, and print its agreement on the validation patients.

    Returns:
        The model, by its role.
    """
    training, validation = split_patients(lungbook.load_nodules("luna16-cubes"))
    crops = make_crops(split_patients(lungbook.load_nodules("luna22-crops"))[0])
    model = fit_segmenter(training, crops)
    table = measurement.compare_with_truth(model(validation, views=2), validation)
    for name, estimate in measurement.estimate_agreement(table).items():
        print(f"{name}: {estimate:.2f}")
    return {"outliner": model}


def train_masses(arguments: argparse.Namespace) -> Models:
    """Train and calibrate the mass segmenter.

    Args:
        arguments: the parsed command line.

    Returns:
        The model, by its role.
    """
    scans, cubes = read_whole_scans(arguments.scans), lungbook.load_nodules("luna16-cubes")
    scan_litres = float(np.mean([find_lungs(scan).litres for scan, _ in scans.values()]))
    validation_scans = [scans.pop(patient) for patient in MASS_VALIDATION_PATIENTS]
    training, validation = map(make_crops, split_patients(lungbook.load_nodules("luna22-crops")))
    model = fit_mass_finder(make_backgrounds(list(scans.values()), training, cubes))
    backgrounds = make_backgrounds(validation_scans, validation, cubes)
    return {"masses": calibration.calibrate_mass_finder(model, backgrounds, scan_litres)}


def calibrate_stages(arguments: argparse.Namespace) -> Models:
    """Fit the weights of the two stages' logits, and print the validation sensitivities.

    Args:
        arguments: the parsed command line.

    Returns:
        The detector and the classifier from `--out`, calibrated, by their roles.
    """
    detector, classifier = (_load_role(arguments.out, role) for role in ("detector", "classifier"))
    _, validation = split_patients(lungbook.load_nodules("luna22-crops"))
    crops = make_crops(validation)
    tables, litres = [calibration.score_crops(detector, classifier, crops)], []
    for scan, lesions in read_whole_scans(arguments.scans).values():
        lungs = find_lungs(scan)
        tables.append(calibration.score_scan(detector, classifier, scan, lesions, lungs))
        litres.append(lungs.litres)
    scan_count = len(litres) + calibration.measure_searched_litres(crops) / float(np.mean(litres))
    table = pd.concat(tables, ignore_index=True)
    detector_slope, classifier_slope, intercept = calibration.fit_logistic(
        table[["logit", "log_odds", "label"]], len(crops), scan_count
    )

    log_odds = detector_slope * table["logit"] + classifier_slope * table["log_odds"] + intercept
    table["score"] = expit(log_odds)
    print(pd.crosstab(pd.cut(table["score"], SCORE_BINS), table["label"]))
    print(f"Labels 0 and 2 are from the lung volume of {scan_count:.1f} scans.")
    scores = table.query("label == 1").set_index("crop")["score"].reindex(range(len(crops)))
    numbers = {name: validation.get_numbers(name) for name in ("diameter_mm", "texture")}
    _print_sensitivities(validation.index[["patient"]].assign(**numbers, score=scores.to_numpy()))
    return {
        "detector": replace(detector, calibration=(detector_slope, intercept)),
        "classifier": replace(classifier, calibration=(classifier_slope, 0.0)),
    }


def _print_sensitivities(nodules: pd.DataFrame) -> None:
    """Count each subgroup's nodules that are candidates, in the report, and likely."""
    for name, rows in {"all": nodules, **measurement.split_subgroups(nodules)}.items():
        reported, likely = (
            metrics.mean(rows["score"] >= threshold, rows["patient"])
            for threshold in (REPORT_THRESHOLD, LIKELY_THRESHOLD)
        )
        counts = f"{len(rows)} | {rows['score'].notna().sum()}"
        print(f"| {name} | {counts} | {reported:.0%} | {likely.value:.0%} |")


def _load_role(directory: Path, role: str) -> Any:
    return lungbook.load_model(directory / f"{role}.safetensors")


def main() -> None:
    """Run the step that the command line names, and save its models."""
    steps = {
        "detector": train_detector,
        "classifier": train_classifier,
        "calibration": calibrate_stages,
        "outliner": train_outliner,
        "masses": train_masses,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--scans", default=TEN_SCANS)
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # The tails of the blur kernels would slow matrix products.
    for role, model in steps[arguments.step](arguments).items():
        with write_atomically(arguments.out / f"{role}.safetensors") as temporary_path:
            lungbook.save_model(model, temporary_path)


if __name__ == "__main__":
    main()
