"""Anti-aliased geometric primitives on a voxel grid, from which the phantoms are composed.

Points and directions are (z, y, x) arrays. Lengths are in mm.
"""

import numpy as np


def sample_direction(rng: np.random.Generator) -> np.ndarray:
    """Sample a direction uniformly.

    Args:
        rng: the random number generator.

    Returns:
        A unit vector of shape (3,).
    """
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def sample_perpendicular(axis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample a direction perpendicular to `axis`.

    Args:
        axis: a non-zero vector of shape (3,).
        rng: the random number generator.

    Returns:
        A unit vector of shape (3,).
    """
    vector = np.cross(axis, sample_direction(rng))
    return vector / np.linalg.norm(vector)


class Grid:
    """A cubic grid of 1 mm voxels, centred on the origin.

    A primitive is rasterised to its occupancy: the fraction of each voxel that it fills, as a flat
    float32 array that can be reshaped to `shape`.

    Args:
        size: the number of voxels along each axis.
    """

    def __init__(self, size: int) -> None:
        self.shape = (size,) * 3
        self._points = (np.indices(self.shape).reshape(3, -1) - (size - 1) / 2).astype(np.float32)
        self._squared_norms = (self._points**2).sum(0)

    def render_sphere(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """Rasterise a sphere.

        Args:
            centre: its centre.
            radius: its radius.

        Returns:
            The occupancy.
        """
        return _compute_occupancy(float(radius) - np.sqrt(self._compute_squared_distance(centre)))

    def rasterise_spheroid(
        self, centre: np.ndarray, radius: float, axis: np.ndarray, elongation: float
    ) -> np.ndarray:
        """Rasterise a sphere that is scaled along one axis.

        Args:
            centre: its centre.
            radius: its equatorial radius.
            axis: the unit vector of its axis of symmetry.
            elongation: the scale factor along `axis`. A value below 1 flattens it.

        Returns:
            The occupancy.
        """
        correction = (1 - 1 / float(elongation) ** 2) * self._project_points(axis, centre) ** 2
        distance = np.sqrt(np.maximum(self._compute_squared_distance(centre) - correction, 0))
        return _compute_occupancy(float(radius) - distance)

    def render_tube(
        self, start: np.ndarray, end: np.ndarray, radius: float, end_radius: float | None = None
    ) -> np.ndarray:
        """Rasterise a capsule: a cylinder with hemispherical ends.

        Args:
            start: one end of its axis.
            end: the other end, which must differ from `start`.
            radius: its radius at `start`.
            end_radius: its radius at `end`. The default is `radius`.

        Returns:
            The occupancy.
        """
        length = float(np.linalg.norm(end - start))
        projection = self._project_points((end - start) / length, start)
        nearest = np.clip(projection, 0, length)
        squared = self._compute_squared_distance(start) - nearest * (2 * projection - nearest)
        taper = 0.0 if end_radius is None else float(end_radius - radius) / length
        return _compute_occupancy(float(radius) + taper * nearest - np.sqrt(np.maximum(squared, 0)))

    def rasterise_wall(self, normal: np.ndarray, distance: float, curvature: float) -> np.ndarray:
        """Rasterise the region beyond a paraboloid that curves towards the origin.

        Args:
            normal: the unit vector from the origin to the paraboloid's vertex.
            distance: the distance from the origin to the vertex.
            curvature: the curvature at the vertex, in 1/mm.

        Returns:
            The occupancy.
        """
        height = self._project_points(normal, np.zeros(3))
        sagitta = float(curvature) * (self._squared_norms - height**2) / 2
        return _compute_occupancy(height - float(distance) + sagitta)

    def _project_points(self, axis: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the dot product of `axis` with each voxel's offset from `origin`."""
        (z, y, x), points = axis.tolist(), self._points
        return z * points[0] + y * points[1] + x * points[2] - float(axis @ origin)

    def _compute_squared_distance(self, point: np.ndarray) -> np.ndarray:
        return np.maximum(self._squared_norms - 2 * self._project_points(point, point / 2), 0)


def _compute_occupancy(signed_distance: np.ndarray) -> np.ndarray:
    """Convert the signed distance to a surface, positive inside, to a ramp one voxel wide."""
    return np.clip(signed_distance + 0.5, 0, 1)
