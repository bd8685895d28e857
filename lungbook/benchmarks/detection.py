"""`lungbook.scan` against the network of MONAI's bundle `lung_nodule_ct_detection`."""

from pathlib import Path

import numpy as np
import torch
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from monai.networks.nets import resnet50
from torch import Tensor, nn

from lungbook.benchmarks.timing import Result, compare_throughput, measure_seconds
from lungbook.ct.io.nifti_writer import encode_nifti
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import read_scan
from lungbook.datasets.synthetic.chest import make_phantom_chest
from lungbook.screening import pipeline
from lungbook.utils import cache
from lungbook.utils.hardware import Hardware

VOXEL_MM = np.array([1.25, 0.703125, 0.703125])
"""The bundle's voxel spacing along z, y and x."""
WINDOW_SHAPES = {"cpu": (128, 128, 48), "cuda": (512, 512, 192)}
"""The bundle's window takes minutes on a CPU, so a smaller one is timed and extrapolated."""


class _FeatureExtractor(nn.Module):
    """The bundle's ResNet-50 feature pyramid. MONAI's constructor for it needs torchvision."""

    out_channels = 256

    def __init__(self) -> None:
        super().__init__()
        net = resnet50(spatial_dims=3, n_input_channels=1, conv1_t_stride=(2, 2, 1))
        self.stage1 = nn.Sequential(net.conv1, net.bn1, net.act, net.maxpool, net.layer1)
        self.stage2 = net.layer2
        self.pyramid = FeaturePyramidNetwork(3, [256, 512], self.out_channels, LastLevelMaxPool(3))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.stage1(image)
        return self.pyramid({"0": features, "1": self.stage2(features)})


def benchmark_detection(hardware: Hardware, directory: Path, path: Path | None) -> Result:
    """Compare all of `lungbook.scan` with one forward pass of RetinaNet over the same volume.

    Args:
        hardware: The baseline's device.
        directory: A directory for temporary files.
        path: A scan, or None for a synthetic one.

    Returns:
        Throughputs in scans per second.
    """
    path = path or _write_chest(directory / "chest.nii.gz")
    voxel_count = np.prod(np.ptp(read_scan(path).get_bounds(), axis=0)) / VOXEL_MM.prod()
    network = RetinaNet(3, num_classes=1, num_anchors=3, feature_extractor=_FeatureExtractor())
    network.to(hardware.device).eval()
    window = torch.rand(1, 1, *WINDOW_SHAPES[hardware.device], device=hardware.device)

    def run_baseline(_: int) -> float:
        with torch.no_grad(), hardware.autocast():  # At the precision of lungbook's detector.
            return window.numel() / voxel_count / measure_seconds(lambda: network(window))

    def run_candidate(index: int) -> float:
        with cache.disable_cache():
            return 1 / measure_seconds(lambda: pipeline.scan(path, directory / f"scan-{index}"))

    return compare_throughput(run_baseline, run_candidate, "scans", round_count=2)


def _write_chest(path: Path) -> Path:
    """Write the synthetic chest, enlarged to 250 slices of 512 x 512."""
    upsampled = resample_scan(make_phantom_chest()[0], np.array([0.794, 0.5, 0.5]))
    hu = np.full((250, 512, 512), -1000, np.int16)
    hu[:, 56:455] = upsampled.hu[:, :, 3:515]
    path.write_bytes(encode_nifti(hu, np.diag([*VOXEL_MM[::-1], 1])))
    return path
