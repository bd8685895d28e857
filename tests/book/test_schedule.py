"""Build scheduling, glossary links and Colab links."""

import shutil

import nbformat
import pytest
from nbformat.v4 import new_markdown_cell

from lungbook import InputError
from lungbook.book import colab, execution, glossary, scheduling
from lungbook.utils.files import get_shipped_directory
from set_address import set_address


def list_recorded_chapters(arguments, *, real=False):
    plan = execution.plan_build([], arguments)
    plan = scheduling.assign_real_datasets(plan) if real else plan
    return {
        chapter for chapter, values in plan.items() if scheduling.get_record_name(chapter, values)
    }


def test_only_study_without_parameters_is_rendered_from_record():
    assert (
        list_recorded_chapters({})
        == list_recorded_chapters({"profile": "quick", "float32": "true"})
        == set(scheduling.RECORDS)
    )
    assert list_recorded_chapters({"nodules": "phantoms"}) == {
        "measuring",
        "densitometry",
        "emphysema",
    }
    assert set(scheduling.RECORDS) - list_recorded_chapters({"ladder": "true"}) == {"comparison"}
    assert (
        list_recorded_chapters({"profile": "smoke"})
        == list_recorded_chapters({"profile": "paper"})
        == set()
    )
    assert list_recorded_chapters({}, real=True) == set()


def test_real_replaces_phantoms_and_keeps_explicit_values():
    plan = scheduling.assign_real_datasets(execution.plan_build([], {"tissue": "mine"}))
    for chapter, values in plan.items():
        assert "phantoms" not in (execution.read_declared_parameters(chapter) | values).values()
    assert plan["densitometry"] == {"scan": "ten-lidc-scans", "tissue": "mine"}
    assert plan["your_scan"] == {"scan": "ten-lidc-scans"}


def test_training_studies_run_alone_and_other_chapters_share_the_cores(tmp_path, monkeypatch):
    calls = []

    def record_call(chapter, values, directory, *, record, thread_count=0):
        calls.append((chapter, record, thread_count))
        return {chapter: b""}

    monkeypatch.setattr(execution, "execute_chapter", record_call)
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    plan = {"lesson_unet": {}, "data": {}, "measuring": {"profile": "smoke"}}
    plan["comparison"] = {"seed": 1}
    assert scheduling.execute_plan(plan, tmp_path, live=False).keys() == plan.keys()
    assert calls[0] == ("comparison", "", 0)
    assert set(calls[1:]) == {
        ("lesson_unet", "", 2),
        ("data", "data-luna16-3d", 2),
        ("measuring", "", 2),
    }


def test_glossary_term_is_linked_once_and_only_in_prose():
    untouched = "# A voxel\n`voxel` $voxel$ [a voxel](x.md) <b title=voxel> a high score\n"
    cells = [new_markdown_cell(untouched + "Voxels, and a voxel. The *score*.")]
    glossary.link_terms(cells)
    linked = "{term}`Voxels <voxel>`, and a voxel. The *{term}`score <score>`*."
    assert cells[0].source == untouched + linked


def test_repository_address_adds_one_colab_cell_per_notebook(tmp_path, monkeypatch):
    for directory in ("book", "notebooks"):
        shutil.copytree(get_shipped_directory(directory), tmp_path / directory)
    monkeypatch.setattr(colab, "get_shipped_directory", lambda name: tmp_path / name)
    with pytest.raises(InputError, match="OWNER/NAME"):
        set_address("https://github.com/a/b; rm x", tmp_path)
    for owner in ("first", "second"):
        set_address(f"https://github.com/{owner}/lungbook.git", tmp_path)
    assert colab.format_colab_link("data").endswith(
        "/github/second/lungbook/blob/main/notebooks/data.ipynb)"
    )
    for chapter in execution.CHAPTERS:
        cells = nbformat.read(tmp_path / "notebooks" / f"{chapter}.ipynb", 4).cells
        assert [cell.source for cell in cells if "%pip" in cell.source] == [cells[2].source]
        assert cells[2].source.endswith("git+https://github.com/second/lungbook")
