"""Storage of reviewers' answers, and labels from their majority vote."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import make_discs

from lungbook import InputError, load_nodules, with_answers, write_patch_set
from lungbook.data.answers import AnswerLog, read_answers
from lungbook.data.patch_set import PatchSet
from lungbook.utils.files import STATE_DIRECTORY, get_home_directory

CASES = make_discs(2, 3, dims=3)
FIRST, SECOND = CASES.digests[:2].tolist()
STORED_WITH_FORMAT_1 = """
{"format": 1, "reviewer": "A", "case": "8b0f7ad4ab0c4ea1d0e84e0b6e1b4e0e", "answer": "nodule", "reason": "", "time": "2027-01-02T10:00:00+00:00"}
{"format": 1, "reviewer": "A", "case": "cd3ea9463a311fdbef3ffaf2ed9a989c", "answer": "non-nodule", "reason": "scar", "time": "2027-01-02T10:00:05+00:00"}
"""  # noqa: E501


def write_answers(path, reviewer, *answers):
    """Each answer is (case, answer, hour)."""
    lines = []
    for case, answer, hour in answers:
        line = {"format": 1, "reviewer": reviewer, "case": case, "answer": answer, "reason": ""}
        lines.append(json.dumps(line | {"time": f"2027-01-02T{hour}:00:00+00:00"}))
    path.write_text("\n".join(lines))


def test_format_1_and_its_patch_digest_are_stable(tmp_path):
    hu = np.arange(-1000, -872, dtype=np.int16).reshape(2, 8, 8)
    patches = PatchSet.of(hu, CASES.index[:2], CASES.origin)
    (tmp_path / "a.jsonl").write_text(STORED_WITH_FORMAT_1)
    [record] = read_answers(tmp_path, patches).to_dict("records")
    assert record == {
        "row": 1,
        "reviewer": "A",
        "answer": "non-nodule",
        "reason": "scar",
        "label": 0,
    }
    (tmp_path / "a.jsonl").write_text(STORED_WITH_FORMAT_1.replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="Upgrade"):
        read_answers(tmp_path, patches)


def test_majority_of_separate_reviewers_exports_as_a_patch_set(tmp_path):
    votes = {
        "a": ["nodule"] * 3,
        "B": ["nodule", "non-nodule", "unsure"],
        "../a": ["non-nodule"] * 2,
    }
    for reviewer, answers in votes.items():
        for row, answer in enumerate(answers):
            AnswerLog(reviewer, tmp_path).add(str(CASES.digests[row]), answer)
    assert len(list(tmp_path.glob("*.jsonl"))) == 3
    reordered = PatchSet.of(CASES.hu[::-1], CASES.index.drop(columns="label"), CASES.origin)
    write_patch_set(with_answers(reordered, tmp_path), tmp_path / "set")
    exported = load_nodules(tmp_path / "set")
    assert np.array_equal(exported.hu, CASES.hu[[2, 1, 0]])
    assert list(exported.label) == [1, 0, 1]
    with pytest.raises(InputError, match="None of the 8 answers"):
        read_answers(tmp_path, CASES[3:])


@pytest.mark.parametrize(
    ("spelling", "other_spelling"),
    [
        ("Ann", "ann"),
        ("Jos\u00e9", "JOSE\u0301"),
        ("Strauß", "STRAUSS"),
        ("Ann Lee", "Ann \u00a0Lee\u200b"),
        ("J. Li", "\uff2a.Li"),
    ],
)
def test_spellings_of_a_name_are_one_reviewer_whose_latest_answer_counts(
    tmp_path, spelling, other_spelling
):
    write_answers(tmp_path / "1.jsonl", spelling, (FIRST, "nodule", 10), (SECOND, "nodule", 13))
    write_answers(
        tmp_path / "2.jsonl", other_spelling, (FIRST, "non-nodule", 11), (SECOND, "unsure", 12)
    )
    reviewed = with_answers(CASES, tmp_path)
    assert list(reviewed.label) == [0, 1]
    assert list(reviewed.index["reviewers"]) == [1, 1]
    assert read_answers(tmp_path, CASES)["reviewer"].nunique() == 1
    for name in (spelling, other_spelling):
        resumed = AnswerLog(name, tmp_path).read()
        assert [resumed[case]["answer"] for case in (FIRST, SECOND)] == ["non-nodule", "nodule"]
    assert AnswerLog(spelling, tmp_path).path == AnswerLog(other_spelling, tmp_path).path


def test_names_that_differ_by_accent_or_script_are_distinct(tmp_path):
    for name in ("Jose", "José", "李", "王"):
        assert AnswerLog(name, tmp_path).read() == {}
        AnswerLog(name, tmp_path).add(FIRST, "nodule")
    assert list(with_answers(CASES, tmp_path).index["reviewers"]) == [4]


def test_line_order_overrides_timestamps_within_a_file(tmp_path):
    write_answers(tmp_path / "a.jsonl", "A", (FIRST, "nodule", 11), (FIRST, "non-nodule", 10))
    assert list(with_answers(CASES, tmp_path).label) == [0]


def test_corrupt_file_blocks_only_its_own_reviewer(tmp_path):
    write_answers(tmp_path / "b.jsonl", "B", (FIRST, "maybe", 10), (SECOND, "nodule", 11))
    assert AnswerLog("A", tmp_path).read() == {}
    with pytest.raises(InputError, match=r"b\.jsonl, line 1"):
        AnswerLog("b", tmp_path).read()
    with pytest.raises(InputError, match=r"b\.jsonl, line 1"):
        read_answers(tmp_path, CASES)


def test_only_unsure_or_tied_answers_raise(tmp_path):
    AnswerLog("A", tmp_path).add(FIRST, "unsure")
    with pytest.raises(InputError, match=r"\(1\) is unsure or tied"):
        with_answers(CASES, tmp_path)
    AnswerLog("A", tmp_path).add(SECOND, "nodule")
    AnswerLog("B", tmp_path).add(SECOND, "non-nodule")
    with pytest.raises(InputError, match=r"\(2\) is unsure or tied"):
        with_answers(CASES, tmp_path)


def test_review_overrides_changed_by_model(tmp_path):
    AnswerLog("A", tmp_path).add(FIRST, "nodule")
    corrected = replace(CASES, index=CASES.index.assign(changed_by="model"))
    assert list(with_answers(corrected, tmp_path).index["changed_by"]) == ["reviewers"]
    assert set(corrected.index["changed_by"]) == {"model"}
    assert "changed_by" not in with_answers(CASES, tmp_path).index


def test_disposable_and_published_directories_are_rejected(tmp_path):
    (tmp_path / STATE_DIRECTORY).mkdir()
    for directory in (tmp_path, tmp_path / "reviews", tmp_path / "notebooks" / "html"):
        assert AnswerLog("A", directory).path.parent == directory
    for directory in (
        tmp_path / STATE_DIRECTORY / "reviews",
        get_home_directory() / "cache" / "reviews",
    ):
        with pytest.raises(InputError, match="get deleted"):
            AnswerLog("A", directory)
    with pytest.raises(InputError, match="gets shared"):
        AnswerLog("A", tmp_path / "html" / "reviews")
