"""Lung segmentation, its warnings, external masks and candidates, on a phantom."""

import numpy as np
import pytest
import SimpleITK as sitk
from conftest import write_volume
from scipy import ndimage
from skimage.feature import peak_local_max
from small_chest import limit_candidates

from lungbook import InputError
from lungbook.ct.candidates import MIN_PEAK_RESPONSE, POSITION_COLUMNS, find_local_maxima
from lungbook.ct.lungs import morphology
from lungbook.ct.lungs.mask import Lungs, find_lungs, read_lungs
from lungbook.ct.resample import resample_mask
from lungbook.ct.scan import Scan
from lungbook.datasets.synthetic import chest
from lungbook.datasets.synthetic.emphysema import EMPHYSEMA_SUBTYPES, SyntheticChest
from lungbook.screening.detection import detect_candidates, detect_findings
from lungbook.screening.networks import Networks

# The phantom's voxels in LPS millimetres. Its lungs are ellipsoids about x = -58 and x = 58.
Z, Y, X = np.ogrid[-100:100:2, -100:100, -130:130]
LUNG = ((np.abs(X) - 58) / 42) ** 2 + ((Y + 5) / 58) ** 2 + ((Z - 5) / 78) ** 2 < 1
BODY = (X / 120) ** 2 + ((Y + 5) / 80) ** 2 + 0 * Z < 1
UNIT_NOISE = np.random.default_rng(0).standard_normal(LUNG.shape).astype("f4")
APICES = np.array([[-58.0, -5, 76], [58, -5, 76]])


@pytest.fixture(scope="module")
def phantom():
    return chest.make_phantom_chest()


@pytest.fixture(scope="module")
def scan(phantom):
    return phantom[0]


@pytest.fixture(scope="module")
def scan_without_nodules(phantom):
    scan, nodules = phantom
    spheres = [make_sphere(row[:3], row[3] + 4) for row in nodules.to_numpy()]
    return fill_region(scan, LUNG & np.any(spheres, 0), -840)


@pytest.fixture(scope="module")
def reference_lungs(scan):
    return find_lungs(scan)


def fill_region(scan, region, hu, noise=15):
    return Scan(np.where(region, hu + noise * UNIT_NOISE, scan.hu), scan.affine)


def crop_scan(scan, z=(0, None), y=(0, None), x=(0, None)):
    affine = scan.affine.copy()
    affine[:3, 3] = scan.voxel_to_world(np.array([z[0], y[0], x[0]]))
    return Scan(scan.hu[slice(*z), slice(*y), slice(*x)], affine)


def make_sphere(centre, diameter):
    x, y, z = centre
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < (diameter / 2) ** 2


def compute_coverage(scan, lungs, region):
    return lungs.contains(scan.voxel_to_world(np.argwhere(region)[::7])).mean()


@pytest.fixture(scope="module")
def networks():
    return Networks.load_shipped()


def test_normal_chest_has_no_notes(reference_lungs):
    assert reference_lungs.notes == ()


@pytest.mark.parametrize(("number", "kind"), list(enumerate(EMPHYSEMA_SUBTYPES, 20)))
def test_synthetic_emphysema_is_inside_the_mask(number, kind):
    scan = SyntheticChest(number, kind, obvious=True).read()
    lungs = find_lungs(scan)
    assert resample_mask(scan, lungs.grid, lungs.mask)[scan.disease].mean() > 0.98
    assert not lungs.contains(scan.voxel_to_world(np.array([[40, 74, 80]]))).any()  # The trachea.
    assert lungs.notes == ()


@pytest.mark.parametrize(
    ("centre", "diameter"),
    [((62, -20, 10), 22), ((-60, 0, 0), 30), ((92, -5, 5), 26), ((60, -5, 5), 50)],
    ids=["free", "largest free", "on the wall", "free mass"],
)
def test_large_nodule_is_top_finding_with_correct_centre_and_diameter(
    scan_without_nodules, networks, centre, diameter, monkeypatch
):
    limit_candidates(monkeypatch)
    scan = fill_region(scan_without_nodules, make_sphere(centre, diameter), 30)
    best = detect_findings(scan, find_lungs(scan), networks).likely.iloc[0]
    assert list(best[POSITION_COLUMNS]) == pytest.approx(centre, abs=1.5)
    assert best["diameter_mm"] == pytest.approx(diameter, rel=0.1)


@pytest.mark.parametrize(
    ("outside", "padding"),
    [
        (np.hypot(X - 10, Y + 15) > 62, -1000),
        (np.hypot(X, Y) > 70, 0),
        (np.maximum(np.abs(X - 55), np.abs(Y)) > 45, -1000),
    ],
    ids=["round", "round in water", "square on one lung"],
)
def test_narrow_field_of_view_keeps_visible_lung_and_warns(scan, outside, padding):
    padded = fill_region(scan, outside, padding, noise=0)
    lungs = find_lungs(padded)
    assert compute_coverage(padded, lungs, LUNG & ~outside) > 0.93
    assert compute_coverage(padded, lungs, LUNG & outside) < 0.05
    assert "cut by the edge of the field of view" in lungs.notes[0]


def test_cardiac_scan_reports_truncation_on_every_side(scan):
    vessels = (X % 12 < 3) & (Y % 12 < 3) & ((Z + X) % 20 < 4)  # The phantom has few vessels.
    lungs = find_lungs(
        crop_scan(fill_region(scan, LUNG & vessels, 0), (30, 75), (50, 145), (65, 195))
    )
    assert lungs.contains(np.array([[-55.0, -5, 5], [55, -5, 5]])).all()
    [note] = lungs.notes
    assert all(edge in note for edge in ("field of view", "top", "bottom"))


@pytest.mark.parametrize(
    "leak",
    [
        (np.abs(Z - 50) < 2) & (np.abs(np.abs(X) - 58) < 3) & (Y < 0),
        (np.abs(Z - 40) < 20) & (np.abs(np.abs(X) - 58) < 4) & (Y < 0),
        (np.hypot(X - 58, Z) < 8) & (Y < 0),
        (np.hypot(X, Z - 70) < 7) & (Y < -15),
    ],
    ids=["one slice", "many slices", "drain", "tracheostomy"],
)
def test_leak_to_ambient_air_does_not_change_mask(scan, reference_lungs, leak):
    lungs = find_lungs(fill_region(scan, leak & ~LUNG, -1000))
    assert lungs.mask[reference_lungs.mask].mean() > 0.995
    assert lungs.litres == pytest.approx(reference_lungs.litres, rel=0.02)
    assert lungs.notes == ()


@pytest.mark.parametrize("apex_hu", [-840, -990])
def test_apex_above_scar_is_lung(scan, apex_hu):
    scan = fill_region(fill_region(scan, LUNG & (Z > 60), apex_hu), LUNG & (np.abs(Z - 60) < 4), 30)
    assert find_lungs(scan).contains(APICES).all()


@pytest.mark.parametrize("padding", [0, -500, 1000])
def test_padding_value_does_not_change_mask(scan, reference_lungs, padding):
    scan = fill_region(scan, ~BODY & (Y > 40) & (scan.hu < -500), -900)  # A mattress.
    lungs = find_lungs(fill_region(scan, np.hypot(X / 128, Y / 98) > 1, padding, noise=0))
    assert lungs.litres == pytest.approx(reference_lungs.litres, rel=0.01)
    assert lungs.notes == ()


def test_lungs_with_air_density_are_segmented(scan, reference_lungs):
    lungs = find_lungs(fill_region(scan, LUNG & (scan.hu < -700), -975))
    assert lungs.litres == pytest.approx(reference_lungs.litres, rel=0.03)


@pytest.mark.parametrize("axes", [(), (0,), (1, 2)], ids=["supine", "upside down", "prone"])
def test_subdiaphragmatic_gas_is_not_lung(scan, axes):
    scan = fill_region(scan, LUNG & (np.abs(X) > 100 - Z / 2), 30)  # Real lungs narrow upwards.
    gas = make_sphere((58, -5, -85), 60) & ~ndimage.binary_dilation(LUNG, iterations=3)
    flipped = Scan(np.flip(fill_region(scan, gas, -1000).hu, axes), scan.affine)
    lungs = find_lungs(flipped)
    assert compute_coverage(flipped, lungs, np.flip(gas, axes)) < 0.05
    assert compute_coverage(flipped, lungs, np.flip(LUNG & (scan.hu < -500), axes)) > 0.99


@pytest.mark.parametrize(
    ("centre", "diameter"),
    [((96, -5, 5), 50), ((-34, -5, 5), 50), ((58, -5, 5), 44)],
    ids=["wall", "hilum", "free"],
)
def test_mass_note_gives_its_position(scan, centre, diameter):
    [note] = find_lungs(fill_region(scan, make_sphere(centre, diameter), 30)).notes
    assert "mass" in note
    position = [float(part.split()[0].strip(",")) for part in note.split("= ")[1:]]
    assert np.linalg.norm(np.subtract(position, centre)) < diameter / 2


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (X > 0, "only one lung"),
        ((X > 0) & (Z > -22), "left lung is only"),
        (Z > 40, "cut off inside the scan"),
        (Y > 10, "cut off inside the scan"),
    ],
)
def test_incomplete_mask_gets_note(scan, reference_lungs, removed, message):
    removed = resample_mask(reference_lungs.grid, scan, np.broadcast_to(removed, scan.hu.shape))
    assert message in " ".join(Lungs(reference_lungs.grid, reference_lungs.mask & ~removed).notes)


def test_lung_ending_abruptly_at_tissue_gets_note(scan):
    assert "cut off inside" in " ".join(find_lungs(fill_region(scan, BODY & (Z > 40), 30)).notes)


@pytest.mark.parametrize("scale", [0.8, 1.9])
def test_implausible_volume_gets_note(scan, scale):
    lungs = find_lungs(Scan(scan.hu, scan.affine @ np.diag([scale, scale, scale, 1])))
    assert f"holds {lungs.litres:.1f} l" in " ".join(lungs.notes)


@pytest.mark.parametrize(
    ("name", "orientation"), [("a.nii.gz", "RAS"), ("a.mha", "IRP"), ("a.nrrd", "LPS")]
)
def test_external_mask_is_resampled_by_its_geometry(scan, tmp_path, name, orientation):
    labels = LUNG * (1 + (X > 0) + 2 * (Z > 20))
    labels[(np.hypot(X, Y + 15) < 7) & (Z > 35)] = 5  # The trachea.
    part = crop_scan(Scan(labels, scan.affine), (10, None), (20, 170), (20, 240))
    coarse = Scan(part.hu[:, ::2, ::3], part.affine @ np.diag([3, 2, 1, 1]))
    lungs = read_lungs(write_volume(coarse, tmp_path / name, orientation), scan)
    assert lungs.litres == pytest.approx(LUNG.sum() * 2 / 1e6, rel=0.03)
    assert compute_coverage(scan, lungs, LUNG) > 0.96
    assert not lungs.contains(np.array([[0.0, -15, 70]])).any()
    assert lungs.notes == ()


def test_nodules_outside_external_mask_are_candidates(scan, networks, tmp_path):
    centres = [(60, -10, 10), (-60, -55, 5), (99, -5, -10)]
    for centre, diameter in zip(centres, (28, 24, 8), strict=True):
        scan = fill_region(scan, make_sphere(centre, diameter), 30)
    air = Scan(LUNG & (scan.hu < -500), scan.affine)
    lungs = read_lungs(write_volume(air, tmp_path / "air.nii"), scan)
    candidates = detect_candidates(scan, lungs, networks.detector)[POSITION_COLUMNS].to_numpy()[:10]
    assert np.linalg.norm(candidates[:, None] - centres, axis=2).min(0).max() < 4


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (0 * LUNG, "empty"),
        (LUNG * (X + 130), "not a lung mask"),
        (np.roll(LUNG, 30, 1), "solid tissue"),
        (BODY & ~LUNG, "solid tissue"),
        (~BODY & (Y < -50), "empty air"),
        (make_sphere((58, -5, 5), 20), "covers 0.00 l"),
    ],
    ids=["empty", "an image", "shifted", "the body", "the room", "a nodule"],
)
def test_mismatched_mask_is_rejected(scan, tmp_path, voxels, message):
    scan = fill_region(scan, ~BODY & (Y < 0), -1000)
    path = write_volume(Scan(voxels, scan.affine), tmp_path / "mask.mha")
    with pytest.raises(InputError, match=rf"mask\.mha .*{message}"):
        read_lungs(path, scan)


def test_unreadable_mask_is_rejected(scan, tmp_path):
    sitk.WriteImage(sitk.Image(8, 8, sitk.sitkUInt8), tmp_path / "flat.nrrd")
    (tmp_path / "text.nii").write_text("no image")
    for name, message in ("flat.nrrd", "shape"), ("text.nii", "damaged"), ("no.nii", "not exist"):
        with pytest.raises(InputError, match=message):
            read_lungs(tmp_path / name, scan)


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz", "cut.mha", "cut.nrrd"])
def test_truncated_mask_file_is_rejected(scan, tmp_path, name):
    path = write_volume(Scan(LUNG, scan.affine), tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="cut off"):
        read_lungs(path, scan)


@pytest.mark.parametrize("radius", [0, 1, 2.3, 11])
def test_dilate_mask_matches_distance_transform(radius):
    mask = np.random.default_rng(0).random((17, 30, 9)).T < 0.001
    expected = ndimage.distance_transform_edt(~mask) <= radius
    assert np.array_equal(morphology.dilate_mask(mask, radius), expected)


def test_local_maxima_match_scikit_image():
    response = np.random.default_rng(0).normal(0, 20, (12, 15, 18))
    expected = sorted(peak_local_max(response, threshold_abs=MIN_PEAK_RESPONSE).tolist())
    assert expected
    assert find_local_maxima(response, MIN_PEAK_RESPONSE).tolist() == expected
