"""Patches that are not in HU, in a patch set and in arrays."""

import numpy as np
import pandas as pd
import pytest

import lungbook
from lungbook import InputError, from_arrays, load_nodules
from lungbook.ct.hounsfield import to_8_bit

COUNT = 60
PATIENTS, LABELS = np.arange(COUNT) // 4, np.arange(COUNT) % 2
RESCALINGS = {
    "plus 1024": lambda hu: hu + 1024,
    "plus 1000": lambda hu: hu + 1000,
    "minus 1024": lambda hu: hu - 1024,
    "8-bit": to_8_bit,
    "16-bit": lambda hu: to_8_bit(hu) * 257.0,
    "unit range": lambda hu: to_8_bit(hu) / 255,
    "z-score": lambda hu: (hu - hu.mean()) / hu.std(),
}
SUBSETS = {
    "one patch": (np.arange(COUNT) == 7, "7"),
    "two patients": (np.isin(PATIENTS, [1, 9]), "4-7, 36-39"),
    "one class": (LABELS == 1, ", ".join(map(str, range(1, COUNT, 2)))),
}


def make_patches(background=-850, centre=30, count=COUNT):
    """Synthetic patches with a square at the centre; by default, a nodule in the lung."""
    hu = np.full((count, 20, 20), float(background))
    hu[:, 7:13, 7:13] = centre
    return hu + np.random.default_rng(count).normal(0, 25, hu.shape)


def load_directory(directory, hu, labels=LABELS, patients=PATIENTS):
    np.savez(directory / "patches.npz", hu=hu)
    pd.DataFrame({"patient": patients, "label": labels}).to_csv(directory / "index.csv")
    return load_nodules(directory)


@pytest.mark.parametrize("subset", SUBSETS)
@pytest.mark.parametrize("rescaling", RESCALINGS)
def test_mixed_scales_are_rejected_with_their_rows(tmp_path, rescaling, subset):
    hu, (mask, rows) = make_patches(), SUBSETS[subset]
    hu[mask] = RESCALINGS[rescaling](hu[mask])
    message = rf"{mask.sum()} of 60 patches are not in HU \(data rows {rows}\)"
    with pytest.raises(InputError, match=message):
        load_directory(tmp_path, hu)
    with pytest.raises(InputError, match=message):
        from_arrays(hu, LABELS, PATIENTS)


@pytest.mark.parametrize("padding", [-2000, -3024])
def test_padding_does_not_hide_an_offset(tmp_path, padding):
    hu = make_patches() + 1024
    hu[5, :2, :2] = padding
    with pytest.raises(InputError, match=r"data rows 0-59\).* offset of 1024"):
        load_directory(tmp_path, hu)
    arrays = from_arrays(hu, LABELS, PATIENTS)  # A recipe with no Window may take these.
    with pytest.raises(InputError, match="data rows 0-59"):
        lungbook.fit(lungbook.recipe("compact_2d", arrays, "smoke"), arrays)


def test_one_offset_patient_is_found_among_mediastinal_patches(tmp_path):
    hu = make_patches()
    hu[20:] = make_patches(40, 250, 40)
    hu[4:8] += 1024
    with pytest.raises(InputError, match=r"data rows 4-7\)"):
        load_directory(tmp_path, hu)


@pytest.mark.parametrize("count", [1, 4, 30])
@pytest.mark.parametrize(
    ("background", "centre"),
    [(40, 1000), (40, 300), (-100, 40), (350, 350), (700, 1200), (1000, 1000), (-2000, -850)],
    ids=["calcification", "vessel", "lymph node", "contrast", "bone", "cortex", "padding"],
)
def test_correct_patches_with_no_lung_are_accepted(tmp_path, background, centre, count):
    hu = make_patches()
    hu[:count] = make_patches(background, centre, count).clip(-2000)
    np.testing.assert_allclose(load_directory(tmp_path, hu).hu, hu, atol=1e-3)
    np.testing.assert_allclose(from_arrays(hu, LABELS, PATIENTS).hu, hu, atol=1e-3)


def test_set_of_mediastinal_patches_is_accepted(tmp_path):
    hu = make_patches(-100, 40)
    np.testing.assert_allclose(load_directory(tmp_path, hu).hu, hu, atol=1e-3)
