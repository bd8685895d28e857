"""Notebook parameters: validation, redaction, and their effect in cells with mocked training."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from notebook_code import find_cell, load_definitions

from lungbook import Chapter, InputError
from lungbook.adaptation.shifts import DEVELOPMENT_SHIFTS, HELD_OUT_SHIFTS, PAPER_SHIFTS
from lungbook.book import execution, parameters
from lungbook.label_noise import out_of_fold
from lungbook.models.compact import CompactNet
from lungbook.training import presets


def test_chapter_converts_parameters_without_modifying_the_namespace(tmp_path):
    namespace = {"out": tmp_path, "skip_unusable": "false", "seed": "2"}
    expected = dict(namespace)
    run = Chapter("data", namespace)
    assert run.parameters["skip_unusable"] is False
    assert list(run.seeds) == [2]
    assert namespace == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"flaot32": True}, "Did you mean 'float32'"),
        ({"Seed": 1}, "Did you mean 'seed'"),
        ({"nodules": 7}, "-r nodules"),  # papermill parses `-p nodules 007` as 7.
        ({"nodules": parameters.WITHHELD}, "nodules was redacted"),
        ({"seed": True}, "seed must be an integer"),
        ({"profile": "smok"}, "Did you mean 'smoke'"),
    ],
)
def test_chapter_refuses_invalid_parameter(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        Chapter("data", {"out": tmp_path} | values)


def test_notebook_in_working_directory_declares_its_parameters(tmp_path, monkeypatch):
    source = 'ward = ""\nflag = True\noffset = -1\nfiles = []'
    cells = [new_code_cell(source, metadata={"tags": ["parameters"]})]
    nbformat.write(new_notebook(cells=cells), tmp_path / "mine.ipynb")
    monkeypatch.chdir(tmp_path)
    Chapter("mine", {"ward": "SMITH", "flag": "no", "offset": "-5", "files": ["SMITH"]}).finish()
    assert json.loads(Path("_build/runs/mine.json").read_bytes())["parameters"] == {
        "profile": "quick",
        "seed": 0,
        "ward": "(your own)",
        "flag": False,
        "offset": -5,
        "files": "(your own)",
    }


@pytest.mark.parametrize(
    ("name", "value", "is_public"),
    [
        ("nodules", "luna16-3d", True),
        ("nodules", "phantoms", True),
        ("scan", "ten-lidc-scans", True),
        ("plane", "axial", True),
        ("networks", "conv_lstm cnn_3d", True),
        ("air_hu", -200.0, True),
        ("nodules", "SMITH", False),
        ("series", "B70f", False),
        ("undeclared", "SMITH", False),
        ("scan", Path("SMITH"), False),
    ],
)
def test_text_is_redacted_unless_known_to_be_public(name, value, is_public):
    assert parameters.redact_parameter(name, value) == (value if is_public else "(your own)")


@pytest.mark.parametrize("chapter", execution.CHAPTERS)
def test_papermill_finds_every_parameter_and_notebook_applies_them(chapter):
    """papermill's inspection skips a line whose comment contains an equals sign."""
    expected = parameters.parse_assignments(find_cell(chapter, 'profile = "quick"'))
    assert execution.read_declared_parameters(chapter) == expected
    setup = find_cell(chapter, "lungbook.Chapter(")
    assert "globals().update(run.parameters)" in setup
    assert ("LUNGBOOK_FLOAT32" in setup) == ("float32" in expected)


@pytest.mark.parametrize(
    ("shifts", "sites"), [("none", 0), ("usual", 15), ("blind", 9), ("all", 15)]
)
def test_adaptation_uses_shifts_at_profile_paper(discs, shifts, sites):
    namespace = dict.fromkeys(["train", "val", "test"], discs) | {"shifts": shifts}
    namespace |= {
        "PAPER_SHIFTS": PAPER_SHIFTS,
        "DEVELOPMENT_SHIFTS": DEVELOPMENT_SHIFTS,
        "HELD_OUT_SHIFTS": HELD_OUT_SHIFTS,
    }
    namespace |= {"run": SimpleNamespace(pick=lambda **by_profile: by_profile["paper"], seeds=[0])}
    namespace |= {name: mock.MagicMock() for name in ("Split", "apply_shift", "plain")}
    exec(find_cell("adaptation", "tried = {"), namespace)
    assert len(namespace["jobs"]) == 2 + sites


def test_noisy_labels_uses_pretrained(discs, monkeypatch):
    monkeypatch.setattr(
        presets, "fetch_imagenet_weights", mock.Mock(side_effect=OSError("download"))
    )
    predict = mock.Mock(side_effect=RuntimeError("stopped before training"))
    monkeypatch.setattr(out_of_fold, "predict_out_of_fold", predict)
    notebook = load_definitions("noisy_labels")
    vars(notebook).update(profile="quick", pretrained=False)
    with pytest.raises(RuntimeError, match="stopped before training"):
        notebook.detect_label_issues(discs, 0, full_size=True)
    recipes = predict.call_args.args[0]
    assert [recipe.network.func for recipe in recipes] == [CompactNet, CompactNet]
    assert execution.plan_build(["noisy_labels"], {"pretrained": "false"})["noisy_labels"] == {
        "pretrained": False
    }
    with pytest.raises(OSError, match="download"):  # There is no fallback network.
        presets.make_label_check_recipes(discs)
