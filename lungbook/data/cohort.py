"""Cohorts: whole scans with one label each. A scan is read once, and cached as a resized volume."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from lungbook.ct import densitometry
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.resample import resample_mask, resize_scan
from lungbook.ct.scan import ScanInput
from lungbook.data import splits
from lungbook.data.indexed import Indexed
from lungbook.data.origin import Origin
from lungbook.data.readers.scan_list import map_scans
from lungbook.errors import InputError
from lungbook.utils import cache
from lungbook.utils.fingerprint import compute_fingerprint

SHAPE = (35, 128, 128)
CLASSES = ("no emphysema", "emphysema")


class ScanProvider(Protocol):
    """A scan that is read or generated on demand.

    A synthetic scan may have a boolean array `disease` on its grid. A subject that reuses another
    scan's lung mask sets `reports_notes` to False.
    """

    def read(self) -> Any:
        """Read or generate the scan.

        Returns:
            A `Scan` in HU.
        """

    def segment_lungs(self, scan: Any) -> Lungs:
        """Segment the lungs.

        Args:
            scan: the result of `read`, reoriented to LPS.

        Returns:
            The lung mask.
        """


class PreparedScan(NamedTuple):
    """The in-memory summary of one scan.

    Attributes:
        entry: the cache entry of the resized volume and its label map.
        volume_digest: the digest of that entry's content.
        digest: the digest of the original scan.
        measures: the scan's columns of the cohort's index.
        profile: densitometry features for each of the `SHAPE[0]` slices.
        disease_ml: for a synthetic scan, the diseased volume in each slice, in ml.
    """

    entry: cache.Entry
    volume_digest: str
    digest: str
    measures: dict[str, Any]
    profile: np.ndarray
    disease_ml: np.ndarray | None


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(Indexed):
    """Whole scans and their index table, which is indexed by input row.

    Besides `patient` and `label`, the table has `litres`, `laa950` and `perc15`. The last two are
    measured at the original resolution, on the resized volume (suffix `_resized`) and after kernel
    normalisation (`_normalised`). `lung_notes` holds warnings about the lung mask.

    Attributes:
        prepared: the summary of each row's scan.
        sources: each row's source, from which an evicted volume is recomputed.
        origin: the dataset's provenance.
    """

    prepared: dict[int, PreparedScan] = field(repr=False)
    sources: dict[int, ScanProvider] = field(repr=False)
    origin: Origin

    def __fingerprint__(self) -> list[str]:
        """Identify the images only. A caller that uses the labels adds them to the cache key."""
        return [self.prepared[row].volume_digest for row in self.rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (z, y, x) of every resized volume."""
        return SHAPE

    @property
    def spacing(self) -> np.ndarray:
        """NaN of shape (scans, 3), since every scan is resized to `shape`."""
        return np.full((len(self), 3), np.nan, np.float32)

    @property
    def profiles(self) -> np.ndarray:
        """The densitometry profiles, stacked along the first axis."""
        return np.stack([self.prepared[row].profile for row in self.rows])

    @property
    def truth(self) -> np.ndarray | None:
        """For synthetic scans, the diseased volume in ml, shape (scans, slices); otherwise None."""
        disease_volumes = [self.prepared[row].disease_ml for row in self.rows]
        return None if disease_volumes[0] is None else np.array(disease_volumes)

    def load_volume(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Load one resized scan from the cache, or recompute it.

        Args:
            row: the scan's row in the input.

        Returns:
            The HU and the label map (0 background, 1 lung, 2 disease), both of shape `SHAPE`, with
            slices from inferior to superior.
        """
        entry = self.prepared[row].entry
        if (volume := entry.load()) is None:  # The cache was cleared after loading.
            remeasured, volume = _measure_scan(self.sources[row], entry)
            if remeasured.volume_digest != self.prepared[row].volume_digest:
                raise InputError(
                    f"{self.origin.display_name}: data row {row} has changed. Load it again."
                )
            entry.store(volume)
        return volume

    def split(self, *, seed: int = 0) -> tuple[Self, Self, Self]:
        """Split by patient, according to the column `split` if there is one.

        Args:
            seed: the seed of the random assignment.

        Returns:
            The training, validation and test sets.
        """
        split_names = splits.assign_splits(self.index, seed=seed, name=self.origin.display_name)
        return self[split_names == "train"], self[split_names == "val"], self[split_names == "test"]


def load_unlabelled_cohort(path: ScanInput) -> Cohort:
    """Load scans for inference.

    Args:
        path: one scan, or a table of scans.

    Returns:
        A cohort whose labels are all -1.
    """
    scans = map_scans(path, prepare_scan)
    cases = pd.DataFrame({"patient": scans.index.astype(str), "label": -1}, scans.index)
    origin = Origin(classes=CLASSES, path=str(path) if isinstance(path, str | Path) else "")
    return build_cohort(cases, scans["result"].to_dict(), scans["source"].to_dict(), origin)


def build_cohort(
    cases: pd.DataFrame, prepared: dict[int, PreparedScan], sources: dict[int, Any], origin: Origin
) -> Cohort:
    """Assemble a cohort from prepared scans.

    Args:
        cases: a table with `patient` and `label`. Rows that are not in `prepared` are dropped.
        prepared: the result of `prepare_scan` for each row.
        sources: each row's source.
        origin: the dataset's provenance.

    Returns:
        The cohort, with each scan's measures as further columns.
    """
    measures = pd.DataFrame([scan.measures for scan in prepared.values()], list(prepared))
    return Cohort(cases.loc[list(prepared)].assign(**measures), prepared, sources, origin)


def prepare_scan(source: ScanProvider) -> PreparedScan:
    """Read, segment, measure and resize one scan, unless the result is cached.

    Args:
        source: the scan.

    Returns:
        Its summary. The resized volume is stored in the cache.
    """
    with cache.lock_entry("measures", source) as entry:
        if (prepared := entry.load()) is None:
            prepared, volume = _measure_scan(source, cache.Entry.from_key("volumes", source))
            prepared.entry.store(volume)
            entry.store(prepared)
        return prepared


def _measure_scan(
    source: ScanProvider, entry: cache.Entry
) -> tuple[PreparedScan, tuple[np.ndarray, np.ndarray]]:
    original = source.read()
    scan = original.reorient_to_lps()
    lungs = source.segment_lungs(scan)
    resized = resize_scan(scan, SHAPE)
    lung_mask = resample_mask(resized, lungs.grid, lungs.mask)
    densities = densitometry.compute_densities(scan, lungs.rasterise_sides(scan), lungs.litres)
    names = ("litres", "laa950", "perc15", "laa950_normalised", "perc15_normalised")
    measures: dict[str, Any] = {name: densities[name] for name in names}
    measures["laa950_resized"], measures["perc15_resized"] = densitometry.compute_laa_and_perc15(
        resized.hu, lung_mask
    )
    notes = scan.metadata.notes + lungs.notes if getattr(source, "reports_notes", True) else ()
    measures["lung_notes"] = " ".join(notes)
    label_map, disease_ml = lung_mask.astype(np.uint8), None
    if hasattr(original, "disease"):
        disease_mask = resample_mask(resized, original, original.disease)
        label_map[disease_mask] = 2
        disease_ml = disease_mask.sum((1, 2)) * resized.spacing.prod() / 1000
    volume = resized.hu.round().clip(-1024, 3071).astype(np.int16), label_map
    profile = densitometry.compute_profile(scan, lungs, SHAPE[0])
    digests = compute_fingerprint(volume), scan.compute_digest()
    return PreparedScan(entry, *digests, measures, profile, disease_ml), volume
