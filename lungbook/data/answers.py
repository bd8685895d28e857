"""Append-only storage of reviewers' answers. They are user data, and are never cached.

Format 1 is JSON Lines, with the keys `format`, `reviewer`, `case` (a digest of the patch's pixels),
`answer`, `reason` and `time`. A later record for a case overrides an earlier one.
"""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.utils.cache import get_directory
from lungbook.utils.choices import check_choice
from lungbook.utils.files import STATE_DIRECTORY

FORMAT = 1
ANSWERS = {"nodule": 1, "non-nodule": 0, "unsure": None}
REASONS = ("", "infection", "granuloma", "scar", "vessel", "atelectasis")
COLUMNS = ["reviewer", "case", "answer", "reason", "time"]

AnswerRecord = dict[str, str]


def normalise_reviewer_name(name: str) -> str:
    """Normalise the case, Unicode form and whitespace of a reviewer's name.

    Args:
        name: the name as typed.

    Returns:
        A key that is equal for all spellings of the name.
    """
    folded = unicodedata.normalize("NFKD", name).casefold()
    # Category Cf holds invisible format characters, such as the zero-width space.
    letters = [c for c in folded if not c.isspace() and unicodedata.category(c) != "Cf"]
    return unicodedata.normalize("NFKC", "".join(letters))


class AnswerLog:
    """One reviewer's answers.

    Args:
        reviewer: the reviewer's name, in any spelling.
        directory: where the files are stored. It must be outside the cache and any built book.

    Attributes:
        person: the normalised name.
        path: the file that new answers are appended to.
    """

    def __init__(self, reviewer: str, directory: str | Path = "reviews") -> None:
        self.reviewer, self.person = reviewer.strip(), normalise_reviewer_name(reviewer)
        if not self.person:
            raise InputError("reviewer is empty. Give a name or initials.")
        directory = Path(directory).expanduser().resolve()
        _check_directory(directory)
        # The digest distinguishes names with the same slug, which is empty for a non-Latin name.
        digest = hashlib.sha256(self.person.encode()).hexdigest()[:8]
        slug = re.sub("[^a-z0-9]+", "-", self.person)[:40]
        self.path = directory / f"{slug}-{digest}.jsonl"

    def read(self) -> dict[str, AnswerRecord]:
        """Read this reviewer's answers from every file in the directory.

        Returns:
            The latest record for each case digest.
        """
        records_by_file = []
        for path in _list_answer_files(self.path.parent):
            records, problem = _read_records(path)
            records = [record for record in records if _get_person(record) == self.person]
            # Another reviewer's corrupt file must not block this review.
            if problem and (records or path == self.path):
                raise InputError(problem)
            records_by_file.append(records)
        return {record["case"]: record for record in _select_latest(records_by_file)}

    def add(self, case: str, answer: str, reason: str = "") -> AnswerRecord:
        """Append an answer, and flush it to disk before returning.

        Args:
            case: the patch's digest.
            answer: a key of `ANSWERS`.
            reason: one of `REASONS`.

        Returns:
            The stored record, with the keys `COLUMNS`.
        """
        check_choice("answer", answer, ANSWERS)
        values = (self.reviewer, case, answer, reason, datetime.now(UTC).isoformat())
        record = dict(zip(COLUMNS, values, strict=True))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            # The newline comes first, to terminate a partial line left by a killed process.
            file.write(b"\n" + json.dumps({"format": FORMAT} | record).encode())
            file.flush()
            os.fsync(file.fileno())
        return record


def read_answers(path: str | Path, patches: PatchSet) -> pd.DataFrame:
    """Read each reviewer's latest answers for the given patches.

    Args:
        path: a reviewer's file, or a directory of such files.
        patches: the reviewed patches, which are matched by their digests.

    Returns:
        A table with the columns `row`, `reviewer` (one spelling for each person), `answer`,
        `reason` and `label` (NaN for unsure).
    """
    path = Path(path).expanduser()
    paths = _list_answer_files(path) if path.is_dir() else [path]
    if not path.exists() or not paths:
        raise InputError(
            f"{path} contains no answers. Give a reviewer's .jsonl file, or its directory."
        )
    records_by_file = []
    for records, problem in map(_read_records, paths):
        if problem:
            raise InputError(problem)
        records_by_file.append(records)
    latest = pd.DataFrame(_select_latest(records_by_file), columns=COLUMNS)
    names = latest["reviewer"]
    latest["reviewer"] = names.groupby(names.map(normalise_reviewer_name)).transform("first")
    cases = pd.DataFrame({"row": patches.rows, "case": patches.digests[patches.rows]})
    answers = cases.merge(latest, on="case")
    if answers.empty:
        raise InputError(
            f"None of the {len(latest)} answers in {path} matches these patches of "
            f"{patches.origin.name}. Use the data, profile and seed that were reviewed."
        )
    answers["label"] = answers["answer"].map(ANSWERS).astype(float)
    return answers[["row", "reviewer", "answer", "reason", "label"]]


def with_answers(patches: PatchSet, path: str | Path = "reviews") -> PatchSet:
    """Label patches by the majority vote of their reviewers.

    Args:
        patches: the reviewed patches, which are matched to the answers by their pixels.
        path: a reviewer's file, or a directory of such files.

    Returns:
        The patches that have a majority, with the number of votes in the column `reviewers`.
        Ties are dropped, and "unsure" is not a vote.

    Example:
        >>> import numpy as np, lungbook
        >>> from lungbook.data.answers import AnswerLog
        >>> patches = lungbook.from_arrays(np.random.default_rng(0).normal(-850, 40, (3, 8, 8)))
        >>> _ = AnswerLog("Ann", "reviews").add(patches.digests[2], "nodule")  # As `Review` does.
        >>> reviewed = lungbook.with_answers(patches, "reviews")
        >>> reviewed.rows, reviewed.label
        (array([2]), array([1]))
    """
    answers = read_answers(path, patches)
    votes = answers.dropna(subset="label").groupby("row")["label"]
    majorities = votes.agg(["mean", "size"]).query("mean != 0.5")
    if majorities.empty:
        raise InputError(
            f"The answers in {path} give no label: every reviewed case "
            f"({answers['row'].nunique()}) is unsure or tied. Revise them, or add a reviewer."
        )
    index = patches.index.loc[majorities.index.to_numpy()]
    index = index.assign(label=(majorities["mean"] > 0.5).astype(int), reviewers=majorities["size"])
    if "changed_by" in index:
        index["changed_by"] = "reviewers"
    return replace(patches, index=index)


def _check_directory(directory: Path) -> None:
    """Reject a directory whose content is disposable, or is published with the book."""
    if STATE_DIRECTORY in directory.parts or directory.is_relative_to(get_directory().resolve()):
        raise InputError(
            f"{directory} is in the cache or in a {STATE_DIRECTORY} directory, which get deleted. "
            "Store the answers elsewhere."
        )
    for parent in (directory, *directory.parents):
        if parent.name == "html" and parent.with_name(STATE_DIRECTORY).exists():
            raise InputError(
                f"{directory} is in a built book, which gets shared. Store the answers elsewhere."
            )


def _list_answer_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.jsonl"))


def _get_person(record: AnswerRecord) -> str:
    return normalise_reviewer_name(record["reviewer"])


def _select_latest(records_by_file: Iterable[list[AnswerRecord]]) -> list[AnswerRecord]:
    """Select the last record per reviewer and case: by line in a file, by time across files."""
    latest: dict[tuple[str, str], AnswerRecord] = {}
    for records in records_by_file:
        last_in_file = {(_get_person(record), record["case"]): record for record in records}
        for key, record in last_in_file.items():
            if key not in latest or record["time"] >= latest[key]["time"]:
                latest[key] = record
    return list(latest.values())


def _read_records(path: Path) -> tuple[list[AnswerRecord], str]:
    """Return a file's valid records, and a message for its first problem (or else empty)."""
    try:
        content = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        return [], f"{path} cannot be read ({error.strerror}). Fix its permissions, or move it."
    records: list[AnswerRecord] = []
    problem = ""
    for line_number, text in enumerate(content.splitlines(), 1):
        text = text.strip().strip("\0")
        if not text or (text.startswith("{") and not text.endswith("}")):
            continue  # A partial write: that answer was never acknowledged.
        try:
            record = json.loads(text)
            if record["format"] > FORMAT:
                return records, f"{path} has format {record['format']}. Upgrade lungbook."
            is_valid = record["answer"] in ANSWERS and "case" in record
        except (ValueError, KeyError, TypeError):
            is_valid = False
        if is_valid:
            records.append({column: str(record.get(column) or "") for column in COLUMNS})
        elif not problem:
            problem = f"{path}, line {line_number}, is not an answer. Fix or delete it."
    return records, problem
