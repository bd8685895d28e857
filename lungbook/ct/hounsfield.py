"""Hounsfield units (HU), in which air is -1000 and water 0: constants, padding and windowing."""

import numpy as np

AIR = -1000
WINDOW = (-1000, 400)
"""The networks' input range in HU, which is also the range assumed for 8-bit patches."""
DISPLAY_WINDOWS = {"lung": (-1350, 150), "soft tissue": (-160, 240)}
PADDING_MAX_HU = -1500
"""Scanners pad outside the field of view with -1500, -2000, -2048 or -3024."""
UNSIGNED_PADDING_MIN = 30_000
"""Padding read as unsigned exceeds this. Metal can too, but not in the corner of a slice."""


def replace_padding(hu: np.ndarray) -> None:
    """Replace padding with air, in place. NaN counts as padding, since resampling tools write it.

    Args:
        hu: The volume in HU, shape (slice, row, column).
    """
    corner = hu[0, 0, 0]
    for plane in hu:
        if not plane.min() > PADDING_MAX_HU:
            np.copyto(plane, AIR, where=~(plane > PADDING_MAX_HU))
        if corner > UNSIGNED_PADDING_MIN:
            plane[plane == corner] = AIR


def from_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Map 8-bit pixels linearly onto `WINDOW`.

    Args:
        pixels: Integers in [0, 255], of any shape.

    Returns:
        HU as int16, of the same shape.
    """
    levels = np.linspace(*WINDOW, 256).round().astype(np.int16)
    return levels[pixels]


def to_8_bit(hu: np.ndarray, window: tuple[int, int] = WINDOW) -> np.ndarray:
    """Apply an intensity window and quantise to 8 bits.

    Args:
        hu: Values in HU, of any shape.
        window: The HU values that map to 0 and 255.

    Returns:
        uint8 pixels, of the same shape.
    """
    low, high = window
    return (np.clip((hu.astype(np.float32) - low) / (high - low), 0, 1) * 255).round().astype("u1")
