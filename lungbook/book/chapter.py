"""One run of a notebook: validated parameters, labelled figures and results files."""

import json
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from html import escape
from importlib.metadata import version
from itertools import dropwhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import HTML, Markdown, display
from matplotlib.figure import Figure

from lungbook import __version__
from lungbook.book import footer, parameters, recorded, verdict_tables, verdicts
from lungbook.book.claims import CLAIMS
from lungbook.book.execution import RECORD_VARIABLE
from lungbook.book.page import Page, literal
from lungbook.book.pages import FOOTER_KEY
from lungbook.book.result_store import ResultStore
from lungbook.book.results import CURVE_COLUMNS, KEY_COLUMNS, Choice, select_results
from lungbook.book.sharing import PRIVATE_DATA_NOTICE
from lungbook.data.origin import Origin
from lungbook.data.readers.tables import format_csv
from lungbook.errors import InputError
from lungbook.metrics import Estimate
from lungbook.utils.files import get_shipped_directory, report_write_errors
from lungbook.utils.hardware import Hardware
from lungbook.utils.outputs import Output
from lungbook.views.viewer import Stack, render_stacks

T = TypeVar("T")
COMMON_DEFAULTS = {"profile": "quick", "seed": 0, "out": "_build"}
MAX_DISPLAYED_NOTES = 10
UNKNOWN_SOURCE = "source not stated"
RERUN_ADVICE = "Run the notebook from the top."


class Chapter(Page):
    """One run of a notebook. Create it first, and call `finish` last.

    It validates the notebook's parameters and never modifies them. To apply the conversions, so
    that "false" becomes False, add the line `globals().update(run.parameters)`.

    Args:
        name: the stem of the notebook's file, among the book's notebooks or in the working
            directory. Its cell with the tag `parameters` declares the parameters, and the defaults
            give their types. `profile`, `seed` and `out` are always declared.
        namespace: the notebook's `globals()`, from which the values are read.

    Attributes:
        parameters: the converted value of each parameter.
        recorded: the recorded run from which a build renders the page, or None. Cells with the
            tag `live` are then skipped, and `results` returns the record's.
        dims: 2 or 3, if it was passed to `use`.

    Raises:
        InputError: a parameter is misspelt or invalid, or `out` holds a conflicting file.

    Example:
        >>> from lungbook.metrics import Estimate
        >>> run = Chapter("mine", {"seed": "3"})
        >>> run.parameters["seed"]
        3
        >>> _ = run.record("resnet_2d", "auc", Estimate(0.9))
        >>> run.results("auc")["value"].tolist()
        [0.9]
    """

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self.name = name
        self._namespace = namespace
        self._notebook = _find_notebook(name)
        self._defaults = COMMON_DEFAULTS | self._notebook.defaults
        # A kernel that has run the notebook before also holds the notebook's other variables.
        is_rerun = any(isinstance(value, Chapter) for value in namespace.values())
        ignored = self._notebook.list_variables() if is_rerun else set()
        variables = {key: value for key, value in namespace.items() if key not in ignored}
        parameters.check_spelling(variables, self._defaults)
        self.parameters = {key: self._read_parameter(key) for key in self._defaults}
        self.profile: str = self.parameters["profile"]
        self.out = Path(os.path.expanduser(self.parameters["out"]))
        self._output = Output(self.out)
        tables = [f"{directory}/{name}.csv" for directory in ("results", "cases", "curves")]
        with report_write_errors(self.out):
            self._output.check([*tables, f"runs/{name}.json"])
        self._output.write({})  # Fail before any training if `out` cannot be created.
        self.origins: list[Origin] = []
        self._cited: dict[str, recorded.RecordedRun] = {}
        record_name = os.environ.get(RECORD_VARIABLE)
        self.recorded = self.cite(record_name) if record_name else None
        self._store = ResultStore.from_record(self.recorded) if self.recorded else ResultStore()
        self.datasets = self._store.datasets
        self.dims = self.recorded.metadata.get("dims") if self.recorded else None
        self._is_other_task = False
        self._cases: dict[tuple[str, str], pd.DataFrame] = {}
        self._timings: dict[str, float] = {}
        self._start_time = time.perf_counter()
        self._start_execution_count = _get_execution_count()
        if self.profile == "smoke":
            self.say(
                "> **Smoke run.** It only shows that each cell runs. Its figures mean nothing."
            )

    def pick(self, *, smoke: T, quick: T, paper: T) -> T:
        """Select a value by profile.

        Args:
            smoke: the value for the profile `smoke`.
            quick: the value for `quick`.
            paper: the value for `paper`.

        Returns:
            The value for this run's profile.
        """
        return {"smoke": smoke, "quick": quick, "paper": paper}[self.profile]

    @property
    def seeds(self) -> range:
        """The training seeds: as many as the parameter `seeds` specifies, starting at `seed`."""
        count = self.parameters.get("seeds") or self.pick(smoke=1, quick=1, paper=3)
        return range(self.parameters["seed"], self.parameters["seed"] + count)

    def use(
        self,
        origin: Origin,
        *,
        same_task: bool = False,
        any_classes: bool = False,
        dims: int | None = None,
    ) -> None:
        """Declare and display the page's dataset, which then labels its figures and results.

        On a page with several datasets, pass `origin` to each figure and result.

        Args:
            origin: the dataset's provenance, such as `patches.origin`.
            same_task: the classes are the paper's, so omit the warning that they are not nodules.
            any_classes: accept any classes, including more than two.
            dims: 2 for slices or 3 for volumes. The chapter `findings` uses it in its verdicts.

        Raises:
            InputError: the dataset has more than two classes, and `any_classes` is False.
        """
        if len(origin.classes) > 2 and not any_classes:
            raise InputError(f"{origin.display_name} has {len(origin.classes)} classes. Give two.")
        self.origins.append(origin)
        if self.recorded:
            self.say(f"> **The pictures are {origin.kind}.** The recorded run holds no images.")
            return
        warning = "" if origin.public else f"**{PRIVATE_DATA_NOTICE}**"
        self.say(f"> **Data: {literal(origin.name)}, {origin.kind}.** {warning}")
        self.datasets[origin.name] = origin.kind
        self.dims = dims or self.dims
        if origin.classes != Origin.classes and not (same_task or any_classes):
            self._is_other_task = True
            self.say(
                f"> **A different task from the papers':** {literal(origin.classes[0])} against "
                f"{literal(origin.classes[1])}. Where this page says nodule, read "
                f"{literal(origin.classes[1])}; the published figures do not compare."
            )
        if origin.input_row_count is not None:
            self.say(
                "> The table lists only nodules. Its non-nodules were sampled from the scans' "
                "other candidates and are **unreviewed**: some may be unlisted nodules."
            )
        if origin.left_out:
            self.say(
                f"> **Scans left out as unusable: {origin.left_out}.** `lungbook data check` "
                "gives the reasons."
            )

    def lung_notes(self, notes: pd.Series) -> None:
        """Display the first warnings about lung masks, and save all of them.

        Args:
            notes: each scan's warnings, or "", indexed by its row in the input.
        """
        notes_to_report = notes[notes != ""]
        if notes_to_report.empty:
            return
        self.save(notes_to_report.rename("notes").rename_axis("row").reset_index(), "lung_notes")
        lines = [f"**Notes on the lungs of {len(notes_to_report)} of {len(notes)} scan(s).**", ""]
        for row, text in notes_to_report.iloc[:MAX_DISPLAYED_NOTES].items():
            lines.append(f"- Scan {row}: {text}")
        lines += ["", f"All are in `cases/{self.name}_lung_notes.csv`; scans count from 0."]
        self.say("\n".join(f"> {line}" for line in lines))

    def show(self, figure: Figure, caption: str, *, origin: Origin | None = None) -> None:
        """Display a figure, labelled with its dataset.

        Args:
            figure: a Matplotlib figure.
            caption: plain text, which is also the alt text.
            origin: the dataset, if not the one passed to `use`.
        """
        self._display_figure(figure, caption, self._label_origin(origin))

    def chart(
        self,
        plot: Callable[..., Figure],
        rows: pd.DataFrame,
        caption: str,
        *,
        origin: Origin | None = None,
        **options: Any,
    ) -> None:
        """Display `plot(rows, **options)`, unless `rows` is empty.

        A build calls `plot` a second time, for a version that fits a phone.

        Args:
            plot: a function that returns a figure, such as `plots.intervals`.
            rows: a table from `results` or `curves`.
            caption: plain text, which is also the alt text.
            origin: the dataset for the label, if not those that `rows` names.
            **options: passed to `plot`.
        """
        if len(rows):
            source_label = self._label_origin(origin) if origin else self._label_rows(rows)
            draw = partial(plot, rows, **options)
            self._display_figure(draw(), caption, source_label, draw)

    def answer(self, text: str, rows: pd.DataFrame) -> None:
        """Display the page's conclusion, with the datasets that it rests on.

        Args:
            text: one paragraph of Markdown.
            rows: the supporting rows of `results`.
        """
        note = f"From {literal(self._label_rows(rows))}." if len(rows) else ""
        if not all(origin.public for origin in self.origins):
            note += f" **{PRIVATE_DATA_NOTICE}**"
        self.say(f"> {text}\n>\n> <small>{note}</small>")

    def verdicts(self, section: str) -> None:
        """Display the verdicts on a section's claims, by the rule of the chapter `findings`.

        Args:
            section: the `section` of this chapter's claims to judge.
        """
        current_runs = []
        if not self.recorded:
            current_runs.append(recorded.RecordedRun(self._store.to_frame(), self._get_metadata()))
        all_runs = verdicts.append_records(current_runs)
        pairs = [
            (verdicts.judge_claim(claim, all_runs), verdicts.judge_claim(claim, current_runs))
            for claim in CLAIMS
            if (claim.chapter, claim.section) == (self.name, section)
        ]
        display(HTML(verdict_tables.render_section_verdicts(pairs)))

    def cite(self, name: str) -> recorded.RecordedRun:
        """Load a recorded run that the page quotes, and list its command in the footer.

        Args:
            name: a directory in `book/recorded`.

        Returns:
            The run, with its results.
        """
        self._cited[name] = recorded.load_record(name)
        return self._cited[name]

    def view(self, stacks: Sequence[Stack], *, origin: Origin | None = None) -> None:
        """Display image stacks with sliders, which also work in the HTML book.

        Args:
            stacks: from `lungbook.views.viewer`.
            origin: the dataset, if not the one passed to `use`.
        """
        source_label = escape(self._label_origin(origin))
        display(HTML(f"{render_stacks(stacks)}<p><small>{source_label}</small></p>"))

    def record(
        self,
        model: str,
        metric: str,
        estimate: Estimate,
        *,
        condition: str = "given",
        origin: Origin | None = None,
        seed: int = 0,
    ) -> Estimate:
        """Record an estimate for `results/<chapter>.csv`.

        Args:
            model: the model's key.
            metric: the metric's key.
            estimate: the value and its confidence interval.
            condition: the experimental condition; "given" is the unmodified input.
            origin: the dataset, if not the one passed to `use`.
            seed: the training seed. Estimates that differ only in it are averaged by
                `metrics.over_seeds`.

        Returns:
            `estimate`.
        """
        origin = self._resolve_origin(origin)
        if self.recorded:
            return estimate
        if origin and np.isfinite(estimate.value):
            self.datasets[origin.name] = origin.kind
        key = origin.name if origin else UNKNOWN_SOURCE, model, condition, metric
        self._store.add_estimate(key, seed, estimate)
        return estimate

    def record_all(
        self, model: str, estimates: Mapping[str, Estimate], **where: Any
    ) -> dict[str, Estimate]:
        """Call `record` for several metrics.

        Args:
            model: the model's key.
            estimates: by metric.
            **where: `condition`, `origin` and `seed`, as for `record`.

        Returns:
            A copy of `estimates`.
        """
        for metric, estimate in estimates.items():
            self.record(model, metric, estimate, **where)
        return dict(estimates)

    def results(
        self, metric: Choice = None, model: Choice = None, condition: Choice = "given"
    ) -> pd.DataFrame:
        """Select recorded estimates. Each argument is a key, several keys, or None for any.

        Args:
            metric: the metrics to select.
            model: the models to select.
            condition: the conditions to select.

        Returns:
            A tidy table with the columns of `results/<chapter>.csv`.
        """
        return select_results(self._store.to_frame(), metric, model, condition)

    def record_curves(
        self, chart: str, points: pd.DataFrame, *, origin: Origin | None = None
    ) -> None:
        """Record a chart's points for `curves/<chapter>.csv`, replacing any earlier ones.

        Args:
            chart: the chart's key.
            points: the columns `model, condition, x, y`, as from `lungbook.views.points`.
            origin: the dataset, if not the one passed to `use`.
        """
        origin = self._resolve_origin(origin)
        points = points.assign(chart=chart, dataset=origin.name if origin else UNKNOWN_SOURCE)
        self._store.curves[chart] = points[CURVE_COLUMNS].reset_index(drop=True)

    def curves(self, chart: str) -> pd.DataFrame:
        """Look up a chart's recorded points.

        Args:
            chart: the chart's key.

        Returns:
            A table with the columns of `curves/<chapter>.csv`; empty if none were recorded.
        """
        return self._store.curves.get(chart, pd.DataFrame(columns=CURVE_COLUMNS))

    def estimate(
        self, model: str, metric: str, condition: str = "given", *, origin: Origin | None = None
    ) -> Estimate:
        """Look up one recorded estimate.

        Args:
            model: the model's key.
            metric: the metric's key.
            condition: the experimental condition.
            origin: the dataset, if several have this estimate. The default is the last recorded.

        Returns:
            The estimate, averaged over seeds.

        Raises:
            InputError: this run has not recorded it.
        """
        rows = self.results(metric, model, condition)
        rows = rows[rows["dataset"] == origin.name] if origin else rows
        if rows.empty:
            raise InputError(
                f"This run has no result for model {model!r}, metric {metric!r} and condition "
                f"{condition!r}. {RERUN_ADVICE}"
            )
        return self._store.get_estimate(tuple(rows.iloc[-1][KEY_COLUMNS]))

    def record_cases(
        self, scores: pd.DataFrame, *, condition: str = "given", origin: Origin | None = None
    ) -> None:
        """Record per-case scores for `cases/<chapter>.csv`.

        Args:
            scores: a column for each model, indexed by input row.
            condition: the experimental condition.
            origin: the dataset, if not the one passed to `use`.
        """
        input_row_count = (self._resolve_origin(origin) or Origin()).input_row_count or np.inf
        for model, score in scores.sort_index().items():
            is_input_row = score.index < input_row_count
            conditions = np.where(is_input_row, condition, f"{condition}, unreviewed")
            columns = {"row": score.index, "model": model, "condition": conditions, "score": score}
            self._cases[str(model), condition] = pd.DataFrame(columns)

    def save(self, table: pd.DataFrame, name: str) -> None:
        """Write an additional table now, as `cases/<chapter>_<name>.csv`.

        Args:
            table: written without its index.
            name: the suffix of the file name.

        Raises:
            InputError: a parameter has changed since this object was created.
        """
        self._write_files({f"cases/{self.name}_{name}.csv": format_csv(table)})

    def record_time(self, task: str, seconds: float) -> None:
        """Record a duration for `runs/<chapter>.json` and `results/timings.csv`.

        Args:
            task: what was timed.
            seconds: its wall-clock time.
        """
        self._timings[task] = seconds

    def finish(self, *, cases: pd.DataFrame | None = None) -> None:
        """Write the results files, and display the footer with parameters, versions and credits.

        Args:
            cases: the table for `cases/<chapter>.csv`, instead of the one from `record_cases`.

        Raises:
            InputError: a parameter has changed since this object was created, or the results
                are incomplete and would replace a longer file.
        """
        self._timings["whole chapter"] = time.perf_counter() - self._start_time
        results, metadata = self._store.to_frame(), self._get_metadata()
        del metadata["chapter"]
        self._check_completeness(len(results), metadata)
        files = {f"results/{self.name}.csv": format_csv(results)}
        if self._store.curves:
            files[f"curves/{self.name}.csv"] = format_csv(pd.concat(self._store.curves.values()))
        if cases is None and self._cases:
            cases = pd.concat(self._cases.values())
        if cases is not None:
            files[f"cases/{self.name}.csv"] = format_csv(cases)
        files[f"runs/{self.name}.json"] = json.dumps(metadata, indent=1, default=str)
        self._write_files(files)
        text = footer.format_footer(self.name, metadata, self.origins, self._cited.values())
        display(Markdown(text), metadata={FOOTER_KEY: True})

    def _read_parameter(self, name: str) -> Any:
        default = self._defaults[name]
        return parameters.convert_parameter(name, self._namespace.get(name, default), default)

    def _write_files(self, files: Mapping[str, str]) -> None:
        """Write under `out`, unless a parameter that affects the results has changed."""
        for name in self.parameters.keys() - parameters.DIRECTORIES:
            try:
                value = self._read_parameter(name)
            except InputError:  # The reader has reused the name, as in `model = fit(...)`.
                continue
            if repr(value) != repr(self.parameters[name]):
                raise InputError(
                    f"The parameter {name} has changed from {self.parameters[name]!r} to "
                    f"{value!r} during this run, so nothing was written. {RERUN_ADVICE}"
                )
        self._output.write({name: text.encode() for name, text in files.items()})

    def _check_completeness(self, row_count: int, metadata: Mapping[str, Any]) -> None:
        """Refuse to replace a results file by a shorter one, unless new parameters explain it."""
        path = self.out / "results" / f"{self.name}.csv"
        try:
            stored_row_count = len(pd.read_csv(path))
            stored = json.loads((self.out / "runs" / f"{self.name}.json").read_bytes())
        except (OSError, ValueError):
            return
        # Redacted values cannot be compared.
        is_repeat = parameters.WITHHELD not in metadata["parameters"].values() and all(
            stored.get(key) == metadata[key] for key in ("parameters", "versions")
        )
        cells = self._notebook.code_cells
        remaining_cells = list(dropwhile(lambda source: "Chapter(" not in source, cells))[1:]
        executed_count = _get_execution_count() - self._start_execution_count
        if row_count < stored_row_count and (is_repeat or executed_count < len(remaining_cells)):
            raise InputError(
                f"This run has {row_count} results and {path} has {stored_row_count}, so nothing "
                f"was written. {RERUN_ADVICE} To write fewer results, delete that file first."
            )

    def _get_metadata(self) -> dict[str, Any]:
        """Describe this run, or the recorded run from which the page is rendered."""
        common = {"chapter": self.name, "seconds": self._timings}
        if self.recorded:
            return self.recorded.metadata | common
        metadata: dict[str, Any] = {"datasets": self.datasets}
        metadata |= {"other_task": True} if self._is_other_task else {}
        metadata[recorded.INTERVAL_METHODS] = self._store.list_interval_methods()
        metadata |= {"dims": self.dims} if self.dims else {}
        metadata["parameters"] = {
            name: parameters.redact_parameter(name, value)
            for name, value in self.parameters.items()
            if name not in parameters.DIRECTORIES
        }
        metadata["versions"] = {"lungbook": __version__, "Python": platform.python_version()}
        metadata["versions"] |= {"torch": version("torch"), "MONAI": version("monai")}
        metadata["hardware"] = str(Hardware.detect())
        return metadata | common

    def _resolve_origin(self, origin: Origin | None) -> Origin | None:
        if origin or not self.origins:
            return origin
        if len(set(self.origins)) > 1:
            # Cells can be rerun in any order, so the last call of `use` does not identify it.
            raise InputError(
                "This page has several datasets, so origin is required. Pass it as in "
                "`origin=patches.origin`."
            )
        return self.origins[-1]

    def _label_origin(self, origin: Origin | None) -> str:
        origin = self._resolve_origin(origin)
        label = f"{origin.name}: {origin.kind}" if origin else UNKNOWN_SOURCE
        return label + ", smoke run" * (self.profile == "smoke")

    def _label_rows(self, rows: pd.DataFrame) -> str:
        labels = [f"{name}: {self.datasets.get(name, '')}" for name in rows["dataset"].unique()]
        label = "; ".join(text.removesuffix(": ") for text in labels)
        if self.recorded:
            return f"{label}, recorded"
        return label + ", smoke run" * (self.profile == "smoke")


def _find_notebook(name: str) -> parameters.NotebookSource:
    """Prefer the shipped notebook: the reader's copy may have defaults of the wrong type."""
    for directory in (get_shipped_directory("notebooks"), Path()):
        with suppress(FileNotFoundError):
            return parameters.NotebookSource.from_file(directory / f"{name}.ipynb")
    return parameters.NotebookSource({}, set(), [])


def _get_execution_count() -> int:
    """Return the number of the current notebook cell, or 0 outside IPython."""
    shell = get_ipython()
    return shell.execution_count if shell else 0
