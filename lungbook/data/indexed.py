"""The base class of patch sets and cohorts, and checks of their labels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lungbook.data.numbers import parse_numbers
from lungbook.errors import InputError


def check_labels(label: ArrayLike, context: str, classes: int = 2) -> None:
    """Raise InputError unless every class, and no other value, occurs among the labels.

    Args:
        label: class indices, shape (cases,).
        context: what needs the labels. It starts the error message.
        classes: the number of classes.
    """
    present = np.unique(label).tolist()
    if present != list(range(classes)):
        expected = (
            "both labels, 0 and 1" if classes == 2 else f"every label from 0 to {classes - 1}"
        )
        raise InputError(f"{context} needs {expected}, and no other; it has {present[:12]}.")


def restore_labels(index: pd.DataFrame) -> pd.DataFrame:
    """Undo a model's label corrections, since evaluation must not depend on them.

    Args:
        index: a table with `label` and, optionally, `changed_by` and `label_given`.

    Returns:
        The table, with `label_given` as the label wherever `changed_by` is "model".
    """
    if not {"changed_by", "label_given"} <= set(index):
        return index
    is_corrected = index["changed_by"] == "model"
    label = index["label"].copy()
    label[is_corrected] = parse_numbers(index["label_given"][is_corrected]).values.astype(
        label.dtype
    )
    return index.assign(label=label, changed_by=index["changed_by"].mask(is_corrected, ""))


@dataclass(frozen=True, eq=False, repr=False)
class Indexed:
    """Cases that are described by the rows of a table.

    Attributes:
        index: a table with `patient`, `label` and any other columns, indexed by input row.
    """

    index: pd.DataFrame

    def __repr__(self: Any) -> str:
        """Summarise in one line. A subclass defines `shape` and `origin`, and sets `repr=False`."""
        index = self.index.reindex(columns=["patient", "label"])
        names = {-1: "unlabelled"} | dict(enumerate(self.origin.classes))
        label_counts = index["label"].fillna(-1).value_counts(sort=False).sort_index()
        parts = [
            f"{len(self)} cases of shape {self.shape}",
            f"{index['patient'].nunique()} patients",
            *(f"{count} {names.get(label, label)}" for label, count in label_counts.items()),
        ]
        return f"<{type(self).__name__}: {', '.join(parts)} ({self.origin.kind})>"

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, key: ArrayLike | slice) -> Self:
        """Select a subset by boolean mask, integer positions or slice."""
        positions = key if isinstance(key, slice) else np.asarray(key)
        return replace(self, index=self.index.iloc[positions])

    def as_given(self) -> Self:
        """Undo a model's label corrections.

        Returns:
            The same cases, with their original labels.
        """
        return replace(self, index=restore_labels(self.index))

    @property
    def rows(self) -> np.ndarray:
        """Each case's row in the input, from 0."""
        return self.index.index.to_numpy()

    @property
    def label(self) -> np.ndarray:
        """Each case's class index (of two, 1 is the disease), or -1 if it is unlabelled."""
        return self.index["label"].to_numpy()

    @property
    def patient(self) -> np.ndarray:
        """Each case's patient id, as a string."""
        return self.index["patient"].to_numpy()
