"""`lungbook bench`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from lungbook.benchmarks.suite import BENCHMARKS, Context
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.registry import load_nodules
from lungbook.utils.choices import check_choice
from lungbook.utils.files import write_text
from lungbook.utils.hardware import Hardware


def run_benchmarks(
    names: Sequence[str], json_path: Path | None, nodules: str | None, scan: Path | None
) -> None:
    """Run benchmarks, and print each result as it finishes.

    Args:
        names: Keys of `BENCHMARKS`. If empty, all are run.
        json_path: A file for the results, rewritten after each benchmark.
        nodules: The dataset of `time_to_auc`. The default is `luna16-slices` if it is
            downloaded, and otherwise phantoms.
        scan: A DICOM series for `read_ct` and `scan`. The default is synthetic.
    """
    names = [check_choice("benchmark", name, BENCHMARKS) for name in names or BENCHMARKS]
    nodules = nodules or ("luna16-slices" if load_manifest("luna16-slices").is_ready else None)
    patches, hardware = load_nodules(nodules) if nodules else None, Hardware.detect()
    print(hardware)
    results = []
    # A temporary home directory has an empty cache, so no earlier result is reused.
    with TemporaryDirectory() as directory, mock.patch.dict(os.environ, LUNGBOOK_HOME=directory):
        for name in names:
            result = BENCHMARKS[name](Context(hardware, Path(directory), patches, scan))
            peak_text = f", {result.peak_share:.0%} of peak" if result.peak_share else ""
            print(
                f"{name:12} {result.ratio:5.1f}x  stock {result.stock:.4g}, "
                f"ours {result.ours:.4g} {result.unit}{peak_text}",
                flush=True,
            )
            results.append({"name": name, **result._asdict()})
            if json_path:
                write_text(json_path, json.dumps(results, indent=1) + "\n")
