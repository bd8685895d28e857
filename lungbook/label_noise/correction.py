"""Read the trusted rows of a patch set's index, and write a copy with corrected labels."""

from __future__ import annotations

import numpy as np
import pandas as pd

from lungbook.data.patch_set import PatchSet
from lungbook.data.splits import FOLD_COUNT, assign_patient_folds
from lungbook.errors import InputError
from lungbook.label_noise.label_issues import LabelIssues
from lungbook.utils.choices import BOOLEAN_WORDS


def select_marked_trusted(patches: PatchSet) -> PatchSet | None:
    """Select the rows whose optional column `trusted` is true.

    Args:
        patches: The patch set.

    Returns:
        Those rows, or None if there are none.
    """
    values = patches.index.get("trusted", pd.Series("", patches.rows)).astype(str).str.lower()
    for row, value in values[~values.isin([*BOOLEAN_WORDS, ""])].items():
        raise InputError(
            f"{patches.origin.display_name}, data row {row}: trusted is {value!r}. Use yes or no."
        )
    return patches[values.map(BOOLEAN_WORDS).eq(True)] or None


def correct_labels(
    patches: PatchSet, label_issues: LabelIssues, reviewed: PatchSet | None, seed: int = 0
) -> pd.DataFrame:
    """Relabel a patch set from a review, or else by flipping the flagged training labels.

    Automatic flips are restricted to the training split, so that no model is evaluated against
    them. If the index has no `split`, a fifth of the patients become the test set.

    Args:
        patches: The patch set. It is not modified.
        label_issues: A detector's output for `patches`.
        reviewed: The reviewed rows with their new labels, or None.
        seed: Seeds the split, if one is created.

    Returns:
        The index of the user's rows, with the new `label` and the added columns `label_given`,
        `chance_wrong` and `changed_by`.
    """
    index = patches.index.assign(
        label_given=patches.label, chance_wrong=label_issues.score, changed_by=""
    )
    if reviewed is not None:
        index.loc[reviewed.rows, "label"] = reviewed.label
    else:
        if "split" not in index:
            fold = assign_patient_folds(index["patient"], index["label"], FOLD_COUNT, seed)
            index["split"] = np.where(fold == 0, "test", "train")
        index["label"] ^= label_issues.flagged & (index["split"] == "train")
    changed = index["label"] != index["label_given"]
    index.loc[changed, "changed_by"] = "model" if reviewed is None else "reviewers"
    return index[index.index < (patches.origin.input_row_count or np.inf)]
