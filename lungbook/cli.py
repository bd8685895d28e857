"""The `lungbook` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import gc
import sys
from pathlib import Path
from typing import Any, NoReturn

from lungbook import __version__
from lungbook.errors import EXPECTED_FAILURES, InputError


class _Parser(argparse.ArgumentParser):
    """A parser that raises `InputError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(argv: list[str] | None = None) -> int:
    """Run a command. An exception that is not an expected failure propagates.

    Args:
        argv: The command's arguments; by default, those of the process.

    Returns:
        The exit status: 0, 2 for bad input, 1 for another expected failure, or 130 after Ctrl-C.
    """
    try:
        parser = _create_parser()
        arguments, extra = parser.parse_known_args(argv)
        arguments.extra = extra
        if arguments.extra and arguments.action is not _run_lab:
            parser.error(f"unrecognized arguments: {' '.join(arguments.extra)}")
        return arguments.action(arguments) or 0
    except InputError as error:
        print(f"lungbook: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The consumer of stdout, such as `head`, has exited.
        sys.stdout = None
        return 1
    except Exception as error:
        if type(error).__name__ not in EXPECTED_FAILURES:
            raise
        print(f"lungbook: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lungbook: stopped. The same command resumes.", file=sys.stderr)
        return 130


def _create_parser() -> _Parser:
    parser = _Parser(prog="lungbook", description="A study book on deep learning for lung CT.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(group: Any, name: str, action: Any) -> argparse.ArgumentParser:
        subparser = group.add_parser(name, help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        return subparser

    build = add_command(commands, "build", _run_build)
    build.add_argument("chapters", nargs="*", metavar="CHAPTER", help="default: all")
    build.add_argument("--out", type=Path, default=Path("_build"), metavar="DIR")
    build.add_argument("--real", action="store_true", help="run everything on small public sets")
    build.add_argument(
        "--live", action="store_true", help="run the studies too, by default on phantoms"
    )
    scan = add_command(commands, "scan", _run_scan)
    scan.add_argument("path", type=Path, metavar="PATH", help="a scan, or a table of scans")
    scan.add_argument("--out", type=Path, default=Path("_scans"), metavar="DIR")
    scan.add_argument("--model", type=Path, metavar="FILE", help="a saved custom model")
    scan.add_argument("--series", metavar="S", help="the series to read, if there are several")
    nlst = add_command(commands, "nlst", _run_nlst)
    nlst.add_argument("--participants", type=int, metavar="N", help="default: the paper's 6,648")
    nlst.add_argument("--out", type=Path, default=Path("_build"), metavar="DIR")
    nlst.set_defaults(chapters=["emphysema", "findings"], nodules=None, volumes="nlst")
    nlst.set_defaults(real=False, live=False)
    add_command(commands, "lab", _run_lab)
    data = commands.add_parser("data", help="List, download, check and correct data.")
    actions = data.add_subparsers(required=True, metavar="ACTION")
    add_command(actions, "list", _run_data_list)
    get = add_command(actions, "get", _run_data_get)
    get.add_argument("name", metavar="NAME")
    get.add_argument("--part", nargs="+", action="extend", default=[], help="see `data list`")
    get.add_argument("--participants", type=int, metavar="N", help="a limit, for nlst")
    check = add_command(actions, "check", _run_data_check)
    check.add_argument("path", type=Path, metavar="PATH")
    for subparser in (scan, check):
        subparser.add_argument(
            "--trust-orientation",
            action="store_true",
            help="accept the header's orientation even if the anatomy contradicts it",
        )
    flip = add_command(actions, "flip", _run_data_flip)
    flip.add_argument("path", type=Path, metavar="PATH")
    flip.add_argument(
        "--axes",
        nargs="+",
        action="extend",
        choices=["x", "y", "z"],
        required=True,
        help="x: left-right, y: anterior-posterior, z: head-feet",
    )
    flip.add_argument("--save", type=Path, required=True, metavar="FILE")
    flip.add_argument("--series", metavar="S", help="the series to read, if there are several")
    bench = add_command(commands, "bench", _run_bench)
    bench.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    bench.add_argument("--json", type=Path, metavar="FILE")
    bench.add_argument("--nodules", metavar="NAME|PATH", help="the data for time_to_auc")
    bench.add_argument(
        "--scan", type=Path, metavar="DIR", help="a DICOM series for read_ct and scan"
    )
    cache = add_command(commands, "cache", _run_cache)
    cache.add_argument(
        "verb", nargs="?", choices=["clear"], help="delete all entries; keep downloads"
    )
    record = add_command(commands, "record", _run_record)
    record.add_argument("name", metavar="NAME")
    record.add_argument("chapters", nargs=1, metavar="CHAPTER")
    record.add_argument("--commit", help="the code's commit, for a copy that has no git history")
    for subparser in (build, record):
        subparser.add_argument("--nodules", metavar="NAME|PATH", help="default: phantoms")
        subparser.add_argument("--volumes", metavar="NAME|PATH", help="default: phantoms")
    for subparser, default_profile in ((build, "quick"), (record, "quick"), (nlst, "paper")):
        subparser.add_argument(
            "--profile", metavar="smoke|quick|paper", help=f"default: {default_profile}"
        )
        subparser.add_argument(
            "-p",
            dest="parameters",
            nargs=2,
            action="append",
            default=[],
            metavar=("NAME", "VALUE"),
            help="a notebook parameter; may be repeated",
        )
    return parser


def _plan_chapters(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    from lungbook.book.execution import plan_build

    options = [(name, getattr(arguments, name)) for name in ("profile", "nodules", "volumes")]
    parameters: dict[str, str] = {}
    for name, value in options + arguments.parameters:
        if value is not None and parameters.setdefault(name, value) != value:
            raise InputError(
                f"{name} is given twice, as {parameters[name]!r} and {value!r}. Keep one."
            )
    return plan_build(arguments.chapters, parameters)


def _run_build(arguments: argparse.Namespace) -> None:
    """Build the book. A study with no data or parameter shows its recorded results."""
    plan = _plan_chapters(arguments)
    from lungbook.book.publish import build_book
    from lungbook.book.scheduling import assign_real_datasets

    plan = assign_real_datasets(plan) if arguments.real else plan
    index_path = build_book(plan, arguments.out.expanduser(), live=arguments.live)
    print(f"The book is at {index_path.resolve().as_uri()}")


def _run_nlst(arguments: argparse.Namespace) -> None:
    """Download NLST, train the emphysema models, and test the paper's claims. Resumable."""
    if "profile" not in dict(arguments.parameters):
        arguments.profile = arguments.profile or "paper"
    _plan_chapters(arguments)  # Validate the parameters before the download.
    from lungbook.datasets.downloads import download_dataset

    download_dataset("nlst", participants=arguments.participants, max_missing_fraction=0.05)
    _run_build(arguments)


def _run_scan(arguments: argparse.Namespace) -> int:
    """Detect and measure nodules, and write tables, masks and reports. Not for clinical use."""
    gc.disable()  # Garbage collection during the imports would take over a second.
    from lungbook.screening.pipeline import scan

    gc.freeze()
    gc.enable()
    output_directory = arguments.out.expanduser()
    scans, _ = scan(
        arguments.path,
        output_directory,
        model=arguments.model,
        series=arguments.series,
        trust_orientation=arguments.trust_orientation,
    )
    processed = scans.dropna(subset="folder")
    progress = f"{len(processed)} of {len(scans)} scan(s)"
    print(f"Read {progress} into {output_directory}. Not for clinical use.")
    if len(scans) == 1:
        report_path = output_directory / processed["folder"][0] / "report.html"
        print(f"The report is at {report_path.resolve().as_uri()}")
    return 0 if len(processed) == len(scans) else 2


def _run_record(arguments: argparse.Namespace) -> None:
    """Run one chapter and save its results in book/recorded/NAME."""
    from lungbook.book.record import record_chapter

    [(chapter, values)] = _plan_chapters(arguments).items()
    print(f"Recorded in {record_chapter(arguments.name, chapter, values, arguments.commit)}")


def _run_bench(arguments: argparse.Namespace) -> None:
    """Benchmark lungbook against baseline MONAI and PyTorch recipes."""
    from lungbook.benchmarks.run import run_benchmarks

    run_benchmarks(arguments.names, arguments.json, arguments.nodules, arguments.scan)


def _run_cache(arguments: argparse.Namespace) -> None:
    """Show the size of the cache, or clear it."""
    from lungbook.utils import cache

    sizes = cache.get_sizes()
    total = f"{sum(sizes.values()) / 1e6:,.1f} MB"
    if arguments.verb:
        cache.clear_cache()
        print(f"Removed {total} from {cache.get_directory()}.")
        return
    print(f"{cache.get_directory()} holds {total}. `lungbook cache clear` empties it.")
    for kind, size in sizes.items():
        print(f"{size / 1e6:12,.1f} MB  {kind.replace('_', ' ')}")


def _run_lab(arguments: argparse.Namespace) -> None:
    """Open the notebooks in JupyterLab. Other options are passed on to it."""
    from lungbook.book.lab import launch_lab

    launch_lab(arguments.extra)


def _run_data_list(arguments: argparse.Namespace) -> None:
    """List the available datasets."""
    from lungbook.datasets.manifests import load_manifests

    for manifest in load_manifests().values():
        status = "ready" if manifest.is_ready else f"to download: {manifest.size}"
        print(f"{manifest.name} ({status})\n    {manifest.summary}\n    {manifest.licence}")
        if manifest.part:
            print(f"    --part takes {manifest.part}")


def _run_data_get(arguments: argparse.Namespace) -> None:
    """Download and prepare a dataset."""
    from lungbook.datasets.downloads import download_dataset

    directory = download_dataset(arguments.name, arguments.part, arguments.participants)
    print(f"{arguments.name} is ready" + (f" in {directory}" if directory.exists() else ""))


def _run_data_check(arguments: argparse.Namespace) -> int:
    """Report every problem of a scan, table or patch set at once."""
    from lungbook.datasets.check import check_input

    summary, problems = check_input(
        arguments.path.expanduser(), trust_orientation=arguments.trust_orientation
    )
    print(*summary, *problems, f"{len(problems)} problem(s).", sep="\n")
    return 2 if problems else 0


def _run_data_flip(arguments: argparse.Namespace) -> None:
    """Write a copy of a scan with the orientation in its header corrected."""
    from lungbook.ct.flip import flip_scan

    output_path = arguments.save.expanduser()
    flip_scan(arguments.path.expanduser(), arguments.axes, output_path, arguments.series)
    print(f"Wrote {output_path}")
