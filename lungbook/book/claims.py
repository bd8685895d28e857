"""The papers' claims, loaded from `book/claims.toml`."""

from dataclasses import dataclass
from typing import Any

from lungbook.book.published import PAPER_DATA

ResultKey = tuple[str, str, str]
"""The model, metric and condition of a row in a results table."""
SECOND_READERS = ("your reviewers", "LIDC's other readers")
"""The conditions under which results of a second read are recorded."""
RELATED_TASK = ("LIDC's other readers", "one radiologist")
"""The conditions whose target is a radiologist's suspicion of cancer, not nodule or non-nodule."""
WORST_SHIFT_CONDITION = "worst of the paper's shifts"
"""The condition under which the minimum over the paper's domain shifts is recorded."""


@dataclass(frozen=True)
class Claim:
    """A paper's claim, stated as a range in which one of this book's results should lie.

    Attributes:
        chapter: the chapter that tests the claim.
        section: the key under which that chapter shows the verdict.
        text: the claim as a sentence.
        published: the paper's own figure, as text.
        measure: a description of the quantity that is tested.
        bounds: the lower and upper limits of that quantity. One may be infinite.
        evidence: the results that test the claim, in order of preference.
        better: the result of an alternative method, which is shown if it performs better.
        spec: the format specification of the quantity.
        needs_3d: whether the paper's method is 3D, so that a 2D run cannot test the claim.
        dataset: the only dataset that can test the claim, if the claim is not about CT.
        page: the page that holds `section`, if it is not the chapter's first.
    """

    chapter: str
    section: str
    text: str
    published: str
    measure: str
    bounds: tuple[float, float]
    evidence: tuple[ResultKey, ...]
    better: ResultKey | None = None
    spec: str = "+.1%"
    needs_3d: bool = False
    dataset: str = ""
    page: str = ""


def _convert_lists(value: Any) -> Any:
    """Convert nested TOML arrays to tuples, so that result keys are hashable."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


CLAIMS = tuple(
    Claim(**{name: _convert_lists(value) for name, value in fields.items()})
    for fields in PAPER_DATA["claims"]
)
EMPHYSEMA = tuple(c for c in CLAIMS if (c.chapter, c.section) == ("emphysema", "rivals"))
"""The comparisons of the Conv-LSTM with its baselines."""
