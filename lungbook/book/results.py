"""The tidy results table, whose schema is shared by fresh and recorded runs."""

from collections.abc import Iterable

import pandas as pd

KEY_COLUMNS = ["dataset", "model", "condition", "metric"]
COLUMNS = [*KEY_COLUMNS, "value", "low", "high", "n", "p_value"]
CURVE_COLUMNS = ["chart", "dataset", "model", "condition", "x", "y"]
"""The columns of chart data, such as the points of an ROC curve."""
Choice = str | Iterable[str] | None


def select_differences(
    results: pd.DataFrame, metric: str, pairs: Iterable[tuple[str, str]]
) -> pd.DataFrame:
    """Select the paired differences between models.

    Args:
        results: a results table.
        metric: the metric that is compared.
        pairs: the first and second model of each difference. Missing pairs are skipped.

    Returns:
        The matching rows, with `FIRST minus SECOND` as their model.
    """
    rows = pd.concat(
        select_results(results, metric, first, f"minus {second}") for first, second in pairs
    )
    return rows.assign(model=rows["model"] + " " + rows["condition"])


def select_results(
    results: pd.DataFrame, metric: Choice = None, model: Choice = None, condition: Choice = "given"
) -> pd.DataFrame:
    """Select rows of a results table by their keys.

    Args:
        results: a results table.
        metric: one or more metrics, or None for all.
        model: one or more models, or None for all.
        condition: one or more conditions, or None for all.

    Returns:
        The matching rows in the requested order: by model, then condition, then metric.
    """
    for column, choice in {"metric": metric, "condition": condition, "model": model}.items():
        if choice is not None:
            requested = [choice] if isinstance(choice, str) else list(dict.fromkeys(choice))
            results = results[results[column].isin(requested)]
            results = results.iloc[results[column].map(requested.index).argsort(kind="stable")]
    return results.reset_index(drop=True)
