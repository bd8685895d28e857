"""Notebooks in a live kernel, where cells are edited and rerun in any order."""

import json
import re
import sys

import nbformat
import pandas as pd
import papermill
import pytest
from conftest import write_volume
from jupyter_client.manager import start_new_kernel

from lungbook.book import execution
from lungbook.datasets.synthetic.chest import make_phantom_chest

PARAMETERS, CHAPTER, FINISH = "profile = ", "lungbook.Chapter(", "run.finish"
IMPORTS = "import lungbook"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("lab"))
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


class Notebook:
    """A chapter at the profile `smoke`. Methods that execute code return the error text, or ""."""

    def __init__(self, kernel, chapter, out):
        self.kernel, self.chapter, self.out = kernel, chapter, out
        cells = nbformat.read(execution.get_notebook_path(chapter), 4).cells
        self.cells = [cell.source for cell in cells if cell.cell_type == "code"]
        self.set_parameters(profile="smoke", out=str(out))
        self.execute_code("%reset -f")

    def set_parameters(self, **values):
        for name, value in values.items():
            line = f"{name} = {value!r}"
            self.cells[0], match_count = re.subn(f"(?m)^{name} = .*", line, self.cells[0])
            self.cells[0] += "" if match_count else f"\n{line}"

    def execute_code(self, code):
        messages = []
        self.kernel.execute_interactive(code, output_hook=messages.append, timeout=600)
        errors = [message["content"] for message in messages if message["msg_type"] == "error"]
        return "\n".join(errors[0]["traceback"]) if errors else ""

    def run_cells(self, *fragments):
        """Execute the first cell that contains each fragment, and stop at the first error."""
        cells = [next(cell for cell in self.cells if text in cell) for text in fragments]
        return next(filter(None, map(self.execute_code, cells)), "")

    def run_all(self):
        return next(filter(None, map(self.execute_code, self.cells)), "")

    def read_outputs(self):
        return {path: path.read_bytes() for path in self.out.glob("[!.]*/*")}

    def read_stored_parameters(self):
        return json.loads((self.out / "runs" / f"{self.chapter}.json").read_bytes())["parameters"]


def assert_error_line(error, expected):
    [line] = error.splitlines()
    assert expected in line


def test_partial_run_does_not_replace_complete_results(kernel, tmp_path):
    notebook = Notebook(kernel, "data", tmp_path)
    assert notebook.run_all() == ""
    expected = notebook.read_outputs()
    assert_error_line(notebook.run_cells(CHAPTER, FINISH), "This run has 0 results")
    assert_error_line(
        notebook.run_cells("auc = run.estimate("), "no result for model 'central_mean'"
    )
    for cell in notebook.cells[2:]:
        if "run.record" not in cell:
            assert len(notebook.execute_code(cell).splitlines()) <= 1, cell
    assert_error_line(notebook.run_cells("brightness = ", FINISH), "This run has 1 results")

    notebook.set_parameters(seed=1)  # `split` is still the one of seed 0.
    error = notebook.run_cells(PARAMETERS, CHAPTER, "brightness = ", FINISH)
    assert_error_line(error, "This run has 1 results")
    assert notebook.read_outputs() == expected


def test_results_are_not_written_under_other_parameters(kernel, tmp_path):
    notebook = Notebook(kernel, "data", tmp_path)
    assert notebook.run_all() == ""
    expected = notebook.read_outputs()
    notebook.set_parameters(seed=1)
    error = notebook.run_cells(PARAMETERS, "patches.split(", FINISH)
    assert_error_line(error, "seed has changed from 0 to 1")
    assert_error_line(notebook.execute_code("run.save(counts, 'extra')"), "seed has changed")
    assert notebook.read_outputs() == expected
    assert notebook.run_all() == ""
    assert notebook.read_stored_parameters()["seed"] == 1


def test_reader_variables_are_not_parameters(kernel, tmp_path):
    notebook = Notebook(kernel, "data", tmp_path)
    assert notebook.run_cells(PARAMETERS, CHAPTER) == ""
    assert notebook.execute_code("import torch; out = nodules = torch.ones(2); seed2 = 5") == ""
    assert notebook.run_cells("patches.split(", "brightness = ", FINISH) == ""
    assert notebook.execute_code("assert out.tolist() == [1, 1]") == ""
    assert notebook.read_stored_parameters()["nodules"] == "phantoms"
    assert "central_mean" in (tmp_path / "results" / "data.csv").read_text()

    notebook.set_parameters(seed=1)
    assert notebook.run_cells(PARAMETERS, CHAPTER) == ""
    assert notebook.execute_code("assert seed2 == 5 and len(split.test)") == ""


def test_review_patches_keep_their_provenance_after_scan_changes(kernel, tmp_path):
    notebook = Notebook(kernel, "your_scan", tmp_path)
    assert notebook.run_all() == ""
    expected = notebook.read_outputs()
    notebook.set_parameters(scan=str(write_volume(make_phantom_chest(1)[0], tmp_path / "b.nii")))
    assert notebook.run_cells(PARAMETERS, "lungbook.Review(") == ""
    assert notebook.execute_code("assert to_review.origin.synthetic") == ""
    assert_error_line(notebook.run_cells(FINISH), "scan has changed")
    assert notebook.read_outputs() == expected

    assert notebook.run_all() == ""  # Without annotations, it has fewer results.
    notebook.set_parameters(scan="")
    assert notebook.run_cells(PARAMETERS, "lungbook.Review(") == ""
    assert notebook.execute_code("assert not to_review.origin.synthetic") == ""


def test_rerun_cell_keeps_its_dataset(kernel, tmp_path):
    notebook = Notebook(kernel, "radiologists", tmp_path)
    assert notebook.run_all() == notebook.run_cells('"mismatch_rate", rate', FINISH) == ""
    results = pd.read_csv(tmp_path / "results" / "radiologists.csv")
    assert set(results.query("condition == 'simulated reader'")["dataset"]) == {"phantoms"}
    assert set(results.query("model == 'radiologists'")["dataset"]) == {"LIDC-IDRI"}
    assert "several datasets" in notebook.execute_code("run.record('a', 'b', Estimate(1))")


def test_misspelt_profile_is_refused_before_and_after_a_run(kernel, tmp_path):
    notebook = Notebook(kernel, "comparison", tmp_path)
    correct = notebook.cells[0]
    for _ in range(2):
        assert notebook.execute_code(correct.replace("profile =", "profle =")) == ""
        assert_error_line(notebook.run_cells(IMPORTS, CHAPTER), "'profle'. Did you mean 'profile'?")
        assert notebook.execute_code("del profle") == notebook.run_cells(PARAMETERS, CHAPTER) == ""


def test_rerunning_unchanged_parameters_cell_is_accepted(kernel, tmp_path):
    notebook = Notebook(kernel, "comparison", tmp_path)
    notebook.set_parameters(air_hu=-200, ladder="false")
    assert notebook.run_cells(PARAMETERS, IMPORTS, CHAPTER, PARAMETERS, FINISH) == ""
    stored = notebook.read_stored_parameters()
    assert (stored["air_hu"], stored["ladder"]) == (-200, False)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"nodules": None}, "InputError: The parameter nodules must be text, got None."),
        ({"scan": 7}, "InputError: The parameter scan must be text, got 7."),
        ({"seed": -1}, "InputError: The parameter seed must be an integer in [0, 2**31), got -1."),
        ({"nodule": "mine"}, "InputError: Unknown parameter 'nodule'. Did you mean 'nodules'?"),
        ({"out": __file__}, __file__),
        ({"out": "x" * 300}, "WriteError: Cannot write xxx"),
    ],
)
def test_invalid_parameter_gives_one_line_at_the_start(kernel, tmp_path, values, expected):
    notebook = Notebook(kernel, "your_scan", tmp_path)
    notebook.set_parameters(**values)
    assert_error_line(notebook.run_cells(PARAMETERS, CHAPTER), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Symbolic links need a privilege.")
def test_out_that_cannot_be_created_gives_one_line_at_the_start(kernel, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "link")
    notebook = Notebook(kernel, "data", tmp_path / "link" / "out")
    assert_error_line(notebook.run_cells(PARAMETERS, CHAPTER), f"Cannot write {notebook.out}")


def test_notebook_applies_converted_parameters_and_float32(kernel, tmp_path):
    notebook = Notebook(kernel, "your_scan", tmp_path)
    notebook.set_parameters(seed="1", leave_out="false", float32="true", colour="red")
    assert notebook.run_cells(PARAMETERS, CHAPTER) == ""
    assert notebook.execute_code("assert (seed, leave_out, colour) == (1, False, 'red')") == ""
    assert notebook.execute_code("assert os.environ.pop('LUNGBOOK_FLOAT32') == '1'") == ""


def test_plain_papermill_refuses_misspelt_parameter(tmp_path):
    values = {"profile": "smoke", "out": str(tmp_path), "fold": 2}
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'folds'"):
        papermill.execute_notebook(execution.get_notebook_path("comparison"), None, values)
