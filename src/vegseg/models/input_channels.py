"""Adapting the first layer of a pretrained RGB encoder to other input channels, by band name."""

from collections.abc import Sequence

import torch
from torch import nn

from vegseg.errors import OptionError
from vegseg.schema import RGBN


def adapt_first_layer(encoder: nn.Module, bands: Sequence[str]) -> None:
    """Modify the RGB ``encoder`` in place so that its input channels are ``bands``.

    Red, green and blue keep their filters at any band index, and every other band gets the mean of the three.
    The mixing weights are normalised so that the response to a greyscale image is unchanged.
    """
    matches = torch.tensor([[band == color for band in bands] for color in RGBN[:3]])
    mixing_matrix = torch.where(matches.any(dim=0), matches.float(), 1 / 3)
    mixing_matrix[mixing_matrix.sum(dim=1) == 0] = 1
    mixing_matrix /= mixing_matrix.sum(dim=1, keepdim=True)
    layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    if not layers or any(layer.groups != 1 for layer in layers):
        raise OptionError("The encoder's first layer is not an ungrouped 3-channel convolution. Pass pretrained=False.")
    for layer in layers:
        layer.weight = nn.Parameter(torch.einsum("ochw,cb->obhw", layer.weight.detach(), mixing_matrix).contiguous())
        layer.in_channels = len(bands)
