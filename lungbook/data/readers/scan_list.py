"""Scan sources, and the tables that list them."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from lungbook.ct.io.dicom import TABLE_FORMATS
from lungbook.ct.io.volume_files import ITK_FORMATS, NIFTI
from lungbook.ct.lungs.mask import Lungs, find_lungs, read_lungs
from lungbook.ct.scan import (
    Scan,
    ScanInput,
    check_scan,
    read_scan,
    resolve_scan_files,
    to_scan,
)
from lungbook.data.origin import Origin
from lungbook.data.readers.cases import COLUMNS
from lungbook.data.readers.tables import Table
from lungbook.errors import InputError, SeriesChoiceError, raise_problems
from lungbook.utils import cache, inputs
from lungbook.utils.choices import BOOLEAN_WORDS
from lungbook.utils.files import get_home_directory
from lungbook.utils.parallel import run_jobs

T = TypeVar("T")
VOXEL_COLUMNS = ["slice", "row", "column"]
TABLE_COLUMNS = (*COLUMNS, *VOXEL_COLUMNS, "image", "series", "lungs", "expected_litres")
ROW_OPTIONS = ["patient", "expected_litres", "model"]
"""Columns that can differ between two rows for the same `Source`."""
MAX_SCANS = 50_000
SKIP_HINT = "(To skip such scans, set skip_unusable to true.)"


@dataclass(frozen=True)
class Source:
    """A scan and the options for reading it. A cache key holds the content of its files.

    Attributes:
        path: The scan's file or directory. For a scan in memory, its name in messages.
        series: For a directory with several series, the one to read.
        mask: The file of a lung mask from another tool.
        trust_orientation: Accept the header's orientation even if the anatomy contradicts it.
        volume: The scan itself, if it was given in memory.
    """

    path: Path
    series: str = ""
    mask: Path | None = None
    trust_orientation: bool = False
    volume: Scan | None = None

    @classmethod
    def from_input(
        cls,
        scan: ScanInput,
        series: str | None = None,
        lungs: str | Path | None = None,
        trust_orientation: bool = False,
    ) -> "Source":
        """Create a source from the arguments of a public function.

        Args:
            scan: The path of one scan, or a tensor from `read_ct`.
            series: For a directory with several series, the one to read.
            lungs: The file of a lung mask from another tool.
            trust_orientation: Skip the check of the orientation against the anatomy.

        Returns:
            The source. A path is not read yet.
        """
        mask = Path(lungs).expanduser() if lungs else None
        if isinstance(scan, str | Path):
            path = resolve_scan_files(Path(scan).expanduser())[0]
            return cls(path, series or "", mask, trust_orientation)
        return cls(Path("The tensor"), "", mask, trust_orientation, to_scan(scan))

    def read(self) -> Scan:
        """Read the scan.

        Returns:
            The scan in HU, in its stored orientation.
        """
        return self.volume or read_scan(self.path, self.series or None)

    def segment_lungs(self, scan: Scan) -> Lungs:
        """Read the lung mask from `mask`, or compute it if there is none.

        Args:
            scan: the result of `read`.

        Returns:
            The lung mask.
        """
        if self.mask:
            return read_lungs(self.mask, scan, self.path, trust_orientation=self.trust_orientation)
        return find_lungs(scan, self.path, trust_orientation=self.trust_orientation)

    def list_files(self) -> list[Path]:
        """List the inputs that a result depends on.

        Returns:
            The files or directories of the scan and of its mask.
        """
        scan_files = [] if self.volume else resolve_scan_files(self.path)
        return scan_files + (resolve_scan_files(self.mask) if self.mask else [])

    def __fingerprint__(self) -> Iterator[object]:
        yield self.series, self.trust_orientation, self.volume
        for file in self.list_files():
            yield _hash_files(str(file), inputs.stat_files(file))


@cache.cached
def _hash_files(path: str, file_stats: object) -> list[str]:
    """Hash the files under `path`. `file_stats` only invalidates the cached result."""
    digests = []
    for file in inputs.list_files(path):
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests


class ScanTable(Table):
    """A table whose column `image` has the path of a scan, relative to the table.

    Args:
        path: the CSV or xlsx file.
        skip_unusable: report an unusable scan on stderr, instead of adding it to `problems`.
        series: the default for the column `series`.
        trust_orientation: the default for the column `trust_orientation`.

    Attributes:
        sources: each row's `Source`, or None if its scan is unusable.
        left_out: one row for each scan that `skip_unusable` skipped.
    """

    def __init__(
        self,
        path: Path,
        *,
        skip_unusable: bool = False,
        series: str = "",
        trust_orientation: bool = False,
    ) -> None:
        super().__init__(path, TABLE_COLUMNS)
        self.skip_unusable = skip_unusable
        self.left_out: list[int] = []
        self._has_shown_hint = False
        if "image" not in self.cells and "seriesuid" in self.cells:
            self.cells["image"] = self._find_series_images()
        self.require_columns("image")
        self.parse_text("image")
        arguments = self.cells.reindex(columns=["image", "series", "lungs"], fill_value="")
        arguments["series"] = arguments["series"].replace("", series)
        arguments["trust_orientation"] = trust_orientation
        if "trust_orientation" in self:
            choices = BOOLEAN_WORDS | {"": trust_orientation}
            is_trusted = self.parse_choices("trust_orientation", choices)
            arguments["trust_orientation"] = is_trusted.astype(bool)
        keys = list(arguments.itertuples(index=False, name=None))
        if len(set(keys)) > MAX_SCANS:
            raise InputError(f"{path} is over the limit of {MAX_SCANS:,} scans. Split it.")
        sources: dict[tuple, Source | None] = {}
        for row, key in enumerate(keys):
            if key[0] and key not in sources:
                sources[key] = self._resolve_source(row, *key)
        self.sources = pd.Series([sources.get(key) for key in keys], dtype=object)

    def _find_series_images(self) -> pd.Series:
        """Map each `seriesuid` to the volume file of that name, as in LUNA16."""
        directory = self.path.parent
        volumes = (p for p in directory.rglob("*") if p.name.lower().endswith(NIFTI + ITK_FORMATS))
        paths = {get_volume_name(p): p.relative_to(directory).as_posix() for p in volumes}
        return self.cells["seriesuid"].map(lambda uid: paths.get(uid, f"{uid}.mhd"))

    def _resolve_source(
        self, row: int, image: str, series: str, lungs: str, trust_orientation: bool
    ) -> Source | None:
        paths = {}
        for column, text in {"image": image, "lungs": lungs}.items():
            if not text:
                continue
            path = self.resolve_path(text)
            if not path.exists():
                fix = "A relative path starts at the table's directory."
                self._reject_scan(row, [f"{column} {text!r} is not at {path.absolute()}. {fix}"])
                return None
            paths[column] = path.resolve()
        return Source(paths["image"], series, paths.get("lungs"), trust_orientation)

    def resolve_path(self, text: str) -> Path:
        """Convert a cell to a path.

        Args:
            text: an absolute path, or one relative to the table, with either kind of slash.

        Returns:
            The path, which need not exist.
        """
        return self.path.parent / Path(text.strip('"').replace("\\", "/")).expanduser()

    def _reject_scan(self, row: int, problems: list[str]) -> None:
        """Skip the scan in `row`, or record its problems."""
        if self.skip_unusable:
            self.left_out.append(row)
            print(f"Left out data row {row} of {self.path}: {problems[0]}", file=sys.stderr)
            return
        for problem in problems:
            self.add_problem(row, problem if self._has_shown_hint else f"{problem} {SKIP_HINT}")
            self._has_shown_hint = True

    def parse_expected_litres(self) -> dict[int, float | None]:
        """Parse the lung volumes that densities are adjusted to.

        Returns:
            For each row, `expected_litres`, or None if it is empty or absent.
        """
        litres_by_row = dict.fromkeys(self.cells.index)
        if "expected_litres" in self:
            litres = self.parse_numbers("expected_litres", within=(0.5, 12), optional=True)
            litres_by_row |= litres.dropna().to_dict()
        return litres_by_row

    def list_distinct_rows(self) -> list[int]:
        """List the rows with a usable scan, without those that only repeat an earlier row.

        Returns:
            Data row indices. A row repeats another if it has the same source, and each of its
            `ROW_OPTIONS` is empty or equal.
        """
        options = self.cells.reindex(columns=ROW_OPTIONS, fill_value="")
        earlier_options: dict[Source, list[pd.Series]] = {}
        rows = []
        distinct = options.assign(source=self.sources).dropna().drop_duplicates()
        for row, source in distinct["source"].items():
            values, earlier = options.loc[row], earlier_options.setdefault(source, [])
            if not any(((values == other) | (values == "")).all() for other in earlier):
                earlier.append(values)
                rows.append(row)
        return rows

    def read_each(
        self, function: Callable[..., T], jobs: Mapping[int, Mapping[str, Any]]
    ) -> Iterator[tuple[int, T]]:
        """Apply a function to scans. One that raises InputError is marked as unusable.

        Args:
            function: called as `function(source=source, **job)`, possibly in a worker process.
            jobs: the keyword arguments for each row to process.

        Yields:
            The row and the function's result, for each usable scan.
        """
        if len(jobs) > 1 and not self.skip_unusable:
            self._check_series_choices(list(jobs))
        job_arguments = [{"source": self.sources[row], **job} for row, job in jobs.items()]
        results = run_jobs(partial(_catch_input_error, function), job_arguments, "reading scans")
        unusable = set()
        for row, result in zip(jobs, results, strict=True):
            if isinstance(result, InputError):
                self._reject_scan(row, result.problems)
                unusable.add(self.sources[row])
            else:
                yield row, result
        self.sources[self.sources.isin(unusable)] = None
        if self.sources.isna().all() and not self.problems:
            raise InputError(f"{self.path}: none of its scans can be used.")

    def _check_series_choices(self, rows: list[int]) -> None:
        """Fail before any scan is processed if a directory needs a choice of series."""
        rows = [row for row in rows if self.sources[row].path.is_dir()]
        jobs = [{"source": self.sources[row]} for row in rows]
        errors = list(
            run_jobs(partial(_catch_input_error, _check_headers), jobs, "reading headers")
        )
        if any(isinstance(error, SeriesChoiceError) for error in errors):
            for row, error in zip(rows, errors, strict=True):
                self._reject_scan(row, error.problems if error else [])
            raise InputError(*self.problems, listed=True)

    def get_origin(self, origin: Origin) -> Origin:
        """Determine the provenance of the table's scans.

        Args:
            origin: the provenance that applies if all scans are in the downloads directory.

        Returns:
            `origin`, or else the default for a user's data; with `left_out` and `path` set.
        """
        downloads = (get_home_directory() / "downloads" / "originals").resolve()
        if not all(source.path.is_relative_to(downloads) for source in self.sources.dropna()):
            origin = Origin(classes=origin.classes)
        return replace(origin, left_out=len(self.left_out), path=str(self.path))


def _check_headers(source: Source) -> None:
    """Validate a scan's DICOM headers. Only a success is cached."""
    with cache.lock_entry("headers", source.series, inputs.stat_files(source.path)) as entry:
        if not entry.load():
            check_scan(source.path, source.series or None)
            entry.store(True)


def _catch_input_error(function: Callable[..., T], **job: Any) -> T | InputError:
    try:
        return function(**job)
    except InputError as error:
        return error


def is_table(path: object) -> bool:
    """Check whether an input names a table.

    Args:
        path: a path, or a scan in memory.

    Returns:
        Whether it is a path with a table's extension.
    """
    return isinstance(path, str | Path) and Path(path).suffix.lower() in TABLE_FORMATS


def map_scans(
    path: ScanInput,
    function: Callable[..., T],
    *,
    series: str = "",
    skip_unusable: bool = False,
    files: Sequence[str] = (),
    **kwargs: Any,
) -> pd.DataFrame:
    """Apply a function to one scan, or to each distinct scan of a table.

    Args:
        path: a scan, or a table of scans.
        function: called as `function(source, **kwargs)`.
        series: the series to read, unless the table's row names one.
        skip_unusable: skip a table's unusable scans instead of raising.
        files: columns of paths. A non-empty cell is passed as a keyword argument of that name.
        **kwargs: further arguments for `function`.

    Returns:
        A table indexed by data row, with `source`, `result` and any of the input's `image`,
        `series` and `patient`. `attrs["left_out"]` is the number of skipped scans.
    """
    if not is_table(path):
        source = Source.from_input(path, series)
        scans = pd.DataFrame({"source": [source], "result": [function(source, **kwargs)]})
        scans.attrs["left_out"] = 0
        return scans
    table = ScanTable(Path(str(path)).expanduser(), skip_unusable=skip_unusable, series=series)
    jobs = dict.fromkeys(table.list_distinct_rows(), kwargs)
    first_rows: dict[Source, int] = {}
    for row in jobs:
        if (first_row := first_rows.setdefault(table.sources[row], row)) != row:
            table.add_problem(
                row,
                f"this scan is also in data row {first_row}, with a different "
                f"{' or '.join(table.cells.filter(ROW_OPTIONS))}. Keep one of the rows.",
            )
    if len(first_rows) < len(jobs):
        raise_problems(table.problems)
    for row, cells in table.cells.filter(files).loc[list(jobs)].iterrows():
        jobs[row] = kwargs | {
            name: table.resolve_path(text) for name, text in cells.items() if text
        }
    results = dict(table.read_each(function, jobs))
    raise_problems(table.problems)
    scans = table.cells.filter(["image", "series", "patient"]).assign(source=table.sources)
    scans = scans.loc[list(results)].assign(result=list(results.values()))
    scans.attrs["left_out"] = len(table.left_out)
    return scans


def get_volume_name(path: Path) -> str:
    """Strip a volume file's directory and extension.

    Args:
        path: such as `scans/a.nii.gz`.

    Returns:
        The stem, such as `a`.
    """
    return Path(path.name.removesuffix(".gz")).stem
