"""Load a cohort of whole scans: synthetic, public, or listed in a user's table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct.scan import check_scan
from lungbook.data import splits
from lungbook.data.cohort import CLASSES, Cohort, ScanProvider, build_cohort, prepare_scan
from lungbook.data.origin import Origin
from lungbook.data.readers.cases import check_unique_mapping, read_cases
from lungbook.data.readers.scan_list import ScanTable, Source, is_table, map_scans
from lungbook.datasets.manifests import load_manifest, load_manifests, resolve_dataset_path
from lungbook.datasets.sources import lidc, named_scans
from lungbook.datasets.synthetic import nodules as phantoms
from lungbook.datasets.synthetic.emphysema import EMPHYSEMA_SUBTYPES, SyntheticChest
from lungbook.datasets.synthetic.semisynthetic import GRADE_PROBABILITIES, SemiSyntheticChest
from lungbook.errors import InputError
from lungbook.utils.choices import PROFILES, check_choice
from lungbook.utils.parallel import run_jobs

PHANTOM_COUNTS = {"smoke": (8, 4, 6), "quick": (160, 40, 120), "paper": (1600, 400, 800)}
"""The number of synthetic chests in the training, validation and test sets, by profile."""
SYNTHETIC_ORIGIN = replace(phantoms.ORIGIN, classes=CLASSES)
SEMI_SYNTHETIC = "semi-synthetic"
CHESTS_PER_SCAN = {"smoke": 4, "quick": 48, "paper": 280}
SOURCE_SPLITS = ["test", "val", "train", "train", "test", "train", "train", "test", "train", "test"]
"""The split of the semi-synthetic chests of each source patient. It repeats every ten patients."""


def load_volumes(
    volumes: str | Path = "phantoms",
    *,
    profile: str = "quick",
    skip_unusable: bool = False,
    drawn_from: str | Path = "",
) -> Cohort:
    """Load a cohort of whole CT scans with one label for each scan.

    Args:
        volumes: `"phantoms"`, `"semi-synthetic"`, the name of a public cohort, or the path of a
            CSV or xlsx table with the columns `image`, `patient` and `label`.
        profile: `"smoke"`, `"quick"` or `"paper"`. It sets the number of synthetic chests.
        skip_unusable: report and skip the scans that cannot be read, instead of raising. This is
            always done for a public cohort.
        drawn_from: for `"semi-synthetic"`, the real scans that the chests are generated from: a
            table, or `"ten-lidc-scans"`. The default is the downloaded scans of `lidc-idri`.

    Returns:
        The cohort. Each scan is resized to 35 x 128 x 128 voxels and stored in the cache, and its
        densitometry is in `index`.

    Raises:
        InputError: if the table is invalid or a scan is unusable. It lists every such scan.

    Example:
        >>> cohort = load_volumes("phantoms", profile="smoke")
        >>> [len(subset) for subset in cohort.split()]
        [8, 4, 6]
    """
    if volumes == "phantoms":
        return make_phantom_cohort(PHANTOM_COUNTS[check_choice("profile", profile, PROFILES)])
    if volumes == SEMI_SYNTHETIC:
        chests_per_scan = CHESTS_PER_SCAN[check_choice("profile", profile, PROFILES)]
        return _make_semi_synthetic_cohort(drawn_from, chests_per_scan)
    manifests = {name: entry for name, entry in load_manifests().items() if entry.task == "volumes"}
    if isinstance(volumes, str) and (manifest := manifests.get(volumes)):
        manifest.check_downloaded()
        return _read_cohort(ScanTable(manifest.main_file, skip_unusable=True), manifest.origin)
    path = resolve_dataset_path(volumes, ["phantoms", SEMI_SYNTHETIC, *manifests])
    if not is_table(path):
        raise InputError(f"{path} is not a table. List the scans in a CSV or xlsx file.")
    return _read_cohort(ScanTable(path, skip_unusable=skip_unusable), Origin(classes=CLASSES))


def _read_cohort(table: ScanTable, origin: Origin) -> Cohort:
    cases = read_cases(table)
    if not table.problems:  # Validate the split first: reading the scans can take hours.
        splits.assign_splits(cases, seed=0, name=str(table.path))
    jobs: dict[int, dict] = {row: {} for row in table.sources.dropna().index}
    prepared = dict(table.read_each(prepare_scan, jobs))
    digests = pd.Series({row: scan.digest for row, scan in prepared.items()}, cases.index, object)
    # Give all copies of a scan the same name, so that the checks below compare content.
    by_content = cases.assign(image=cases["image"].groupby(digests).transform("first"))
    for column in ("patient", "label"):
        advice = f"A scan and its copies must have the same {column}."
        check_unique_mapping(table, by_content, "image", column, advice)
    if table.problems:
        raise InputError(*table.problems, listed=True)
    return build_cohort(cases, prepared, table.sources.to_dict(), table.get_origin(origin))


def make_phantom_cohort(counts: tuple[int, int, int], *, obvious: bool = False) -> Cohort:
    """Generate a cohort of synthetic chests, of which every second one has emphysema.

    Args:
        counts: the number of chests in the training, validation and test sets.
        obvious: make the emphysema more extensive and more severe.

    Returns:
        The cohort, with the emphysema subtype in the column `kind` of its index.
    """
    numbers = np.arange(sum(counts))
    kinds = np.where(
        numbers % 2, np.array(EMPHYSEMA_SUBTYPES)[numbers // 2 % len(EMPHYSEMA_SUBTYPES)], "none"
    ).tolist()
    columns = {"patient": [f"phantom-{n:04}" for n in numbers], "label": numbers % 2, "kind": kinds}
    cases = pd.DataFrame(columns).assign(split=np.repeat(splits.SPLIT_NAMES, counts))
    chests = [SyntheticChest(number, kind, obvious) for number, kind in enumerate(kinds)]
    return _generate_cohort(cases, chests, SYNTHETIC_ORIGIN)


def _make_semi_synthetic_cohort(drawn_from: str | Path, chests_per_scan: int) -> Cohort:
    """Generate chests from real scans, half with emphysema, and split them by source patient."""
    drawn_from = named_scans.resolve_scan_parameter(drawn_from)
    table = Path(drawn_from or load_manifest("lidc-idri").directory / "scans.csv").expanduser()
    if not table.exists() or not is_table(table):
        raise InputError(
            f"{table} is not a table of scans. Pass one as `drawn_from`, or download ten patients "
            "with `lungbook data get lidc-idri --part LIDC-IDRI-0001 ...`."
        )
    scans = map_scans(table, _read_series_uid)
    patient_ids = scans.reindex(columns=["patient"])["patient"].fillna("")
    patients = pd.factorize(patient_ids.where(patient_ids != "", scans["source"].map(repr)))[0]
    if (patient_count := patients.max() + 1) < 3:
        raise InputError(f"{table} must list at least 3 patients to be split, got {patient_count}.")
    chests: list[SemiSyntheticChest] = []
    rows: list[tuple] = []
    rng = np.random.default_rng(0)
    grades, probabilities = zip(*GRADE_PROBABILITIES.items(), strict=True)
    for source, patient in zip(scans["source"], patients, strict=True):
        split = SOURCE_SPLITS[patient % len(SOURCE_SPLITS)]
        for number in range(chests_per_scan):
            kind = str(rng.choice(grades, p=probabilities)) if number % 2 else "none"
            chests.append(SemiSyntheticChest(source, len(chests), kind))
            rows.append((f"chest-{len(rows):04}", number % 2, kind, patient, split))
    cases = pd.DataFrame(rows, columns=["patient", "label", "kind", "source", "split"])
    public = bool(scans["result"].isin(lidc.load_scans().index).all())
    lung_source = "LIDC-IDRI (Armato et al. 2011; CC BY 3.0)" if public else "your scans"
    credit = f"The lungs are real, from {lung_source}. The disease is drawn by lungbook."
    origin = replace(SYNTHETIC_ORIGIN, name=SEMI_SYNTHETIC, credit=credit, public=public)
    return _generate_cohort(cases, chests, origin)


def _read_series_uid(source: Source) -> str:
    return check_scan(source.path, source.series or None)


def _generate_cohort(cases: pd.DataFrame, chests: Sequence[ScanProvider], origin: Origin) -> Cohort:
    jobs = [{"source": chest} for chest in chests]
    prepared = dict(enumerate(run_jobs(prepare_scan, jobs, "generating chests")))
    return build_cohort(cases, prepared, dict(enumerate(chests)), origin)
