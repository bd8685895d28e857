"""A page's footer, with the run's provenance and the data credits."""

from collections.abc import Iterable, Mapping
from typing import Any

from lungbook.book.page import literal
from lungbook.book.recorded import RecordedRun, describe_intervals
from lungbook.data.origin import Origin
from lungbook.datasets.manifests import load_manifests
from lungbook.datasets.sources import lidc, named_scans


def format_footer(
    chapter: str,
    metadata: Mapping[str, Any],
    origins: Iterable[Origin],
    cited: Iterable[RecordedRun],
) -> str:
    """Format the footer of a chapter's pages.

    Args:
        chapter: the chapter's name.
        metadata: the content of the run's JSON file.
        origins: the datasets that the run used.
        cited: the recorded runs that the chapter cites.

    Returns:
        Markdown.
    """
    if "command" in metadata:
        lines = [
            "**This run.** The page is drawn from a recorded run, which holds figures and no "
            f"images. `lungbook build {chapter} --real` runs it on real CT, with all its pictures."
        ]
    else:
        seconds = metadata["seconds"]["whole chapter"]
        lines = [
            f"**This run.** Parameters: {_format_items(metadata['parameters'])}. "
            f"Versions: {_format_items(metadata['versions'])}. "
            f"Hardware: {literal(metadata['hardware'])}. "
            f"Time: {seconds:.0f} s, not counting work found in the cache. "
            + describe_intervals(metadata)
        ]
    lines += map(str, cited)

    known = [named_scans.get_scan_origin(name, 0) for name in named_scans.PATIENT_NUMBERS]
    known += [lidc.ORIGIN, *(manifest.origin for manifest in load_manifests().values()), *origins]
    credits = {origin.name: origin.credit for origin in known}
    credited = dict.fromkeys(credits.get(name, "") for name in metadata["datasets"])
    credit_text = literal(" ".join(credited))
    lines.append(f"**Data:** {_format_items(metadata['datasets'])}. {credit_text}")
    return "\n\n".join(lines)


def _format_items(values: Mapping[str, Any]) -> str:
    return literal(", ".join(f"{k} = {v}" for k, v in values.items() if v != ""))
