"""A point estimate with its 95% confidence interval, and the sample that it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

NO_VERDICT = "no verdict"
TAILS = np.array([0.025, 0.975])
"""The quantiles that bound a two-sided 95% interval."""


@dataclass(frozen=True, eq=False)
class Sample:
    """What a bootstrap needs in order to recompute a statistic.

    Attributes:
        statistic: maps case weights of shape (resamples, cases) to values of shape (resamples,).
        patient: the patient id of each case.
        has_enough_patients: whether the sample, and each class, is large enough to resample.
        event_count: how many patients differ from the most common outcome.
        null: for a comparison, the statistic's value under the null hypothesis.
        effective_size: for a statistic with a Clopper-Pearson interval, that interval's trials.
    """

    statistic: Callable[[np.ndarray], np.ndarray]
    patient: np.ndarray | range
    has_enough_patients: bool
    event_count: int
    null: float | None = None
    effective_size: float = np.nan


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval.

    An integer, or a value with `n` = 0, is exact and needs no interval.

    Attributes:
        value: the point estimate, or NaN if it is undefined.
        low: the interval's lower limit, or NaN if the sample supports no interval.
        high: its upper limit, or NaN.
        n: the number of cases.
        p_value: for a comparison, the two-sided p-value of "no difference"; otherwise NaN.
        method: the name of the interval's method, or "" if there is no interval.
    """

    value: float
    low: float = np.nan
    high: float = np.nan
    n: int = 0
    p_value: float = field(default=np.nan, compare=False)
    method: str = field(default="", compare=False)
    sample: Sample | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        # A zero-width interval means that the variance could not be estimated.
        if not self.has_interval:
            for name in ("low", "high", "p_value"):
                object.__setattr__(self, name, np.nan)
            object.__setattr__(self, "method", "")

    def __getstate__(self) -> dict[str, Any]:
        # `sample` holds closures and patient ids, neither of which belongs in a pickle.
        return self.__dict__ | {"sample": None}

    @classmethod
    def of_row(cls, row: Any) -> "Estimate":
        """Read an estimate from a results table.

        Args:
            row: a mapping with `value`, `low`, `high`, `n` and, optionally, `p_value`.

        Returns:
            The estimate, without its `method`.
        """
        return cls(row["value"], row["low"], row["high"], int(row["n"]), row.get("p_value", np.nan))

    def row(self, **columns: object) -> dict[str, object]:
        """Make a row of a results table.

        Args:
            **columns: the row's leading columns.

        Returns:
            `columns`, then `value`, `low`, `high`, `n` and `p_value`.
        """
        names = ("value", "low", "high", "n", "p_value")
        return columns | {name: getattr(self, name) for name in names}

    @property
    def has_interval(self) -> bool:
        """Whether the sample supports a confidence interval."""
        return bool(self.low < self.high)

    @property
    def exact(self) -> bool:
        """Whether the value is a count or a constant, which needs no interval."""
        return not self.has_interval and (self.n == 0 or isinstance(self.value, Integral))

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        if np.isnan(self.value):
            return "undefined"
        # No "-0.00" for the value. A limit keeps its sign, since `verdict` depends on it.
        is_zero = f"{abs(self.value):{spec}}" == f"{0:{spec}}"
        value = f"{abs(self.value) if is_zero else self.value:{spec}}"
        if self.has_interval:
            return f"{value} ({self.low:{spec}} to {self.high:{spec}}{self._format_p_value()})"
        return value if self.exact else f"{value} (no interval)"

    def _format_p_value(self) -> str:
        if np.isnan(self.p_value):
            return ""
        return "; p < 0.001" if self.p_value < 0.001 else f"; p = {self.p_value:.3f}"

    def verdict(self, above: str, below: str, unclear: str, *, reference: float = 0.0) -> str:
        """Choose a phrase by comparing the confidence interval with a reference value.

        Args:
            above: the phrase if the whole interval is above `reference`.
            below: the phrase if the whole interval is below it.
            unclear: the phrase if the interval contains it.
            reference: the value under the null hypothesis.

        Returns:
            One of the three phrases, or "no verdict" if there is no interval.
        """
        if not self.has_interval:
            return NO_VERDICT
        return above if self.low > reference else below if self.high < reference else unclear
