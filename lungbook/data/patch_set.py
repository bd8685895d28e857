"""Patch sets: small crops of CT around candidate points, each with a patient and a label."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lungbook.data import splits
from lungbook.data.indexed import Indexed
from lungbook.data.numbers import parse_numbers
from lungbook.data.origin import Origin
from lungbook.errors import InputError, raise_problems
from lungbook.utils.choices import check_choice

PLANES = ("axial", "coronal", "sagittal")
"""The planes that are perpendicular to the axes z, y and x."""
SPACING_COLUMNS = ["spacing_z", "spacing_row", "spacing_xy"]
"""The index column for each axis of a patch. `spacing_row` defaults to `spacing_xy`."""


@dataclass(frozen=True, eq=False, repr=False)
class PatchSet(Indexed):
    """Patches and their index table. A subset shares the pixel array of the full set.

    Attributes:
        pixels: HU, shape (n, y, x) or (n, z, y, x), for *all* rows of the input.
        index: `patient`, `label` and any other columns, for the rows of this set. The table is
            indexed by input row, which is also the index into `pixels`.
        origin: the dataset's name, credit and class names.
        voxel_mm: the spacing in mm along each axis of `pixels`, shape (n, dims); NaN if unknown.
        digests: a digest of each patch in `pixels`.
        masks: boolean nodule masks of the shape of `pixels`, or None.

    Example:
        >>> import numpy as np, lungbook
        >>> hu = np.random.default_rng(0).normal(-850, 40, (40, 8, 8, 8))
        >>> patches = lungbook.from_arrays(hu, np.arange(40) % 2, np.arange(40) // 2)
        >>> [len(part) for part in patches.split(seed=0)]
        [28, 4, 8]
        >>> patches[patches.label == 1].plane("axial").hu.shape
        (20, 8, 8)
    """

    pixels: np.ndarray
    origin: Origin
    voxel_mm: np.ndarray
    digests: np.ndarray
    masks: np.ndarray | None = None

    @classmethod
    def of(
        cls, hu: np.ndarray, index: pd.DataFrame, origin: Origin, masks: np.ndarray | None = None
    ) -> PatchSet:
        """Create a patch set from an array and its index, without validation.

        Args:
            hu: HU, of shape (n, y, x) or (n, z, y, x).
            index: one row for each patch. Its `SPACING_COLUMNS` give the spacing in mm.
            origin: name, credit and class names.
            masks: booleans of the shape of `hu`.

        Returns:
            The patch set, with rows numbered from 0.
        """
        spacing = index.reindex(columns=SPACING_COLUMNS).astype(np.float32)
        spacing = spacing.fillna({"spacing_row": spacing["spacing_xy"]})
        voxel_mm = spacing.to_numpy()[:, 4 - hu.ndim :].copy()
        voxel_mm[np.isnan(voxel_mm).any(1)] = np.nan
        return cls(index.reset_index(drop=True), hu, origin, voxel_mm, _compute_digests(hu), masks)

    def __fingerprint__(self) -> Iterator[object]:
        """Identify the current images. A caller that uses the labels adds them to the cache key."""
        yield self.spacing
        for start in range(0, len(self), 64):
            yield self.pixels[self.rows[start : start + 64]]

    @property
    def hu(self) -> np.ndarray:
        """A copy of this set's pixels in HU, shape (cases, y, x) or (cases, z, y, x)."""
        return self.pixels[self.rows]

    @property
    def mask(self) -> np.ndarray:
        """This set's boolean masks, of the shape of `hu`. Raises InputError if there are none."""
        if self.masks is None:
            raise InputError(
                f"{self.origin.display_name} has no masks. Save them in patches.npz as "
                "mask=..., with the shape of hu."
            )
        return self.masks[self.rows]

    @property
    def spacing(self) -> np.ndarray:
        """This set's spacing in mm, shape (cases, dims); NaN if unknown."""
        return self.voxel_mm[self.rows]

    @property
    def dims(self) -> int:
        """The number of spatial dimensions: 2 or 3."""
        return self.pixels.ndim - 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one patch."""
        return self.pixels.shape[1:]

    def get_numbers(self, column: str, within: tuple[float, float] = (-1e9, 1e9)) -> pd.Series:
        """Return a column of the index as floats, whether it holds numbers or text.

        Args:
            column: the column's name.
            within: the minimum and the maximum of a valid value.

        Returns:
            A float for each row; NaN where the cell is empty or the column is absent.
        """
        cells = self.index.reindex(columns=[column])[column]
        values, fixes = parse_numbers(cells, within=within, optional=True)
        raise_problems(
            [
                f"{self.origin.display_name}, data row {row}: {column} is {str(cell)!r}. "
                f"{fixes[row]}"
                for row, cell in cells.loc[list(fixes)].items()
            ]
        )
        return values

    def at_rows(self, rows: ArrayLike) -> PatchSet:
        """Select a subset by input row.

        Args:
            rows: values of `rows`, in the requested order.

        Returns:
            A patch set that shares the pixels of this one.
        """
        return replace(self, index=self.index.loc[np.asarray(rows)])

    def with_labels(self, label: ArrayLike) -> PatchSet:
        """Return the same patches with other labels. A class with no name is named by its label.

        Args:
            label: an integer for each patch; -1 where it is unknown.

        Returns:
            A patch set that shares the pixels of this one.
        """
        label, names = np.asarray(label, dtype=int), self.origin.classes
        names += tuple(map(str, range(len(names), label.max(initial=0) + 1)))
        index = self.index.drop(columns="changed_by", errors="ignore").assign(label=label)
        return replace(self, index=index, origin=replace(self.origin, classes=names))

    def plane(self, name: str) -> PatchSet:
        """Take the central slice of each 3D patch.

        Args:
            name: "axial", "coronal" or "sagittal".

        Returns:
            The 2D patches. A set that is already 2D is returned unchanged.
        """
        axis = PLANES.index(check_choice("plane", name, PLANES))
        if self.dims == 2:
            return self
        central_slice: tuple = (*[slice(None)] * (axis + 1), self.shape[axis] // 2)
        return replace(
            self,
            pixels=self.pixels[central_slice],
            voxel_mm=np.delete(self.voxel_mm, axis, 1),
            digests=np.char.add(self.digests, name),
            masks=None if self.masks is None else self.masks[central_slice],
        )

    def split(self, *, seed: int = 0, fold: int = 0) -> Split:
        """Split by patient, according to the column `split` if there is one.

        Args:
            seed: the seed of the random assignment.
            fold: which of five folds is the test set, from 0.

        Returns:
            The training, validation and test sets. Labels that a model corrected are restored in
            the last two.
        """
        original = self.as_given()
        assigned = splits.assign_splits(
            original.index, seed=seed, fold=fold, name=self.origin.display_name
        )
        is_train, is_val, is_test = (assigned == name for name in splits.SPLIT_NAMES)
        return Split(self[is_train], original[is_val], original[is_test])

    def folds(self, count: int, *, seed: int = 0) -> list[Split]:
        """Create splits for five-fold cross-validation by patient.

        Args:
            count: how many of the five splits to return.
            seed: the seed of the random assignment.

        Returns:
            Splits with disjoint test sets; only one if the index has a column `split`.
        """
        if not 1 <= count <= splits.FOLD_COUNT:
            raise InputError(f"folds must be from 1 to {splits.FOLD_COUNT}, got {count}.")
        folds = range(1 if "split" in self.index else count)
        return [self.split(seed=seed, fold=fold) for fold in folds]

    def sample(self, count: int, *, seed: int = 0) -> PatchSet:
        """Sample patches without replacement, with the classes as balanced as possible.

        Args:
            count: the maximum number of patches.
            seed: the random seed.

        Returns:
            The sampled patches, in the order of their rows.
        """
        shuffled = self.index.sample(frac=1, random_state=seed)
        rank_in_class = shuffled.groupby("label").cumcount().sort_values(kind="stable")
        return self.at_rows(np.sort(rank_in_class.index[:count]))


class Split(NamedTuple):
    """The training, validation and test sets of a patch set or a cohort."""

    train: Any
    val: Any
    test: Any

    def counts(self) -> pd.DataFrame:
        """Count the patients and the patches of each class.

        Returns:
            A table with a row for each of the three sets.
        """
        return splits.count_split_cases(self, "patches")


def _compute_digests(hu: np.ndarray) -> np.ndarray:
    return np.array(
        [hashlib.sha256(patch.astype("<f4", "C").data).hexdigest()[:32] for patch in hu]
    )
