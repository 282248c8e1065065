"""Treepedia 2's network: an image classifier with a single output, which regresses the green fraction of a photo."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.errors import OptionError
from vegseg.models.encoders import is_smp_encoder, load_pretrained_weights
from vegseg.models.layers import resize_feature_maps

_INPUT_SIZE_PX = 224


class GreenViewNetwork(nn.Module):
    """A timm model that resizes photos to 224 px and returns one logit per photo.

    Args:
        encoder: The name of a convolutional timm model.
        bands: The band names of the photos.
        pretrained: Whether to download pretrained weights.
    """

    def __init__(self, encoder: str, bands: Sequence[str], *, pretrained: bool) -> None:
        import timm

        super().__init__()
        if is_smp_encoder(encoder):
            raise OptionError(f"encoder={encoder!r} is an smp encoder. Choose a timm model, such as resnet50.")
        self.encoder: Any = timm.create_model(encoder, in_chans=len(bands), num_classes=0)
        if pretrained:
            load_pretrained_weights(
                self.encoder, encoder, bands, lambda: timm.create_model(encoder, True, num_classes=0)
            )
        feature_count: Any = self.encoder.head_hidden_size
        self.head = nn.Linear(feature_count, 1)
        nn.init.constant_(self.head.bias, -1.5)  # the green fraction of a street photo seldom exceeds 0.2

    def _extract_features(self, image: Tensor) -> Tensor:
        resized = nn.functional.interpolate(image.float(), _INPUT_SIZE_PX, mode="bilinear", antialias=True)
        return self.encoder.forward_features(resized)

    def forward(self, image: Tensor) -> Tensor:
        """Return the logit of the green fraction for each photo in the batch ``image``."""
        return self.head(self.encoder.forward_head(self._extract_features(image)))[:, 0]

    def grad_cam(self, image: Tensor) -> Tensor:
        """Return the Grad-CAM heatmap of the last stage for each photo in the batch ``image``, at the photo's size.

        Values range from 0 to 1, and are high in regions that increase the predicted green fraction.
        """
        with torch.enable_grad():
            features = self._extract_features(image).detach().requires_grad_()
            (gradients,) = torch.autograd.grad(self.head(self.encoder.forward_head(features)).sum(), features)
        if features.ndim != 4 or features.shape[1] != self.encoder.num_features:
            raise OptionError("Grad-CAM requires a convolutional encoder, such as a ResNet.")
        heatmap = (gradients.mean((2, 3), keepdim=True) * features.detach()).sum(1, keepdim=True).relu()
        heatmap = resize_feature_maps(heatmap, image.shape[2:])[:, 0]
        return heatmap / heatmap.amax((1, 2), keepdim=True).clamp(min=1e-12)
