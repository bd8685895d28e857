"""Render the claims and their verdicts."""

import math
from collections.abc import Sequence
from html import escape

from lungbook.book.claims import RELATED_TASK, Claim
from lungbook.book.verdicts import FAILS, HOLDS, Finding
from lungbook.views.names import get_display_name

HEADINGS = ("claim", "published", "bar", "ours", "verdict", "did better")


def render_verdict_table(findings: Sequence[Finding]) -> str:
    """Render the table of all claims, each linked to the section that tests it.

    Args:
        findings: a finding for each row.

    Returns:
        HTML.
    """
    header = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    body = "".join(map(_render_row, findings))
    table = f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="lungbook-table lungbook-prose">{table}</div>'


def _render_row(finding: Finding) -> str:
    claim, estimate, better = finding.claim, "", ""
    if finding.estimate:
        estimate = _render_cell(f"{finding.estimate:{claim.spec}}", _describe_source(finding))
    if finding.better and claim.better:
        name = get_display_name(claim.better[0], claim.chapter)
        better = _render_cell(f"{finding.better:{claim.spec}}", name)
    is_decided = finding.verdict in (HOLDS, FAILS)
    url = f"{claim.page or claim.chapter}.html#{_get_anchor(claim)}"
    cells = [
        f'<a href="{url}">{escape(claim.text)}</a>',
        escape(claim.published),
        _render_cell(_format_bounds(claim), claim.measure),
        estimate,
        _render_cell(finding.verdict, _describe_caveat(finding), bold=is_decided),
        better,
    ]
    # On narrow screens the stylesheet stacks the cells, and labels each with its data-heading.
    columns = zip(HEADINGS, cells, strict=True)
    return "<tr>" + "".join(f'<td data-heading="{h}">{cell}</td>' for h, cell in columns) + "</tr>"


def _render_cell(text: str, note: str, *, bold: bool = False) -> str:
    html = f"<b>{escape(text)}</b>" if bold else escape(text)
    return f"{html}<br><small>{escape(note)}</small>"


def _format_bounds(claim: Claim) -> str:
    low, high = (format(bound, claim.spec.lstrip("+")) if bound else "0" for bound in claim.bounds)
    if math.isinf(claim.bounds[0]):
        return f"under {high}"
    return f"over {low}" if math.isinf(claim.bounds[1]) else f"{low} to {high}"


def _describe_caveat(finding: Finding) -> str:
    if finding.obstacle:
        suffixes = {HOLDS: "; it agrees", FAILS: "; it disagrees"}
        return finding.obstacle + suffixes.get(finding.interval_verdict, "")
    is_related_task = finding.key and finding.key[2] in RELATED_TASK
    return "on a related task: suspicion of cancer" if is_related_task else ""


def _describe_source(finding: Finding) -> str:
    return f"{finding.dataset}: {finding.kind} ({finding.source})"


def _get_anchor(claim: Claim) -> str:
    return f"verdict-{claim.section}"


def render_section_verdicts(findings: Sequence[tuple[Finding, Finding]]) -> str:
    """Render the verdicts of one section of a chapter.

    Args:
        findings: for each claim, the best finding of all runs and the finding of the current run.

    Returns:
        HTML, with the anchor to which `render_verdict_table` links.
    """
    paragraphs = ""
    for best, current in findings:
        claim, caveat = best.claim, _describe_caveat(best)
        verdict = f"<b>{best.verdict}</b>" + (f" ({escape(caveat)})" if caveat else "")
        note = f"Published: {claim.published}."
        if best.estimate:
            measure = claim.measure[0].upper() + claim.measure[1:]
            note = f"{measure}: {best.estimate:{claim.spec}}. {note}"
            if best.better and claim.better:
                name = get_display_name(claim.better[0], claim.chapter)
                note += f" Better: {name}, {best.better:{claim.spec}}."
            note += f" From {_describe_source(best)}."
        if current.estimate and current.estimate != best.estimate:
            note += f" This run has {current.estimate:{claim.spec}}."
        paragraphs += f"<p>{escape(claim.text)}: {verdict}.<br><small>{escape(note)}</small></p>"
    anchor = _get_anchor(findings[0][0].claim)
    return f'<div class="lungbook-verdicts" id="{anchor}">{paragraphs}</div>'
