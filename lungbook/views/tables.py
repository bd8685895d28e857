"""Format results as tables for display."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from html import escape

import pandas as pd
import torch
from pandas.io.formats.style import Styler
from torch import Tensor, nn

from lungbook.metrics import Estimate
from lungbook.views.names import get_display_name


def pivot_estimates(
    results: pd.DataFrame,
    formats: str | Mapping[str, str],
    rows: str | Sequence[str] = "model",
    columns: str = "metric",
) -> pd.DataFrame:
    """Pivot a results table into formatted estimates, preserving its order.

    Args:
        results: a tidy results table.
        formats: one format specification, or one for each metric.
        rows: the column or columns that become the index.
        columns: the column whose values become the columns.

    Returns:
        A table of strings, each a value with its confidence interval.
    """
    text = []
    for _, row in results.iterrows():
        spec = formats if isinstance(formats, str) else formats[row["metric"]]
        text.append(format(Estimate.of_row(row), spec))
    keys = [rows] if isinstance(rows, str) else list(rows)
    table = results.assign(text=text).pivot_table("text", keys, columns, "last", sort=False)
    return table.rename_axis(index=[None] * len(keys), columns=None)


def make_heatmap_table(
    results: pd.DataFrame, rows: str = "condition", columns: str = "model"
) -> Styler:
    """Pivot a results table into percentages with error margins, shaded by value.

    Args:
        results: a tidy results table whose values are in [0, 1].
        rows: the column that becomes the index.
        columns: the column whose values become the columns.

    Returns:
        The styled table.
    """
    text = [_format_with_margin(Estimate.of_row(row)) for _, row in results.iterrows()]
    table = results.assign(text=text).pivot_table("text", rows, columns, "last", sort=False)
    values = results.pivot_table("value", rows, columns, "last", sort=False).reindex_like(table)
    styler = table.fillna("").rename_axis(index=None, columns=None).style
    gradient = values.fillna(values.min(axis=None)).to_numpy()
    styler.background_gradient("Blues", axis=None, vmax=1, gmap=gradient)
    styler.format_index(lambda key: escape(get_display_name(key)), "index")
    return styler.format_index(lambda key: escape(get_display_name(key)), "columns")


def _format_with_margin(estimate: Estimate) -> str:
    percent = f"{100 * estimate.value:.0f}"
    if not estimate.has_interval:
        return percent if estimate.exact else f"{percent} ±?"
    # Intervals near 100% are asymmetric, so the half-width would understate one side.
    margin = max(estimate.high - estimate.value, estimate.value - estimate.low)
    return f"{percent} ±{max(100 * margin, 1):.0f}"


def compare_with_paper(measured: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """Interleave measured and published results.

    Args:
        measured: this book's results, indexed by model.
        published: the paper's results, indexed by model. Models may be missing.

    Returns:
        The columns of `measured`, indexed by model and by "ours" or "paper".
    """
    rows = {}
    for model, row in measured.iterrows():
        rows[model, "ours"] = row
        if model in published.index:
            rows[model, "paper"] = published.loc[model]
    return pd.DataFrame(rows).T[measured.columns]


def tabulate_layer_shapes(
    network: nn.Module, batch: Tensor, names: Sequence[str] = ()
) -> pd.DataFrame:
    """Tabulate the output shape and the parameter count of a network's layers.

    Args:
        network: the network, which is left in evaluation mode.
        batch: an input batch.
        names: the submodules to report. By default they are the direct children.

    Returns:
        A row for the input, and one for each layer in execution order.
    """
    rows = {"input": (str(tuple(batch.shape)), "")}

    def record_shape(name: str, layer: nn.Module, _: tuple, output: Tensor) -> None:
        parameter_count = sum(parameter.numel() for parameter in layer.parameters())
        rows[name] = (str(tuple(output.shape)), f"{parameter_count:,}")

    with ExitStack() as hooks, torch.no_grad():
        for name in names or dict(network.named_children()):
            layer = network.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(record_shape, name)))
        network.eval()(batch)
    return pd.DataFrame.from_dict(rows, "index", columns=["shape of the output", "weights"])
