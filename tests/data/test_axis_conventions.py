"""Tables of points whose axes are permuted or reversed."""

import numpy as np
import pandas as pd
import pytest
from conftest import write_volume

from lungbook import InputError, load_nodules
from lungbook.ct.scan import Scan

SHAPE = (50, 120, 120)
AFFINE = np.array([[2.0, 0, 0, -119], [0, 2, 0, -119], [0, 0, 2, -49], [0, 0, 0, 1]])
SOLID = np.array([[38, 80, 14], [30, 50, 95], [20, 95, 38]])
GROUND_GLASS, PLEURAL = [35, 45, 25], [25, 70, 6]
VOXEL_COLUMNS, POSITION = ["slice", "row", "column"], ["x", "y", "z"]


@pytest.fixture(scope="module")
def scan_path(tmp_path_factory):
    """Two synthetic box-shaped lungs in soft tissue, with five nodules of 10 mm."""
    hu = np.full(SHAPE, 30.0)
    hu[:, 36:110, 6:50] = hu[:, 36:110, 70:110] = -850
    voxels = np.moveaxis(np.indices(SHAPE), 0, -1)
    for centre in [*SOLID, PLEURAL, GROUND_GLASS]:
        hu[np.linalg.norm(voxels - centre, axis=-1) <= 2.5] = -770 if centre is GROUND_GLASS else 30
    hu += np.random.default_rng(0).normal(0, 10, SHAPE)
    return write_volume(Scan(hu, AFFINE), tmp_path_factory.mktemp("scan") / "scan.nii")


def load_points(scan_path, points, columns, label=1):
    table = pd.DataFrame(points, columns=columns).assign(label=label)
    negative = pd.DataFrame([[25, 40, 40, 0]], columns=[*columns, "label"])
    path = scan_path.with_name("points.csv")
    pd.concat([table, negative]).assign(image=scan_path.name, patient="p").to_csv(path, index=False)
    return load_nodules(path, labelled=label != "")


def convert_to_positions(voxels):
    return Scan(np.empty(SHAPE), AFFINE).voxel_to_world(voxels)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (SOLID[:, [0, 2, 1]], "row and column swapped"),
        (SOLID[:, ::-1], "slice and column swapped"),
        (SOLID[:, [1, 2, 0]], "slice, row, column taken from the columns column, slice, row"),
        (SOLID * [1, -1, 1] + [0, 119, 0], "rows counted from the other end"),
        (SOLID * [-1, 1, 1] + [49, 0, 0], "slices counted from the other end"),
    ],
)
def test_voxel_convention_error_is_named(scan_path, voxels, cause, count):
    with pytest.raises(InputError, match=f"only 0 of {count} .* {count} would with {cause}\\."):
        load_points(scan_path, voxels[:count], VOXEL_COLUMNS)


def test_combined_errors_are_both_named(scan_path):
    voxels = (SOLID * [1, -1, 1] + [0, 119, 0])[:, [0, 2, 1]]
    with pytest.raises(InputError, match="row and column swapped, and then rows counted from"):
        load_points(scan_path, voxels, VOXEL_COLUMNS)


@pytest.mark.parametrize("label", [1, ""])
def test_swapped_x_and_y_are_named(scan_path, label):
    with pytest.raises(InputError, match=r"3 would with x and y swapped\."):
        load_points(scan_path, convert_to_positions(SOLID)[:, [1, 0, 2]], POSITION, label)


@pytest.mark.parametrize(
    "voxels", [SOLID, [GROUND_GLASS], [PLEURAL], [GROUND_GLASS, PLEURAL], [[38, 39, 14]]]
)
def test_correct_table_is_accepted(scan_path, voxels):
    """The last point shows nothing, and mirrors a nodule: one coincidence is no evidence."""
    expected = convert_to_positions(voxels)
    for points, columns in ((voxels, VOXEL_COLUMNS), (expected, POSITION)):
        patches = load_points(scan_path, points, columns)
        np.testing.assert_allclose(patches.index[POSITION][:-1], expected)


def test_single_nodule_outside_the_lungs_is_rejected(scan_path):
    with pytest.raises(InputError, match=r"only 0 of 1 .* row and column swapped"):
        load_points(scan_path, SOLID[:1, [0, 2, 1]], VOXEL_COLUMNS)
