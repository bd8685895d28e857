"""A synthetic chest with the landmarks that phantoms lack: spine, ribs, heart, aorta and liver."""

import numpy as np

from lungbook.ct.scan import Scan


class SyntheticThorax:
    """`z`, `y` and `x` are the voxels' LPS coordinates in mm; the other arrays are masks."""

    def __init__(self, pixel_mm):
        self.z, self.y, self.x = z, y, x = np.ogrid[
            -160:150:4, -130:130:pixel_mm, -165:165:pixel_mm
        ]
        self.affine = np.diag([pixel_mm, pixel_mm, 4, 1.0])
        self.affine[:3, 3] = -165, -130, -160
        self.voxel_litres = 4 * pixel_mm**2 / 1e6

        taper = np.sqrt(np.clip(1 - (z.clip(-20) + 20) ** 2 / 150**2, 0.01, 1))
        self.radius = np.hypot(x / (130 * taper), y / (90 * np.sqrt(taper)))
        below_diaphragm = z < -60 - 0.3 * y - 0.009 * ((np.abs(x) - 50) ** 2 + (y + 10) ** 2)
        self.heart = self.make_ellipsoid((20, -30, -30), (55, 45, 50))
        aorta = np.hypot(x - 24, y - 32) < 15
        arch = self.make_ellipsoid((20, 5, 70), (16, 40, 35))
        half_width = np.interp(y, [-60, -30, 40, 55], [5, 16, 16, 24])
        mediastinum = (np.abs(x) < half_width) | self.heart | aorta | arch
        self.lung = (self.radius < 1) & (z < 130) & ~below_diaphragm & ~mediastinum
        self.abdomen = (self.radius < 1) & below_diaphragm & (np.abs(x) > 25)
        self.stomach = self.make_ellipsoid((65, -15, -105), (35, 35, 25))

        self.unit_noise = np.random.default_rng(0).standard_normal(self.lung.shape, np.float32)
        self.hu = np.full(self.lung.shape, -1000, np.float32)
        for region, value in (
            (np.hypot(x / 155, y / 115) < 1, -90),
            (self.radius < 1.1, 40),
            ((self.radius < 1) & mediastinum, -90),
            (self.heart | aorta | arch, 40),
            (self.abdomen, np.where(x < 0, 60, 150 * np.sign(np.sin(y / 8)) - 20).clip(-100, 40)),
            (self.stomach, np.where(y < -15, -1000, 20)),
            (self.lung, -850),
            (self.lung & (x % 14 < 3) & (y % 14 < 3) & ((z + x) % 24 < 12), -100),
            ((np.abs(self.radius - 1.06) < 0.05) & (z % 28 < 12), 500),
            (np.hypot(x, y - 70) < 20, 350),
            ((np.abs(x) < 12) & (np.abs(y + 96) < 5) & (z > -50), 300),
            ((np.hypot(x + 3, y) < 8) & (z > 30), -1000),
        ):
            np.copyto(self.hu, value, where=region, casting="unsafe")

    def make_ellipsoid(self, centre, radii):
        axes = zip((self.x, self.y, self.z), centre, radii, strict=True)
        return sum(((axis - middle) / radius) ** 2 for axis, middle, radius in axes) < 1

    def make_scan(self, *insertions, noise_hu=10):
        """The scan with each (mask, HU) of `insertions` written into it, and Gaussian noise."""
        hu = self.hu.copy()
        for region, value in insertions:
            np.copyto(hu, value, where=region, casting="unsafe")
        hu += noise_hu * self.unit_noise
        return Scan(hu, self.affine)
