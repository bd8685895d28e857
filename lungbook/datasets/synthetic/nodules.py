"""Synthetic nodule candidates (phantoms): the default data, generated from a seed.

Their difficulty is matched to real candidates by two untrained features. On 3D candidates from
LUNA16, the central mean HU has an AUC near 0.85, and blobness near 0.93; `NON_NODULE_SCALE` is
tuned to give about the same. Both classes can touch vessels and the chest wall, and noise, blur and
slice thickness vary by patient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.synthetic.shapes import Grid, sample_direction, sample_perpendicular
from lungbook.utils.cache import cached
from lungbook.utils.progress import track_progress

ORIGIN = Origin("phantoms", synthetic=True, credit="Drawn by lungbook from a seed.", public=True)
PATCH_SIZE = 32
NODULE_PROBABILITIES = {
    "solid": 0.44,
    "sub-pleural": 0.15,
    "cavitary": 0.04,
    "ground-glass": 0.07,
    "spiculated": 0.1,
    "vessel-attached": 0.2,
}
"""The probability of each type of nodule. That of ground glass is its prevalence in LUNA16."""
NON_NODULE_PROBABILITIES = {
    "vessel": 0.35,
    "branching": 0.35,
    "wall": 0.1,
    "scar": 0.15,
    "calcification": 0.05,
}
"""The probability of each type of non-nodule."""
TISSUES = ("lung", "nodule", "vessel", "wall", "other")
"""The tissue classes, indexed by their value in a phantom's label map."""
PATIENT_COUNTS = {"smoke": 24, "quick": 240, "paper": 740}
PATCHES_PER_PATIENT = 10
NON_NODULE_SCALE = 0.5
"""The typical size of a non-nodule, relative to a nodule."""
DUPLICATE_PROBABILITY = 0.15
"""The probability that a patch shows the previous structure again, as real detectors' do."""


@dataclass(frozen=True)
class Scanner:
    """The acquisition parameters that all patches of one patient have in common.

    Attributes:
        lung_hu: the attenuation of the lung parenchyma.
        noise_hu: the standard deviation of the noise.
        blur_mm: the standard deviation of the Gaussian point spread function.
        thickness_mm: the slice thickness, as the full width at half maximum.
    """

    lung_hu: float
    noise_hu: float
    blur_mm: float
    thickness_mm: float

    def simulate_acquisition(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Apply the blur and the slice profile, and add correlated noise.

        Args:
            hu: the noise-free volume on a 1 mm grid, of shape (z, y, x).
            rng: the random number generator.

        Returns:
            The image in HU, as int16 of the same shape.
        """
        slice_sigma = self.thickness_mm / 2.355
        blurred = gaussian_filter(hu, (np.hypot(self.blur_mm, slice_sigma), *[self.blur_mm] * 2))
        noise = gaussian_filter(rng.standard_normal(hu.shape, "f4"), (slice_sigma, 0.5, 0.5))
        return (blurred + noise * (self.noise_hu / noise.std())).round().astype(np.int16)


def _sample_scanner(rng: np.random.Generator) -> Scanner:
    ranges = (-900, -760), (15, 70), (0.4, 0.9)
    lung_hu, noise_hu, blur_mm = (rng.uniform(*limits) for limits in ranges)
    return Scanner(lung_hu, noise_hu, blur_mm, float(rng.choice([1, 1.25, 2, 2.5, 3])))


class _Scene:
    """One structure and its surroundings, rendered without noise and with a margin for shifts.

    Each key of `NODULE_PROBABILITIES` and `NON_NODULE_PROBABILITIES` has a method `_render_<kind>`.
    """

    MARGIN = 2
    grid = Grid(PATCH_SIZE + 2 * MARGIN)

    def __init__(self, kind: str, lung_hu: float, rng: np.random.Generator) -> None:
        self.rng = rng
        self.hu = np.full(self.grid.shape, lung_hu, np.float32)
        self.label_map = np.zeros(self.grid.shape, np.uint8)
        diameter = 3 + rng.lognormal(np.log(3.4), 0.8)  # The distribution of LUNA16's nodules.
        self.radius = min(diameter / 2, 8.0)
        if kind in NON_NODULE_PROBABILITIES:
            self.radius *= NON_NODULE_SCALE
        self.density = rng.uniform(-200, 80)
        self.centre = rng.uniform(-0.5, 0.5, 3)
        self.axis = sample_direction(rng)
        for _ in range(rng.integers(2, 7)):
            self._add_vessel(sample_direction(rng) * rng.uniform(5, 17), rng.uniform(0.4, 1.4))
        if kind not in ("sub-pleural", "wall") and rng.random() < 0.25:
            self._add_wall(self.radius + rng.uniform(2, 9))
        getattr(self, "_render_" + kind.replace("-", "_"))()

    def _blend_tissue(self, occupancy: np.ndarray, hu: float, tissue: str) -> None:
        occupancy = occupancy.reshape(self.grid.shape)
        self.hu += occupancy * (float(hu) - self.hu)
        self.label_map[occupancy > 0.5] = TISSUES.index(tissue)

    def _add_vessel(self, midpoint: np.ndarray, radius: float) -> None:
        offset = sample_direction(self.rng) * 30
        vessel = self.grid.render_tube(midpoint - offset, midpoint + offset, radius)
        self._blend_tissue(vessel, 30, "vessel")

    def _add_wall(self, distance: float) -> None:
        wall = self.grid.rasterise_wall(self.axis, distance, self.rng.uniform(0, 0.04))
        self._blend_tissue(wall, 30, "wall")
        rib_centre = self.axis * (distance + self.rng.uniform(7, 12))
        offset = sample_perpendicular(self.axis, self.rng) * 30
        self._blend_tissue(
            self.grid.render_tube(rib_centre - offset, rib_centre + offset, 4), 600, "wall"
        )

    def _add_branch(
        self, direction: np.ndarray, length: float, radii: tuple[float, float], tissue: str
    ) -> None:
        """Add a tube that starts at the centre, and tapers from `radii[0]` to `radii[1]`."""
        end = self.centre + direction / np.linalg.norm(direction) * length
        self._blend_tissue(self.grid.render_tube(self.centre, end, *radii), self.density, tissue)

    def _rasterise_body(self, scale: float, axis: np.ndarray, elongation: float) -> np.ndarray:
        return self.grid.rasterise_spheroid(self.centre, self.radius * scale, axis, elongation)

    def _render_solid(self) -> None:
        elongation = self.rng.uniform(0.7, 1.5)
        body = self._rasterise_body(1, sample_direction(self.rng), elongation)
        lobe_centre = self.centre + sample_direction(self.rng) * self.radius * 0.6
        lobe = self.grid.render_sphere(lobe_centre, self.radius * 0.6)
        self._blend_tissue(np.maximum(body, lobe), self.density, "nodule")

    def _render_sub_pleural(self) -> None:
        self._render_solid()
        self._add_wall(self.radius * self.rng.uniform(0.3, 1.1))

    def _render_cavitary(self) -> None:
        self.radius = max(self.radius * 1.2, 3.5)
        self._render_solid()
        cavity_centre = self.centre + sample_direction(self.rng) * self.radius * 0.25
        self._blend_tissue(
            self.grid.render_sphere(cavity_centre, self.radius * 0.5), -900, "nodule"
        )

    def _render_ground_glass(self) -> None:
        self.radius, self.density = self.radius * 1.25, self.rng.uniform(-680, -420)
        self._render_solid()

    def _render_spiculated(self) -> None:
        for _ in range(self.rng.integers(5, 10)):
            length = self.radius + self.rng.uniform(2, 6)
            self._add_branch(sample_direction(self.rng), length, (1.2, 0.1), "nodule")
        self._render_solid()

    def _render_vessel_attached(self) -> None:
        for _ in range(self.rng.integers(1, 3)):
            contact_point = self.centre + sample_direction(self.rng) * self.radius * 0.7
            self._add_vessel(contact_point, self.radius * self.rng.uniform(0.3, 0.6))
        self._render_solid()

    def _render_vessel(self) -> None:
        radius = self.radius * self.rng.uniform(0.5, 0.9)
        if self.rng.random() < 0.25:  # Motion blur makes a vessel resemble ground glass.
            radius, self.density = radius * 1.3, self.rng.uniform(-650, -400)
        self._add_branch(self.axis, 30, (radius, radius * 0.7), "vessel")
        direction = -self.axis + sample_direction(self.rng) * 0.7
        self._add_branch(direction, self.rng.uniform(6, 30), (radius, radius * 0.2), "vessel")

    def _render_branching(self) -> None:
        radius = self.radius * self.rng.uniform(0.45, 0.75)
        self._add_branch(self.axis, 30, (radius, radius), "vessel")
        for _ in range(self.rng.integers(2, 4)):
            deflection = sample_perpendicular(self.axis, self.rng) * self.rng.uniform(0.5, 1.5)
            length = self.rng.uniform(10, 30)
            self._add_branch(deflection - self.axis, length, (radius * 0.8, 0.4), "vessel")
        self._blend_tissue(
            self.grid.render_sphere(self.centre, radius * 1.25), self.density, "vessel"
        )

    def _render_wall(self) -> None:
        ridge_axis = sample_perpendicular(self.axis, self.rng)
        ridge = self._rasterise_body(1, ridge_axis, self.rng.uniform(1.8, 5))
        self._blend_tissue(ridge, self.density, "wall")
        self._add_wall(self.radius * self.rng.uniform(0, 0.7))

    def _render_scar(self) -> None:
        self.density = self.rng.uniform(-450, 40)
        scar = self._rasterise_body(1.5, self.axis, self.rng.uniform(0.2, 0.5))
        self._blend_tissue(scar, self.density, "other")
        for _ in range(self.rng.integers(2, 5)):
            direction = sample_perpendicular(self.axis, self.rng)
            self._add_branch(direction, self.rng.uniform(8, 20), (1.3, 0.3), "other")

    def _render_calcification(self) -> None:
        calcification = self._rasterise_body(0.55, self.axis, self.rng.uniform(1, 2))
        self._blend_tissue(calcification, self.rng.uniform(250, 1000), "other")


def make_phantoms(patients: int = PATIENT_COUNTS["quick"], *, seed: int = 0) -> PatchSet:
    """Generate ten nodule candidates for each synthetic patient. About half are nodules.

    Args:
        patients: the number of patients. A larger set starts with the same patches.
        seed: the random seed.

    Returns:
        Patches of shape (10 * patients, 32, 32, 32) with 1 mm voxels and nodule masks. The column
        `kind` of the index holds a key of `NODULE_PROBABILITIES` or `NON_NODULE_PROBABILITIES`.
    """
    hu, label_maps, index = _generate_phantoms(patients, seed)
    return PatchSet.of(hu, index, ORIGIN, label_maps == TISSUES.index("nodule"))


def make_phantom_masks(patients: int = PATIENT_COUNTS["quick"], *, seed: int = 0) -> np.ndarray:
    """Generate the ground-truth label maps of `make_phantoms` with the same arguments.

    Args:
        patients: the number of patients.
        seed: the random seed.

    Returns:
        Indices into `TISSUES`, as uint8 of shape (10 * patients, 32, 32, 32).
    """
    return _generate_phantoms(patients, seed)[1]


@cached
def _generate_phantoms(patients: int, seed: int) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    hu = np.empty((patients * PATCHES_PER_PATIENT, *[PATCH_SIZE] * 3), np.int16)
    label_maps, rows = np.empty(hu.shape, np.uint8), []
    for patient in track_progress(range(patients), "generating phantoms"):
        rng = np.random.default_rng([seed, patient])
        scanner, prevalence = _sample_scanner(rng), rng.beta(2, 2)
        for patch in range(PATCHES_PER_PATIENT):
            if patch == 0 or rng.random() > DUPLICATE_PROBABILITY:
                label = int(rng.random() < prevalence)
                probabilities = NODULE_PROBABILITIES if label else NON_NODULE_PROBABILITIES
                kind = str(rng.choice(list(probabilities), p=list(probabilities.values())))
                scene = _Scene(kind, scanner.lung_hu, rng)
                image = scanner.simulate_acquisition(scene.hu, rng)
            corner = _Scene.MARGIN + rng.integers(-1, 2, 3)
            crop = tuple(slice(start, start + PATCH_SIZE) for start in corner)
            row = patient * PATCHES_PER_PATIENT + patch
            hu[row], label_maps[row] = image[crop], scene.label_map[crop]
            rows.append((f"phantom-{patient:04}", label, kind, scanner.thickness_mm))
    index = pd.DataFrame(rows, columns=["patient", "label", "kind", "thickness_mm"])
    return hu, label_maps, index.assign(spacing_xy=1.0, spacing_z=1.0)


def make_spheres_and_tubes(
    shapes: Sequence[tuple[float, float]], each: int, *, seed: int = 0
) -> PatchSet:
    """Generate isolated spheres and tubes of 0 HU on a lung background.

    The tubes lie at random angles in the sagittal plane, so that a 2D network sees their length.

    Args:
        shapes: (diameter, length) pairs in mm. Equal values give a sphere, which has label 1.
        each: the number of patches of each shape.
        seed: the random seed.

    Returns:
        Patches of shape (len(shapes) * each, 32, 32, 32) with 1 mm voxels. The index has
        `diameter_mm` and `length_mm`.
    """
    rng, grid, hu, rows = np.random.default_rng(seed), Grid(PATCH_SIZE), [], []
    for diameter, length in shapes:
        for number in range(each):
            angle, scanner = rng.uniform(0, np.pi), _sample_scanner(rng)
            end = np.array([np.cos(angle), np.sin(angle), 0]) * max(length - diameter, 1e-3) / 2
            occupancy = grid.render_tube(-end, end, diameter / 2).reshape(grid.shape)
            hu.append(scanner.simulate_acquisition(scanner.lung_hu * (1 - occupancy), rng))
            rows.append((str(number), int(length == diameter), diameter, length))
    index = pd.DataFrame(rows, columns=["patient", "label", "diameter_mm", "length_mm"])
    origin = replace(ORIGIN, name="spheres and tubes")
    return PatchSet.of(np.stack(hu), index.assign(spacing_xy=1.0, spacing_z=1.0), origin)
