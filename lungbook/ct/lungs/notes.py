"""Quality checks of a lung mask, reported as warnings to the user."""

import numpy as np

from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.effusion import measure_fluid_thickness
from lungbook.ct.lungs.field_of_view import find_outside_fov
from lungbook.ct.lungs.landmarks import VOXEL_MM
from lungbook.ct.lungs.masses import find_masses
from lungbook.ct.lungs.morphology import dilate_mask, open_mask
from lungbook.ct.lungs.sides import find_midline_column, split_sides
from lungbook.ct.resample import get_mask_bounds, resample_mask, resample_scan
from lungbook.ct.scan import Scan

FACE_CM2 = VOXEL_MM**2 / 100
SOLID_MIN_HU = -500
ADULT_LITRES = (1.5, 10.0)
MIN_SIDE_FRACTION = 0.25
MAX_TRUNCATION_CM2 = 5.0
MAX_OPEN_BOUNDARY_CM2 = 35.0
"""The bronchi and the thin tracheal wall give a correct mask up to 12 cm² of open boundary."""
MAX_APEX_SECTION_CM2 = 25.0
MAX_BASE_SECTION_CM2 = 50.0
"""Larger than at the apex, since a diaphragm can be nearly flat."""
MASS_NOTE = "There may be a mass or collapsed lung"


def list_mask_notes(grid: Scan, mask: np.ndarray) -> tuple[str, ...]:
    """Check a lung mask for truncation, implausible volume, asymmetry, fluid and masses.

    Args:
        grid: The scan on an isotropic (z, y, x) grid.
        mask: Its lungs, on that grid.

    Returns:
        One warning per finding; empty for two complete, normal lungs.
    """
    outside_fov = find_outside_fov(grid.hu)
    truncation_notes = _describe_truncation(grid, mask, outside_fov)
    litres = mask.sum() * grid.spacing.prod() / 1e6
    notes = truncation_notes + _describe_volume(litres, is_complete=not truncation_notes)

    box = get_mask_bounds(grid, mask, 24)
    box[1, 1] = grid.get_bounds()[1, 1]  # Behind a large effusion, the ribs are far from the lung.
    coarse = resample_scan(grid, VOXEL_MM, box)
    lung, in_fov = resample_mask(coarse, grid, mask), ~resample_mask(coarse, grid, outside_fov)
    solid = in_fov & (coarse.hu > SOLID_MIN_HU)
    notes += _describe_asymmetry(lung)
    open_area_cm2 = measure_open_boundary(lung, in_fov & ~solid)
    if open_area_cm2 > MAX_OPEN_BOUNDARY_CM2 or _ends_abruptly(lung, in_fov):
        notes.append(
            "The lung mask is cut off inside the scan, where the lung seems to go on. "
            "Look at the mask before you use any result."
        )
    notes += _describe_fluid(np.where(in_fov, coarse.hu, AIR), lung)
    for voxel in find_masses(solid, lung, VOXEL_MM):
        x, y, z = coarse.voxel_to_world(voxel)
        notes.append(
            f"{MASS_NOTE}, over 30 mm thick, near x = {x:.0f}, y = {y:.0f}, z = {z:.0f} mm (LPS). "
            "The lung mask may leave it out."
        )
    return tuple(notes)


def measure_open_boundary(lung: np.ndarray, air: np.ndarray) -> float:
    """Measure the part of a mask's boundary that runs through air instead of along tissue.

    Args:
        lung: The lung mask on a grid of `VOXEL_MM`, shape (z, y, x).
        air: The voxels of lung density or less, of the same shape.

    Returns:
        The area in cm².
    """
    outside_air = open_mask(air & ~lung, 1)
    return float(np.sum(lung & air & dilate_mask(outside_air, 1)) * FACE_CM2)


def _describe_truncation(grid: Scan, mask: np.ndarray, outside_fov: np.ndarray) -> list[str]:
    air = mask & (grid.hu < SOLID_MIN_HU)
    edges = {
        "the edge of the field of view": air & dilate_mask(outside_fov, 1),
        "the top of the scan": air[-1],
        "the bottom of the scan": air[0],
    }
    face_cm2 = grid.spacing[0] ** 2 / 100
    truncating_edges = [
        edge for edge, voxels in edges.items() if voxels.sum() * face_cm2 > MAX_TRUNCATION_CM2
    ]
    if not truncating_edges:
        return []
    return [
        f"The lungs are cut by {' and by '.join(truncating_edges)}. "
        "Results cover only what is in view."
    ]


def _describe_volume(litres: float, *, is_complete: bool) -> list[str]:
    min_litres, max_litres = ADULT_LITRES
    if litres > max_litres or (is_complete and litres < min_litres):
        return [
            f"The lung mask holds {litres:.1f} l, "
            f"where an adult has {min_litres:g} to {max_litres:g} l."
        ]
    return []


def _describe_asymmetry(lung: np.ndarray) -> list[str]:
    fractions = [side.sum() / lung.sum() for side in split_sides(lung)]
    if len(fractions) == 1:
        return ["The lung mask holds only one lung."]
    if min(fractions) < MIN_SIDE_FRACTION:
        side = "right" if fractions[0] < fractions[1] else "left"
        return [f"The {side} lung is only {min(fractions):.0%} of the lung mask."]
    return []


def _describe_fluid(hu: np.ndarray, lung: np.ndarray) -> list[str]:
    column = find_midline_column(lung, hu)
    aerated, is_left = lung & (hu < SOLID_MIN_HU), np.arange(lung.shape[2]) > column
    return [
        f"There may be pleural fluid or collapsed lung behind the {side} lung, about "
        f"{thickness_mm:.0f} mm thick. The lung mask may leave it out."
        for side, columns in (("right", ~is_left), ("left", is_left))
        if (thickness_mm := measure_fluid_thickness(hu, aerated & columns, column))
    ]


def _ends_abruptly(lung: np.ndarray, in_fov: np.ndarray) -> bool:
    """Return whether a lung ends abruptly with a large cross-section, instead of tapering."""
    for side in split_sides(lung):
        for step, max_cm2 in ((1, MAX_APEX_SECTION_CM2), (-1, MAX_BASE_SECTION_CM2)):
            # If the next slice is outside the field of view, the scan is truncated, not the mask.
            section = (side[::step][:-1] & in_fov[::step][1:]).sum((1, 2)) * FACE_CM2
            next_section = side[::step][1:].sum((1, 2)) * FACE_CM2
            if np.any((section > max_cm2) & (next_section < 0.2 * section)):
                return True
    return False
