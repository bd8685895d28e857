"""Saliency maps from Captum. They are slow, and a notebook's own functions are not cached."""

import numpy as np
import torch
from captum.attr import IntegratedGradients, LayerGradCam, Occlusion
from torch import Tensor, nn

from lungbook.interpretability.receptive_fields import Layer
from lungbook.utils.cache import cached

BASELINE_INTENSITY = 0.12
"""The value of occluded and padded pixels: that of lung, on the windowed scale."""


@cached
def compute_saliency(network: nn.Sequential, layer: str, images: Tensor) -> dict[str, np.ndarray]:
    """Attribute the first logit to the input pixels, by three methods.

    Args:
        network: A CPU network. It is put in evaluation mode.
        layer: The name of the convolutional layer for Grad-CAM.
        images: Windowed patches with equal sides, shape (n, 1, [z,] y, x).

    Returns:
        Maps of shape (n, [z,] y, x) under `grad_cam`, `occlusion` and `integrated_gradients`.
    """
    network.eval()
    dims, size = images.ndim - 2, images.shape[-1]
    # With the 2D settings, a 3D patch of side 32 would need 2,744 forward passes.
    window, stride = {2: ((1, 6, 6), 2), 3: ((1, 8, 8, 8), 4)}[dims]
    grad_cam, upsampled = LayerGradCam(network, network.get_submodule(layer)), []
    occlusion, gradients = [], []
    for batch in images.split(8 if dims == 3 else 64):
        coarse = grad_cam.attribute(batch, 0, relu_attributions=True).detach()
        upsampled.append(Layer.from_network(network, layer, batch).upsample_maps(coarse, size))
        occlusion.append(Occlusion(network).attribute(batch, window, stride, BASELINE_INTENSITY, 0))
        options = {"n_steps": 24, "internal_batch_size": 2 * len(batch)}
        integrated = IntegratedGradients(network).attribute(batch, BASELINE_INTENSITY, 0, **options)
        gradients.append(integrated.detach())
    maps = {"grad_cam": upsampled, "occlusion": occlusion, "integrated_gradients": gradients}
    return {name: torch.cat(parts)[:, 0].numpy() for name, parts in maps.items()}
