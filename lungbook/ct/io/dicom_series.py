"""Group DICOM slices into series, and select the series to read."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np

from lungbook.ct.io.dicom_files import Slice
from lungbook.ct.io.validation import MIN_SLICES
from lungbook.errors import InputError, SeriesChoiceError

PLANES = ("sagittal", "coronal", "axial")
"""Indexed by the LPS axis along which the slices are stacked."""
STUDY_TAGS = ("PatientID", "StudyDate")
FALLBACK_KEY_TAGS = (
    *STUDY_TAGS,
    "SeriesNumber",
    "SeriesDescription",
    "ConvolutionKernel",
    "SliceThickness",
)
"""The tags that identify a series if an anonymiser has removed or randomised its UID."""
SPLIT_TAGS = {
    "AcquisitionNumber": "acquisition",
    "ConvolutionKernel": "",  # These two are already in `Series.descriptors`.
    "SliceThickness": "",
    "AcquisitionTime": "time",
    "StackID": "stack",
    "TemporalPositionIndex": "phase",
}
"""The tags that can separate two scans with one UID, and their labels in messages."""
PROJECTION = re.compile(r"(?<![A-Z])(MIP|(MIN|MAX)([ _]?IP|IMUM)|VRT)(?![A-Z])", re.IGNORECASE)
PROTOCOL_TERM = re.compile(
    r"(?<![^\W_])(standard|lung|bone(plus)?|soft|detail|edge|chest|thorax|body|sharp|smooth|ultra"
    r"|[ey][a-f]|([bhijqu][a-z]?|f[cl])\d\d[a-z]{0,2})(?![^\W_])"
)
"""The manufacturers' kernel names. They identify nobody, even if a patient's name matches one."""
MIN_SUBSTRING_LENGTH = 4
"""Shorter parts of a patient's name occur in unrelated words, so they must match a whole word."""


@dataclass(frozen=True)
class Series:
    """A stack of parallel slices.

    Attributes:
        slices: The slices, unsorted.
        uid: The series UID, or an empty string if the slices share none.
        axis: The LPS axis along which they are stacked.
        part: A label that distinguishes it from other series with the same `uid`.
    """

    slices: list[Slice]
    uid: str
    axis: int
    part: str = ""

    def get_text(self, tag: str) -> str:
        """Get a tag's value from the first slice.

        Args:
            tag: A DICOM keyword.

        Returns:
            The values joined by spaces, or an empty string if the tag is absent.
        """
        return self.slices[0].get_text(tag)

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """The sorted unique slice positions along `axis`, in mm."""
        return np.unique(np.round([image.position[self.axis] for image in self.slices], 3))

    @property
    def is_derived(self) -> bool:
        """Whether ImageType marks the series as derived."""
        return "DERIVED" in self.get_text("ImageType")

    @property
    def projection(self) -> str:
        """The type of intensity projection, such as MIP, or an empty string."""
        words = f"{self.get_text('ImageType')} {self.get_text('VolumeBasedCalculationTechnique')}"
        if self.is_derived:
            words += f" {self.get_text('SeriesDescription')}"
        match = PROJECTION.search(words)
        return match[0] if match else ""

    @property
    def kernel(self) -> str:
        """The reconstruction kernel; empty if it is absent or identifies the patient."""
        kernel = self.get_text("ConvolutionKernel")
        return "" if self._identifies_patient(kernel) else kernel

    @property
    def thickness_mm(self) -> float | None:
        """The nominal slice thickness, or None if it is absent or invalid."""
        thickness = self.get_text("SliceThickness")
        is_number = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", thickness)
        return float(thickness) if is_number else None

    @property
    def descriptors(self) -> list[str]:
        """The anonymous values that messages list, and that a query can match."""
        number = self.get_text("SeriesNumber")
        description, thickness = self.get_text("SeriesDescription"), self.thickness_mm
        descriptors = [
            number and f"series {number}",
            self.part,
            "description withheld" if self._identifies_patient(description) else description,
            self.kernel and f"kernel {self.kernel}",
            f"{thickness:g} mm" if thickness else "",
            f"{len(self.slices)} {PLANES[self.axis]} images",
            self.uid and not self._identifies_patient(self.uid) and f"UID {self.uid}",
        ]
        return [descriptor for descriptor in descriptors if descriptor]

    def _identifies_patient(self, text: str) -> bool:
        """Return whether `text` contains the patient's name or birth date."""
        if _contains_name(text, self.get_text("PatientName")):
            return True
        birth_date = self.get_text("PatientBirthDate")
        year, month, day = birth_date[:4], birth_date[4:6], birth_date[6:]
        dates = [(year, month, day), (day, month, year), (month, day, year)] if birth_date else []
        return any(re.search(r"\W?".join(map(re.escape, date)), text) for date in dates)


def _contains_name(text: str, patient_name: str) -> bool:
    """Return whether `text`, without its protocol terms, contains a part of `patient_name`."""
    parts = re.findall(r"[^\W\d_]{2,}", patient_name.casefold())
    joined_parts = ["".join(pair) for pair in permutations(parts, 2)]
    identifiers = re.findall(r"\w{5,}", patient_name.casefold())
    remainder = PROTOCOL_TERM.sub(" ", text.casefold())
    split_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    words = re.findall(r"[^\W\d_]+", f"{remainder} {PROTOCOL_TERM.sub(' ', split_camel_case)}")
    for part in parts + joined_parts + identifiers:
        # Chinese, Japanese and Korean are written without spaces between words.
        match_substring = len(part) >= MIN_SUBSTRING_LENGTH or not part.isascii()
        if part in (remainder if match_substring else words):
            return True
    return False


def group_slices(slices: list[Slice]) -> list[Series]:
    """Group slices by series, plane and acquisition.

    Args:
        slices: CT slices in any order.

    Returns:
        The series that have at least `MIN_SLICES` distinct positions.
    """
    if not slices:
        return []
    columns, rows = np.array([image.axes for image in slices]).transpose(1, 0, 2)
    axes = np.abs(np.cross(columns, rows)).argmax(axis=1).tolist()
    # Some scanners put a coronal overview or a MIP in the series itself.
    projected = [bool(PROJECTION.search(image.get_text("ImageType"))) for image in slices]
    keys = zip(_get_series_keys(slices), axes, projected, strict=True)
    all_series = []
    for (key, axis, _), images in _group_by_key(slices, keys).items():
        all_series += _split_series(Series(images, key if isinstance(key, str) else "", axis))
    return [series for series in all_series if len(series.positions_mm) >= MIN_SLICES]


def select_series(path: Path, all_series: list[Series], query: str) -> Series:
    """Select one series, preferring axial to other planes and original to derived images.

    Args:
        path: The directory, for error messages.
        all_series: The result of `group_slices`.
        query: A substring of the series' descriptors, or an empty string to consider all.

    Returns:
        The only series that matches.

    Raises:
        InputError: If only projections match. Its subclass `SeriesChoiceError` if no series or
            several match.
    """
    matches = _match_series(all_series, query) if query else all_series
    preferred = _select_preferred([series for series in matches if not series.projection])
    if len(preferred) == 1:
        return preferred[0]
    if matches and not preferred:
        raise InputError(
            f"{path}: the series is a projection ({matches[0].projection}), whose values are not "
            "the HU of its slices. Use the original series."
        )
    choices = preferred or [series for series in all_series if not series.projection] or all_series
    listing = "; ".join(", ".join(series.descriptors) for series in choices)
    summary = f"{len(preferred)} CT series" + (f" that match {query!r}" if query else "")
    raise SeriesChoiceError(
        f"{path} holds {summary}. Choose one with `series` (`--series`, a table's column, `-p "
        f"series`, or a Python argument), by a substring that is unique to it: {listing}."
    )


def _group_by_key(slices: list[Slice], keys: Iterable[Hashable]) -> dict:
    groups = defaultdict(list)
    for image, key in zip(slices, keys, strict=True):
        groups[key].append(image)
    return groups


def _get_series_keys(slices: list[Slice]) -> list[str | tuple[str, ...]]:
    """Return each slice's series UID, or its fallback key if the UID is absent or unique to it."""
    uids = [image.get_text("SeriesInstanceUID") for image in slices]
    key_by_uid = {}
    for uid, images in _group_by_key(slices, uids).items():
        if uid and any((image.position != images[0].position).any() for image in images):
            key_by_uid[uid] = _get_fallback_key(images[0])
    uid_by_key = {fallback_key: uid for uid, fallback_key in key_by_uid.items()}
    keys: list[str | tuple[str, ...]] = []
    for image, uid in zip(slices, uids, strict=True):
        if uid in key_by_uid:
            keys.append(uid)
        elif uid:
            keys.append(_get_fallback_key(image))
        else:
            keys.append(uid_by_key.get(_get_fallback_key(image), _get_fallback_key(image)))
    return keys


def _get_fallback_key(image: Slice) -> tuple[str, ...]:
    return tuple(image.get_text(tag) for tag in FALLBACK_KEY_TAGS)


def _split_series(series: Series) -> list[Series]:
    """Split a series into the scans that share its UID, such as inspiration and expiration."""
    for tag, label in SPLIT_TAGS.items():
        parts = []
        values = [image.get_text(tag) for image in series.slices]
        for value, images in _group_by_key(series.slices, values).items():
            name = f"{series.part} {label} {value}".strip() if label else series.part
            parts.append(replace(series, slices=images, part=name))
        if len(parts) > 1 and _are_separate(parts):
            return [subseries for part in parts for subseries in _split_series(part)]
    return [series]


def _are_separate(parts: list[Series]) -> bool:
    """Return whether `parts` are distinct scans, and not slabs of one step-and-shoot scan."""
    stacks = sorted(
        (part.positions_mm for part in parts if len(part.positions_mm) >= MIN_SLICES), key=min
    )
    if any(upper[0] < lower[-2] for lower, upper in pairwise(stacks)):
        return True
    if not len(parts) == len(stacks) == 2:  # Among many slabs, a gap is a missing slab.
        return False
    lower, upper = stacks
    step = np.median(np.diff(lower))
    changes_step = not np.isclose(np.median(np.diff(upper)), step, rtol=0.2)
    return bool(changes_step or upper[0] - lower[-1] > 5 * step)


def _match_series(all_series: list[Series], query: str) -> list[Series]:
    """Return the exact matches, else the matches in the descriptors, else those in the UID."""
    query = " ".join(query.casefold().split())
    # A number is never matched in part: 5 mm is not 2.5 mm.
    before = r"(?<!\d)(?<!\d\.)" if query[0].isdigit() else ""
    after = r"(?!\.?\d)" if query[-1].isdigit() else ""
    words = re.compile(before + re.escape(query) + after)
    exact, by_words, by_uid = [], [], []
    for series in all_series:
        tags = ("SeriesNumber", "SeriesDescription", "ConvolutionKernel")
        names = [series.uid, *map(series.get_text, tags), *series.descriptors]
        if query in [name.casefold() for name in names]:
            exact.append(series)
        label = ", ".join([*series.descriptors, series.get_text("SeriesDescription")])
        if words.search(label.casefold()):
            by_words.append(series)
        if len(query) >= 4 and query in series.uid.casefold():
            by_uid.append(series)
    return exact or by_words or by_uid


def _select_preferred(all_series: list[Series]) -> list[Series]:
    """Return each study's preferred series: axial over other planes, original over derived."""
    studies = defaultdict(list)
    for series in all_series:
        studies[tuple(map(series.get_text, STUDY_TAGS))].append(series)
    preferred = []
    for study_series in studies.values():
        study_series = [series for series in study_series if series.axis == 2] or study_series
        originals = [series for series in study_series if not series.is_derived]
        # A short original series, such as bolus tracking, is not the source of a derived chest.
        longest = max((np.ptp(series.positions_mm) for series in originals), default=0)
        derived = [series for series in study_series if series.is_derived]
        unmatched = [series for series in derived if np.ptp(series.positions_mm) > 2 * longest]
        preferred += originals + unmatched
    return preferred
