"""The split of LIDC-IDRI's patients that all shipped networks share."""

from pathlib import Path

import pandas as pd

from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.scan_list import ScanTable
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import lidc, luna16_cubes
from lungbook.datasets.sources.named_scans import (
    PATIENT_NUMBERS,
    TEN_SCANS,
    TEST_SCANS,
    resolve_scan_parameter,
)
from lungbook.errors import InputError

# fmt: off
TEST_PATIENTS = (
    *PATIENT_NUMBERS[TEST_SCANS],
    12, 13, 28, 63, 293, 295, 306, 350, 400, 401, 402, 403, 404, 405, 406, 407, 408, 409,
)
# fmt: on
"""They are reserved for tests on whole scans, and reach neither training nor validation."""
DEVELOPMENT_PATIENTS = PATIENT_NUMBERS[TEN_SCANS]
"""The patients of the ten whole scans. Only the mass segmenter is trained on any of them."""
MASS_VALIDATION_PATIENTS = ("LIDC-IDRI-0004", "LIDC-IDRI-0008")
UNLISTED_MASSES = {"LIDC-IDRI-0008": {"x": 56, "y": 36, "z": -133, "diameter_mm": 75}}
"""Model-labelled: an apparent mass at the left hilum. LUNA16 lists nothing over 30 mm."""


def split_patients(patches: PatchSet) -> tuple[PatchSet, PatchSet]:
    """Remove the reserved patients, and split the others by the dataset's column `split`.

    Args:
        patches: `luna16-cubes` or `luna22-crops`.

    Returns:
        The training set and the validation set.
    """
    reserved = list(map(lidc.format_patient, (*TEST_PATIENTS, *DEVELOPMENT_PATIENTS)))
    patches = patches[~patches.index["patient"].isin(reserved)]
    is_training = patches.index["split"] == "train"
    return patches[is_training], patches[~is_training]


def read_whole_scans(table: str | Path) -> dict[str, tuple[Scan, pd.DataFrame]]:
    """Read the whole scans of `DEVELOPMENT_PATIENTS`.

    Args:
        table: a table of those scans, or `ten-lidc-scans`.

    Returns:
        For each patient, the scan and `x, y, z, diameter_mm` of its nodules and masses.
    """
    annotations = luna16_cubes.load_annotations(load_manifest("luna16-cubes"))
    patients, scans = lidc.load_scans()["patient"], {}
    for source in ScanTable(Path(resolve_scan_parameter(table))).sources:
        scan = source.read()
        patient = patients.get(scan.series)
        if patient not in map(lidc.format_patient, DEVELOPMENT_PATIENTS):
            raise InputError(f"{source.path} is not one of LIDC-IDRI-0001 to -0010.")
        lesions = annotations[annotations["series"] == scan.series].drop(columns="series")
        if patient in UNLISTED_MASSES:
            lesions = pd.concat([lesions, pd.DataFrame([UNLISTED_MASSES[patient]])])
        scans[patient] = scan, lesions
    return scans
