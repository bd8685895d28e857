"""Labels from LIDC's malignancy ratings, which show real inter-reader variability.

Up to four radiologists rated each nodule from 1 (highly unlikely to be cancer) to 5 (highly
suspicious). A rating is not a diagnosis, and 3 is indeterminate.
"""

from dataclasses import replace

import pandas as pd

from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError

COLUMNS = [f"malignancy_{reader}" for reader in (1, 2, 3, 4)]
CLASSES = ("not suspected", "suspected")
INDETERMINATE = 3


def label_by_single_reader(cubes: PatchSet, seed: int = 0) -> tuple[PatchSet, pd.DataFrame]:
    """Label each nodule by the rating of one randomly selected reader.

    Args:
        cubes: nodules whose index has the rating columns `COLUMNS`.
        seed: the seed of the selection.

    Returns:
        The nodules whose selected rating is not indeterminate, and the other readers' ratings of
        them, with the columns `row`, `rating` and `label` (NaN if indeterminate).
    """
    if not set(COLUMNS) <= set(cubes.index):
        raise InputError(f"{cubes.origin.display_name} needs the columns {', '.join(COLUMNS)}.")
    ratings = pd.DataFrame({column: cubes.get_numbers(column, (1, 5)) for column in COLUMNS})
    for row in ratings.index[(ratings % 1 > 0).any(axis=1)]:
        raise InputError(
            f"{cubes.origin.display_name}, data row {row}: ratings must be integers, 1 to 5."
        )

    reads = ratings.stack().dropna().rename_axis(["row", "reader"]).reset_index(name="rating")
    reads["label"] = (
        (reads["rating"] > INDETERMINATE).astype(float).mask(reads["rating"] == INDETERMINATE)
    )
    selected = reads.sample(frac=1, random_state=seed).drop_duplicates("row").dropna().sort_index()
    others = reads[reads["row"].isin(selected["row"])].drop(selected.index)

    labelled = cubes.at_rows(selected["row"]).with_labels(selected["label"])
    labelled = replace(labelled, origin=replace(cubes.origin, classes=CLASSES))
    return labelled, others[["row", "rating", "label"]]


def compute_consensus(reads: pd.DataFrame) -> pd.Series:
    """Label each nodule by its mean rating.

    Args:
        reads: a table with the columns `row` and `rating`.

    Returns:
        0 or 1, indexed by row. Rows whose mean is exactly 3 are omitted.
    """
    mean = reads.groupby("row")["rating"].mean()
    return (mean[mean != INDETERMINATE] > INDETERMINATE).astype(int)
