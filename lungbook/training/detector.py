"""Inference with a trained candidate detector."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from lungbook.augment import Window
from lungbook.ct.candidates import POSITION_COLUMNS, apply_nms, find_local_maxima
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import Scan
from lungbook.models.detector import STRIDE, CandidateNet
from lungbook.training.lineage import summarise_network, summarise_training
from lungbook.utils.hardware import Hardware

WINDOW = Window(-1000, 600)
VOXEL_MM = 1.25
CELL_MM = STRIDE * VOXEL_MM
MIN_LOGIT = -6.0
"""The minimum logit of a candidate."""
MIN_NMS_RADIUS_MM = 3.0


@dataclass(frozen=True)
class Detector:
    """A trained network that proposes nodule candidates.

    Attributes:
        network: The network, for voxels of `VOXEL_MM`.
        hardware: The device and precision.
        calibration: The slope and intercept that map its logit to the prior log-odds of a nodule,
            to which a classifier's log-odds are added.
        trained_on: A summary of the training data.
    """

    network: CandidateNet
    hardware: Hardware
    calibration: tuple[float, float] = (1.0, 0.0)
    trained_on: dict[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        training = summarise_training(self.trained_on)
        return f"<Detector: {summarise_network(self.network)}, {training}>"

    def __call__(self, scan: Scan, box: np.ndarray | None = None) -> pd.DataFrame:
        """Find the local maxima of the logit map, and apply non-maximum suppression.

        Args:
            scan: A CT scan, or a crop of one.
            box: The minimum and maximum LPS corners in mm, shape (2, 3); None for the whole scan.

        Returns:
            `x, y, z` in LPS mm, `diameter_mm` and `logit`, in decreasing order of logit.
        """
        grid = resample_scan(scan, VOXEL_MM, box)
        maps = self._predict_maps(grid.hu)
        cells = find_local_maxima(np.pad(maps[0], 1, constant_values=-np.inf), MIN_LOGIT) - 1
        predictions = maps[:, *cells.T].T
        voxels = STRIDE * (cells + predictions[:, 1:4]) + (STRIDE - 1) / 2
        table = pd.DataFrame(grid.voxel_to_world(voxels), columns=POSITION_COLUMNS)
        table = table.assign(
            diameter_mm=CELL_MM * np.exp(predictions[:, 4]), logit=predictions[:, 0]
        )
        table = table.sort_values("logit", ascending=False, kind="stable")
        radii = np.maximum(table["diameter_mm"].to_numpy() / 2, MIN_NMS_RADIUS_MM)
        selected = apply_nms(table[POSITION_COLUMNS].to_numpy(), radii, len(table))
        return table.iloc[selected].reset_index(drop=True)

    @torch.no_grad()
    def _predict_maps(self, hu: np.ndarray) -> np.ndarray:
        padded = np.pad(hu, [(0, -side % (2 * STRIDE)) for side in hu.shape], mode="edge")
        image = WINDOW.scale_intensity(torch.from_numpy(padded).to(self.hardware.device))
        with self.hardware.autocast():
            return self.network.eval()(image[None, None])[0].cpu().numpy()
