"""Swin-Unet: a U-Net of Swin blocks with no convolution in its decoder."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.models.encoders import check_encoder_family, is_smp_encoder, load_pretrained_weights
from vegseg.models.padding import PaddingWrapper
from vegseg.schema import Schema


class _PatchExpansion(nn.Module):
    """Upsamples each token to a block of ``factor`` x ``factor`` tokens."""

    def __init__(self, in_dim: int, out_dim: int, factor: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_dim, out_dim * factor**2, bias=False)
        self.norm = nn.LayerNorm(out_dim)
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.linear(x).unflatten(3, (self.factor, self.factor, -1))
        return self.norm(blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2))


class SwinUnet(nn.Module):
    """A decoder that mirrors the first three stages of the encoder and is initialised with their weights.

    Args:
        encoder: A timm Swin model.
        class_count: The number of classes.
    """

    def __init__(self, encoder: Any, class_count: int) -> None:
        super().__init__()
        self.encoder = encoder
        dims = [encoder.embed_dim * 2**stage for stage in (2, 1, 0)]
        self.expands = nn.ModuleList(_PatchExpansion(2 * dim, dim, 2) for dim in dims)
        self.joins = nn.ModuleList(nn.Linear(2 * dim, dim) for dim in dims)
        self.stages = nn.ModuleList(copy.deepcopy(encoder.layers[stage].blocks) for stage in (2, 1, 0))
        self.end = nn.Sequential(
            nn.LayerNorm(dims[-1]), _PatchExpansion(dims[-1], dims[-1], 4), nn.Linear(dims[-1], class_count, bias=False)
        )

    def forward(self, image: Tensor) -> Tensor:
        """Return logits at the size of ``image``."""
        x, skips = self.encoder.patch_embed(image), []
        for stage in self.encoder.layers:
            skips.append(stage.downsample(x))  # the skip connection carries the input of a stage, not its output
            x = stage.blocks(skips[-1])
        x = self.encoder.norm(x)
        for upsample, projection, blocks, skip in zip(self.expands, self.joins, self.stages, skips[2::-1], strict=True):
            x = blocks(projection(torch.cat([upsample(x), skip], dim=-1)))
        return self.end(x).permute(0, 3, 1, 2)


def build_swin_unet(schema: Schema, *, encoder: str, pretrained: bool, **options: Any) -> PaddingWrapper:
    """Build Swin-Unet for ``schema`` on the first two blocks of each stage of the Swin ``encoder``.

    ``pretrained`` downloads the encoder's weights, and ``options`` are passed to ``timm.create_model``.
    """
    import timm

    check_encoder_family(encoder, "swin_")
    is_smp_encoder(encoder)  # raises OptionError for an unknown name
    name = encoder.removeprefix("tu-")
    defaults: dict[str, Any] = {"img_size": 512, "strict_img_size": False, "num_classes": 0}
    options = {"depths": (2, 2, 2, 2), "drop_path_rate": 0.2, **defaults, **options}
    swin = timm.create_model(name, in_chans=len(schema.bands), **options)
    if pretrained:
        load_pretrained_weights(swin, name, schema.bands, lambda: timm.create_model(name, True, **defaults))
    return PaddingWrapper(SwinUnet(swin, len(schema.classes)), 32, minimum=64)
