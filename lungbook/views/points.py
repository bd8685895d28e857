"""Chart data as small tidy tables, from which a recorded run can be plotted again.

Every table has the columns `model`, `condition`, `x` and `y`. No row identifies a case.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.metrics import precision_recall_curve, roc_curve

from lungbook import metrics
from lungbook.metrics import Scores
from lungbook.training.trainer import History

MAX_POINTS = 80


def _make_line(model: str, condition: str, x: ArrayLike, y: ArrayLike) -> pd.DataFrame:
    table = pd.DataFrame({"x": np.atleast_1d(x), "y": np.atleast_1d(y)}, dtype=float).round(4)
    return table.assign(model=model, condition=condition)


def _downsample_curve(points: pd.DataFrame) -> pd.DataFrame:
    """Keep up to `MAX_POINTS` points, evenly spaced in arc length to preserve the curve's shape."""
    arc_length = points[["x", "y"]].diff().fillna(0).abs().sum(axis=1).cumsum()
    indices = np.searchsorted(arc_length, np.linspace(0, arc_length.iloc[-1], MAX_POINTS))
    return points.iloc[np.unique(indices)]


def tabulate_learning_curves(histories: Mapping[str, History], metric: str = "") -> pd.DataFrame:
    """Tabulate smoothed training losses and, optionally, a validation metric.

    Args:
        histories: training histories by model name.
        metric: a column of `History.validation`, or "" for the loss alone.

    Returns:
        Points with the condition "loss" or `metric`. `x` is the training progress in percent.
    """
    lines = []
    for name, history in histories.items():
        loss = pd.Series(history.losses)
        smoothed = loss.rolling(max(1, len(loss) // 15), center=True, min_periods=1).mean()
        stride = max(1, len(loss) // MAX_POINTS)
        lines.append(_make_line(name, "loss", np.linspace(0, 100, len(loss)), smoothed)[::stride])
        if metric:
            validation = history.validation
            progress = 100 * validation["step"] / validation["step"].max()
            lines.append(_make_line(name, metric, progress, validation[metric]))
    return pd.concat(lines)


def tabulate_precision_recall(scores: Scores, prevalence: float) -> pd.DataFrame:
    """Tabulate each model's precision (`y`) against its recall (`x`).

    Args:
        scores: the labels and the models' scores.
        prevalence: the positive fraction to which the cases are reweighted.

    Returns:
        Points with the condition "curve", and "threshold" for the operating point at 0.5.
    """
    weights = metrics.reweight(scores.label, np.ones(len(scores.label)), prevalence)
    lines = []
    for model in scores.models:
        score = scores[model]
        precision, recall, _ = precision_recall_curve(scores.label, score, sample_weight=weights)
        lines.append(_downsample_curve(_make_line(model, "curve", recall, precision)))
        with np.errstate(invalid="ignore"):
            point = [f(scores.label, score, weights) for f in (metrics.recall, metrics.precision)]
        lines.append(_make_line(model, "threshold", *point))
    return pd.concat(lines)


def tabulate_roc_and_calibration(scores: Scores) -> pd.DataFrame:
    """Tabulate each model's ROC curve and reliability diagram.

    The reliability diagram has five bins and balanced classes. It omits bins of under five cases.

    Args:
        scores: the labels and the models' scores.

    Returns:
        Points with the condition "roc" or "calibration".
    """
    weights = metrics.reweight(scores.label, np.ones(len(scores.label)), 0.5)
    lines = []
    for model in scores.models:
        false_positive_rate, recall, _ = roc_curve(scores.label, scores[model])
        lines.append(_downsample_curve(_make_line(model, "roc", false_positive_rate, recall)))

        bins = np.minimum(scores[model] * 5, 4).astype(int)
        is_populated = np.bincount(bins) >= 5
        bin_weight = np.bincount(bins, weights)[is_populated]
        predicted = np.bincount(bins, weights * scores[model])[is_populated] / bin_weight
        observed = np.bincount(bins, weights * scores.label)[is_populated] / bin_weight
        lines.append(_make_line(model, "calibration", predicted, observed))
    return pd.concat(lines)


def tabulate_histogram(
    model: str, condition: str, values: ArrayLike, edges: np.ndarray
) -> pd.DataFrame:
    """Tabulate a histogram.

    Args:
        model: the value of the column `model`.
        condition: the value of the column `condition`.
        values: the observations.
        edges: the bin edges, of shape (bins + 1,).

    Returns:
        Each bin's centre as `x` and its count as `y`.
    """
    counts, _ = np.histogram(values, edges)
    return _make_line(model, condition, (edges[:-1] + edges[1:]) / 2, counts)


def tabulate_inconsistencies(cases: pd.DataFrame, classes: tuple[str, ...]) -> pd.DataFrame:
    """Tabulate histograms of inconsistency scores, by observed label and by whether it was flipped.

    Args:
        cases: the columns `given` (the observed label), `score` in [0, 1], `flipped` and `flagged`.
        classes: the class names.

    Returns:
        The histograms, and each label's lowest flagged score under the model "the cut".
    """
    edges, lines = np.linspace(0, 1, 21), []
    # Without synthetic flips there is no ground truth for the labels.
    names = ["right label", "flipped label"] if cases["flipped"].any() else ["label as given"]
    for label, class_name in enumerate(classes):
        rows, condition = cases[cases["given"] == label], f"labelled {class_name}"
        score = rows["score"]
        for is_flipped, name in enumerate(names):
            values = score[rows["flipped"] == is_flipped]
            lines.append(tabulate_histogram(name, condition, values, edges))
        if rows["flagged"].any():
            lines.append(_make_line("the cut", condition, score[rows["flagged"] == 1].min(), 0))
    return pd.concat(lines)


def tabulate_bland_altman(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Tabulate diameter errors (`y`) against the mean of the two diameters (`x`), in mm.

    Args:
        tables: for each method, the columns `measured_mm` and `diameter_mm` (the ground truth).

    Returns:
        Points with the condition "error" (rounded to 0.2 mm and deduplicated), "bias" (the mean
        error) or "limit" (the 2.5th and 97.5th percentiles).
    """
    lines = []
    for name, table in tables.items():
        error = table["measured_mm"] - table["diameter_mm"]
        size = table["diameter_mm"] + error / 2
        points = _make_line(name, "error", (5 * size).round() / 5, (5 * error).round() / 5)
        lines.append(points.drop_duplicates().sort_values(["x", "y"]))
        lines.append(_make_line(name, "bias", 0, error.mean()))
        lines.append(_make_line(name, "limit", [0, 0], error.quantile([0.025, 0.975])))
    return pd.concat(lines)
