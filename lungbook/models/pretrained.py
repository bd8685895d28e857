"""The first three stages of an ImageNet-pretrained ResNet-18, for 2D patches."""

from pathlib import Path

from monai.networks.nets import ResNet
from safetensors.torch import load_file
from torch import Tensor, nn


class PretrainedResNet(nn.Module):
    """A ResNet-18 without its last stage, whose feature maps would have a side of only 2.

    Args:
        weights: The file from `fetch_imagenet_weights`, or None for random initialisation.
        outputs: Number of logits.
    """

    def __init__(self, weights: Path | None, outputs: int = 1) -> None:
        super().__init__()
        widths = [64, 128, 256, 512]
        self.features = ResNet(
            block="basic",
            layers=[2, 2, 2, 2],
            block_inplanes=widths,
            spatial_dims=2,
            n_input_channels=1,
            conv1_t_stride=2,
            feed_forward=False,
            bias_downsample=False,
        )
        self.features.layer4 = nn.Sequential()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(widths[2], outputs))
        if weights:
            state = load_file(weights)
            # Summing the RGB filters is equivalent to repeating a grey image in three channels.
            state["conv1.weight"] = state["conv1.weight"].sum(1, keepdim=True)
            self.features.load_state_dict(
                {name: state[name] for name in self.features.state_dict()}
            )

    def forward(self, image: Tensor) -> Tensor:
        """Classify a batch.

        Args:
            image: Patches windowed to [0, 1], shape (n, 1, y, x).

        Returns:
            Logits of shape (n, outputs).
        """
        return self.head(self.features((image - 0.3) * 3))
