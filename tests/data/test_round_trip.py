"""`write_patch_set`, then `load_nodules`; and a patch set's `repr`."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import make_discs

from lungbook import InputError, PatchSet, from_arrays, load_nodules, write_patch_set
from lungbook.data.origin import Origin
from lungbook.data.padded_boxes import as_padded_boxes

LABELS = {
    "labelled": np.arange(12) % 2,
    "unlabelled": np.full(12, -1),
    "partly labelled": np.arange(12) % 3 - 1,
    "positive or unlabelled": np.arange(12) % 2 * 2 - 1,
    "twelve classes": np.arange(12),
}


def make_cubes(**columns):
    discs = make_discs(3, dims=3)
    hu = discs.hu + np.float32(0.1)
    index = discs.index.assign(x=np.pi * discs.rows, **columns)
    return PatchSet.of(hu, index, Origin("cubes", synthetic=True), hu > -400)


def assert_round_trip(patches, directory):
    write_patch_set(patches, directory)
    loaded = load_nodules(directory, labelled=bool((patches.label >= 0).all()))
    for name in ("hu", "mask", "spacing", "label", "patient"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(patches, name))
    assert loaded.index["x"].tolist() == patches.index["x"].tolist()
    assert loaded.origin == patches.origin
    return loaded


@pytest.mark.parametrize(
    ("plane", "expected"),
    [
        ("", [2.5, 0.7, 0.7]),
        ("axial", [0.7, 0.7]),
        ("coronal", [2.5, 0.7]),
        ("sagittal", [2.5, 0.7]),
    ],
)
def test_spacing_survives_in_every_plane(tmp_path, plane, expected):
    cubes = make_cubes(spacing_xy=0.7, spacing_z=2.5)
    loaded = assert_round_trip(cubes.plane(plane) if plane else cubes, tmp_path / "first")
    assert loaded.spacing[0] == pytest.approx(expected)
    assert_round_trip(loaded[::-2], tmp_path / "second")


def test_rescaled_spacing_survives(tmp_path):
    boxes = as_padded_boxes(make_cubes(spacing_xy=0.7, spacing_z=2.5))
    assert not np.isclose(assert_round_trip(boxes, tmp_path).spacing[:, 0], 2.5).any()


@pytest.mark.parametrize("columns", [{}, {"split": "train"}])
@pytest.mark.parametrize("labels", LABELS)
def test_labels_survive(tmp_path, labels, columns):
    assert_round_trip(make_cubes(**columns).with_labels(LABELS[labels]), tmp_path)


@pytest.mark.parametrize("labels", ["unlabelled", "partly labelled", "positive or unlabelled"])
def test_stored_label_of_minus_one_is_unlabelled(tmp_path, labels):
    """These are the files that release 0.7.0 wrote."""
    np.savez_compressed(tmp_path / "patches.npz", hu=make_discs(3).hu)
    index = pd.DataFrame({"patient": range(12), "label": LABELS[labels]})
    index.to_csv(tmp_path / "index.csv", index=False)
    metadata = {"format": 1, "name": "x", "synthetic": False, "credit": "", "classes": ["a", "b"]}
    (tmp_path / "about.json").write_text(json.dumps(metadata))
    assert list(load_nodules(tmp_path, labelled=False).label) == list(LABELS[labels])


def test_classes_coded_as_plus_and_minus_one_are_rejected(tmp_path):
    np.savez(tmp_path / "patches.npz", hu=make_discs(1, 2).hu)
    (tmp_path / "index.csv").write_text("patient,label\na,-1\nb,1\n")
    with pytest.raises(InputError, match="label is '-1'"):
        load_nodules(tmp_path, labelled=False)


def test_shape_that_cannot_be_loaded_is_not_written(tmp_path):
    with pytest.raises(InputError, match="sides of 8 to 256"):
        write_patch_set(from_arrays(make_discs().hu[:, :4]), tmp_path / "set")
    assert not (tmp_path / "set").exists()


def test_repr_gives_count_shape_patients_and_labels():
    patches = make_cubes().with_labels([-1] * 2 + [0] * 7 + [1] * 3)
    assert repr(patches) == (
        "<PatchSet: 12 cases of shape (16, 16, 16), 3 patients, 2 unlabelled, 7 non-nodule, "
        "3 nodule (synthetic)>"
    )
    assert repr(patches[:0]) == "<PatchSet: 0 cases of shape (16, 16, 16), 0 patients (synthetic)>"
