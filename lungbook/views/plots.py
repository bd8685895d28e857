"""Charts of estimates, scores and training curves."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lungbook.data.patch_set import PatchSet
from lungbook.metrics import Estimate
from lungbook.views import style
from lungbook.views.names import get_display_name

REFERENCE_LINE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 0.8}


def add_legend(figure: Figure) -> Figure:
    """Add one legend below all panels, in as many columns as fit.

    Args:
        figure: modified in place. Its height grows to make room.

    Returns:
        `figure`.
    """
    artists: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        artists |= dict(zip(labels, handles, strict=True))
    handles, labels = list(artists.values()), list(map(get_display_name, artists))
    column_inches = 0.6 + 0.07 * max(map(len, labels), default=0)
    column_count = max(1, int(figure.get_figwidth() // column_inches))
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(len(labels) / column_count))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def _is_interval_missing(estimate: Estimate) -> bool:
    return np.isnan(estimate.value) or not (estimate.has_interval or estimate.exact)


def intervals(
    table: pd.DataFrame,
    y: str = "model",
    panels: str = "metric",
    *,
    reference: float | None = None,
    xlabel: str = "",
) -> Figure:
    """Plot estimates with their confidence intervals, as a forest plot.

    An estimate whose interval is missing or infinite is also printed as text.

    Args:
        table: results with the columns `value`, `low`, `high` and `n`, as from `Chapter.results`.
        y: the column whose values label the rows.
        panels: the column whose values each get a panel.
        reference: the position of a vertical reference line, if any.
        xlabel: the label of the x-axis. By default it is the panel's name.

    Returns:
        The figure.
    """
    names = list(table[y].unique())
    label_width = 24 if style.ON_A_PHONE.get() else 60
    labels = [textwrap.fill(get_display_name(name), label_width) for name in names]
    height = 0.7 + len(names) * (0.42 if "\n" in "".join(labels) else 0.25)
    figure, all_axes = style.create_panels(table[panels].nunique(), height, sharey=True)
    for axes, (title, rows) in zip(all_axes, table.groupby(panels, sort=False), strict=True):
        for _, row in rows.iterrows():
            estimate, index = Estimate.of_row(row), names.index(row[y])
            colour = style.MODEL_COLOURS.get(row[y], style.BLUE)
            axes.plot([estimate.low, estimate.high], [index, index], color=colour)
            fill = "white" if _is_interval_missing(estimate) else colour
            axes.plot(estimate.value, index, "o", color=colour, markerfacecolor=fill)
            if _is_interval_missing(estimate) or np.isinf(estimate.high):
                text, transform = f"{estimate:.3g}", axes.get_yaxis_transform()
                axes.text(0.02, index - 0.1, text, transform=transform, size=7, va="bottom")
        if reference is not None:
            axes.axvline(reference, **REFERENCE_LINE)
        axes.set(xlabel=xlabel or get_display_name(title), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), labels)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.grid(axis="x", color="0.9")
    return figure


def plot_patients(patches: PatchSet) -> Figure:
    """Plot the distributions of patch count and of positive fraction per patient.

    Args:
        patches: a labelled patch set.

    Returns:
        A figure with two histograms.
    """
    labels = patches.index.groupby("patient")["label"]
    counts = labels.size()
    figure, (count_axes, fraction_axes) = style.create_panels(2, 2.1)
    count_axes.bar(*np.unique(counts, return_counts=True), color=style.BLUE, linewidth=0)
    count_axes.set(xlabel="patches from one patient", ylabel="patients", xlim=(0, counts.max() + 2))
    count_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    fraction_axes.hist(labels.mean(), bins=11, range=(-0.05, 1.05), color=style.ORANGE)
    fraction_axes.set(xlabel=f"share of a patient's patches labelled {patches.origin.classes[1]}")
    return figure


def plot_learning_curves(points: pd.DataFrame) -> Figure:
    """Plot training losses and any validation metric against training progress.

    Args:
        points: the output of `tabulate_learning_curves`.

    Returns:
        A figure with a panel for the loss, and one for the metric if `points` has one.
    """
    figure, panels = style.create_panels(points["condition"].nunique(), 2.4)
    for axes, (metric, rows) in zip(panels, points.groupby("condition", sort=False), strict=True):
        if metric == "loss":
            _draw_lines(axes, rows, "-")
            axes.axhline(np.log(2), label="guessing", **REFERENCE_LINE)
            axes.set(ylabel="training loss", ylim=(0, 0.8))
        else:
            _draw_lines(axes, rows, ".-")
            axes.axhline(0.5, **REFERENCE_LINE)
            axes.set(ylabel=f"validation {get_display_name(metric)}", ylim=(0.4, 1.01))
        axes.set_xlabel("share of the training steps (%)")
    return add_legend(figure)


def _draw_lines(axes: Axes, points: pd.DataFrame, fmt: str, colours: dict | None = None) -> None:
    colours = colours or style.assign_colours(points["model"].unique())
    for name, line in points.groupby("model", sort=False):
        axes.plot(line["x"], line["y"], fmt, color=colours[name], label=name)


def plot_precision_recall(points: pd.DataFrame, published: pd.DataFrame) -> Figure:
    """Plot precision-recall curves beside published operating points.

    Args:
        points: the output of `tabulate_precision_recall`.
        published: a table indexed by model, with the columns `recall` and `precision`.

    Returns:
        A figure with two panels on the same scales.
    """
    figure, (left, right) = style.create_panels(2, 2.8, sharex=True, sharey=True)
    _draw_lines(left, points.query("condition == 'threshold'"), "o")
    _draw_lines(left, points.query("condition == 'curve'"), "-")
    for model, colour in style.assign_colours(published.index).items():
        right.plot(*published.loc[model, ["recall", "precision"]], "D", color=colour, label=model)
    left.set(title="Ours", ylabel="precision", xlim=(0.4, 1.01), ylim=(0.5, 1.01))
    right.set_title("Published, on the paper's own data")
    for axes in (left, right):
        axes.set_xlabel("recall")
        axes.grid(color="0.92")
    return add_legend(figure)


def plot_roc_and_calibration(points: pd.DataFrame) -> Figure:
    """Plot ROC curves beside reliability diagrams.

    Args:
        points: the output of `tabulate_roc_and_calibration`.

    Returns:
        A figure with two panels.
    """
    figure, (roc, calibration) = style.create_panels(2, 2.8)
    colours = style.assign_colours(points["model"].unique())
    _draw_lines(roc, points.query("condition == 'roc'"), "-", colours)
    _draw_lines(calibration, points.query("condition == 'calibration'"), ".-", colours)
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="recall")
    calibration.set(title="Calibration", xlabel="score", ylabel="share that is positive")
    return add_legend(figure)


def plot_curves(
    table: pd.DataFrame,
    x: str,
    ylabel: str,
    hue: str = "model",
    panels: str | None = None,
    xlabel: str = "",
) -> Figure:
    """Plot estimates as lines with confidence bands. A missing interval gets a hollow marker.

    Args:
        table: results with the columns `value`, `low`, `high` and `n`.
        x: the column for the x-axis.
        ylabel: the label of the y-axis.
        hue: the column whose values each get a line.
        panels: the column whose values each get a panel, or None for one panel.
        xlabel: the label of the x-axis. By default it is the display name of `x`.

    Returns:
        The figure.
    """
    groups = list(table.groupby(panels, sort=False)) if panels else [("", table)]
    figure, all_axes = style.create_panels(len(groups), 2.5, sharey=True)
    colours = style.assign_colours(table[hue].unique())
    for axes, (title, rows) in zip(all_axes, groups, strict=True):
        for name, line in rows.groupby(hue, sort=False):
            colour: Any = colours[name]
            axes.plot(line[x], line["value"], ".-", color=colour, label=name)
            axes.fill_between(line[x], line["low"], line["high"], color=colour, alpha=0.15, lw=0)
        hollow = rows[[_is_interval_missing(Estimate.of_row(row)) for _, row in rows.iterrows()]]
        values = hollow["value"]
        if np.isfinite(values).any():
            axes.plot(hollow[x], values, "o", color="0.3", mfc="white", label="no interval")
        if pd.api.types.is_integer_dtype(rows[x]):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=get_display_name(title), xlabel=xlabel or get_display_name(x))
    all_axes[0].set_ylabel(ylabel)
    return add_legend(figure)


def plot_inconsistencies(points: pd.DataFrame) -> Figure:
    """Plot stacked histograms of inconsistency scores, with the flagging threshold.

    Args:
        points: the output of `tabulate_inconsistencies`.

    Returns:
        A figure with a panel for each observed label.
    """
    figure, panels = style.create_panels(2, 2.2, sharey=True)
    for axes, (title, rows) in zip(panels, points.groupby("condition", sort=False), strict=True):
        bottom = 0
        for name, series in rows.groupby("model", sort=False):
            if name == "the cut":
                axes.axvline(series["x"].item(), label=name, color="k", linestyle="--", lw=0.8)
                continue
            colour = style.ORANGE if name == "flipped label" else style.BLUE
            axes.bar(series["x"], series["y"], 0.05, bottom, color=colour, label=name)
            bottom = series["y"].to_numpy()
        axes.set(title=title, xlabel="share of the trusted set missed")
    panels[0].set_ylabel("seeds")
    return add_legend(figure)
