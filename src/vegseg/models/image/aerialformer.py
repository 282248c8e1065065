"""AerialFormer: a Swin encoder, a convolutional stem and a multi-dilated convolutional decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.models.encoders import PyramidEncoder, check_encoder_family
from vegseg.models.layers import create_classifier, create_conv_norm
from vegseg.models.padding import PaddingWrapper
from vegseg.schema import Schema

_DILATED_KERNELS = ((3, 1), (3, 2), (3, 3))
_KERNELS = (_DILATED_KERNELS, _DILATED_KERNELS, _DILATED_KERNELS, ((3, 1),) * 3, ((1, 1), (3, 1), (3, 1)))
"""The (kernel size, dilation) of each third of the channels, for each decoder level, deepest first."""


class _MultiDilatedBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernels: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.mix = nn.Conv2d(in_channels, in_channels, 1, bias=False)
        self.thirds = nn.ModuleList(
            nn.Conv2d(len(chunk), len(chunk), size, padding=dilation * (size // 2), dilation=dilation, bias=False)
            for chunk, (size, dilation) in zip(torch.empty(in_channels).chunk(3), kernels, strict=True)
        )
        projection = create_conv_norm(in_channels, out_channels)
        self.end = nn.Sequential(projection, create_conv_norm(out_channels, out_channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        chunks = self.mix(x).chunk(3, dim=1)
        return self.end(torch.cat([layer(chunk) for layer, chunk in zip(self.thirds, chunks, strict=True)], dim=1))


class AerialFormer(nn.Module):
    """A decoder of five levels. The highest-resolution level takes its skip connection from the stem.

    Args:
        pyramid: The Swin encoder.
        band_count: The number of input bands.
        class_count: The number of classes.
    """

    def __init__(self, pyramid: PyramidEncoder, band_count: int, class_count: int) -> None:
        super().__init__()
        level_dims = [*reversed(pyramid.channels), pyramid.channels[0] // 2]
        self.pyramid = pyramid
        self.stem = nn.Sequential(
            create_conv_norm(band_count, 64, 3, stride=2, activation=nn.GELU),
            *(create_conv_norm(64, 64, 3, activation=nn.GELU) for _ in range(2)),
            create_conv_norm(64, level_dims[-1], activation=nn.GELU),
        )
        self.ups = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(2 * dim, dim, 2, 2, bias=False), nn.BatchNorm2d(dim), nn.ReLU())
            for dim in level_dims[1:]
        )
        input_dims = [level_dims[0], *(2 * dim for dim in level_dims[1:])]
        self.deepest, *levels = map(_MultiDilatedBlock, input_dims, level_dims, _KERNELS)
        self.levels = nn.ModuleList(levels)
        self.end = create_classifier(level_dims[-1], class_count)

    def forward(self, image: Tensor) -> Tensor:
        """Return logits at half the size of ``image``."""
        skips = [self.stem(image), *self.pyramid(image)]
        x = self.deepest(skips.pop())
        for upsample, level in zip(self.ups, self.levels, strict=True):
            x = level(torch.cat([upsample(x), skips.pop()], dim=1))
        return self.end(x)


def build_aerialformer(schema: Schema, *, encoder: str, pretrained: bool, **options: Any) -> PaddingWrapper:
    """Build AerialFormer-T, -S or -B for ``schema``, depending on the size of the Swin ``encoder``.

    ``pretrained`` and ``options`` are passed to `PyramidEncoder`.
    """
    check_encoder_family(encoder, "swin_")
    options.setdefault("drop_path_rate", 0.3)
    pyramid = PyramidEncoder(encoder, schema.bands, pretrained=pretrained, **options)
    return PaddingWrapper(AerialFormer(pyramid, len(schema.bands), len(schema.classes)), 32, minimum=64)
