"""Read older model files. A classifier of format 1 stored neither its augmentation nor its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monai.data import MetaTensor
from monai.transforms import Compose
from monai.utils import convert_to_tensor

from lungbook.augment import BatchTransform, RandPepper, RandScanner, RandTurn, Window
from lungbook.training import presets, scan_presets
from lungbook.training.losses import cross_entropy
from lungbook.training.specs import to_spec
from lungbook.training.transforms import call_transform, flatten_steps

COMPACT_NETWORKS = ("CompactNet", "CentredNet", "SliceTwin", "PretrainedResNet")
SCAN_NETWORKS = ("ConvLSTMNet", "ShuffledConvLSTMNet", "MIL", "CNN3D")
MASS_CALIBRATION = (2.0, -14.0)
"""The slope and intercept that releases up to 0.8.0 applied to any `MassFinder`'s logit."""


def upgrade_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of format 2 to a classifier's metadata of format 1.

    Args:
        metadata: The JSON of a file of format 1.

    Returns:
        A copy whose `augment` and `loss` are those of the built-in recipe with the file's name,
        network class and preprocessing. If there is no such recipe, both are None.
    """
    windows, preprocess = metadata["preprocess"], None
    if windows is not None:
        names = ["lungbook.Darkness" if "shape" in step else "lungbook.Window" for step in windows]
        steps = [{"class": n, "arguments": step} for n, step in zip(names, windows, strict=True)]
        preprocess = {"class": "monai.Compose", "arguments": {"transforms": steps}}
    augment = _identify_augmentation(metadata)
    return metadata | {
        "preprocess": preprocess,
        "augment": to_spec(augment),
        "loss": None if augment is None else to_spec(cross_entropy),
        "tracks_spacing": windows is not None,
    }


def _identify_augmentation(metadata: dict[str, Any]) -> Compose | None:
    name, windows = metadata["name"], metadata["preprocess"]
    network = (metadata["network"] or {}).get("class")
    if name in scan_presets.NAMES and network in SCAN_NETWORKS:
        shape = windows[0].get("shape") if windows and len(windows) == 1 else None
        return scan_presets.make_augmentation(shape) if shape else None
    if windows != [vars(Window())]:
        return None
    match name, network:
        case ("alexnet_2d" | "alexnet_3d", "AlexNet") | ("resnet_2d" | "resnet_3d", "ResNet50"):
            return Compose([RandTurn({2: 90, 3: 45}[metadata["dims"]]), RandPepper(0.05)])
        case ("recommended" | "compact_2d" | "compact" | "light", _) if network in COMPACT_NETWORKS:
            return presets.make_rotation_augmentation()
        case ("shipped classifier", "CentredNet"):
            rotation = RandTurn(180, tilt=20, mirror=True, zoom=0.25, shift_mm=1)
            return Compose([RandScanner(Window()), rotation])
    return None


@dataclass(frozen=True)
class IgnoreSpacing:
    """Apply a transform as in format 1: it sees 1 mm voxels, and does not change the spacing.

    Attributes:
        transform: An array or dictionary transform.
    """

    transform: Callable

    def __call__(self, image: MetaTensor) -> Any:
        """Apply the transform without the image's metadata.

        Args:
            image: Shape (channels, [z,] y, x).

        Returns:
            The transformed image as a plain tensor.
        """
        output = call_transform(self.transform, MetaTensor(image.as_tensor()))
        return convert_to_tensor(output, track_meta=False)


def ignore_spacing(preprocess: Compose) -> Compose:
    """Make preprocessing behave as in format 1.

    Args:
        preprocess: A recipe's preprocessing.

    Returns:
        The same steps, with all but lungbook's own wrapped in `IgnoreSpacing`.
    """
    steps = flatten_steps(preprocess)
    return Compose(
        [s if isinstance(s, BatchTransform | IgnoreSpacing) else IgnoreSpacing(s) for s in steps]
    )
