"""Download the ResNet-18 weights that were pretrained on ImageNet."""

from pathlib import Path

from lungbook.utils.download import DownloadError, download_from_hub
from lungbook.utils.files import get_home_directory

# By the timm project, under Apache 2.0. A safetensors file contains no executable code.
REPO = "timm/resnet18.a1_in1k"
REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
CHECKSUM = "sha256:80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


def fetch_imagenet_weights() -> Path:
    """Download the weights, unless they are already in the home directory.

    Returns:
        The path of the safetensors file.

    Raises:
        DownloadError: If the download fails or its checksum differs from `CHECKSUM`.
    """
    path = get_home_directory() / "downloads" / "originals" / "resnet18.safetensors"
    try:
        return download_from_hub(REPO, REVISION, "model.safetensors", path, CHECKSUM)
    except DownloadError as error:
        raise DownloadError(
            f"The ImageNet weights are missing. {error} To train a small CNN from scratch "
            "instead, pass `pretrained=False` (to a chapter, `-p pretrained false`)."
        ) from None
