"""CMNeXt: a SegFormer for the image and a pooling stream for auxiliary inputs, fused after each stage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vegseg.models.encoders import PyramidEncoder, check_encoder_family
from vegseg.models.image.mmseg import MlpHead
from vegseg.models.layers import check_single_date_rasters, create_depthwise_conv, flatten_to_tokens, unflatten_tokens
from vegseg.models.padding import PaddingWrapper
from vegseg.schema import Schema

_HEAD_COUNTS, _MLP_RATIOS, _DROP_PATH_RATE = (1, 2, 5, 8), (8, 8, 4, 4), 0.1


class _PoolingBlock(nn.Module):
    def __init__(self, dim: int, mlp_ratio: int, drop_path_rate: float) -> None:
        from timm.layers import DropPath

        super().__init__()
        self.norm = nn.BatchNorm2d(dim)
        self.local = create_depthwise_conv(dim, 7)
        self.gate = nn.Conv2d(dim, dim, 1)
        self.across = nn.Conv1d(1, 1, 3, padding=1, bias=False)  # channel attention
        hidden_dim = mlp_ratio * dim
        self.mlp = nn.Sequential(
            nn.BatchNorm2d(dim),
            nn.Conv2d(dim, hidden_dim, 1),
            create_depthwise_conv(hidden_dim, 3),
            nn.GELU(),
            nn.Conv2d(hidden_dim, dim, 1),
        )
        self.scales = nn.Parameter(torch.full((2, dim, 1, 1), 0.01))
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        local = self.local(normalized)
        pooled = (functional.avg_pool2d(local, size, 1, size // 2, count_include_pad=False) for size in (3, 7, 11))
        x = x + self.drop_path(self.scales[0] * normalized * (1 + self.gate(sum(pooled, local)).sigmoid()))
        channel_weights = self.across(x.mean(dim=(2, 3))[:, None]).sigmoid()[:, 0, :, None, None]
        return x * channel_weights + self.drop_path(self.scales[1] * self.mlp(x))


class _FeatureRectification(nn.Module):
    """Adds each of two streams to the other, weighted by channel attention and spatial attention."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.by_channel = nn.Sequential(nn.Linear(4 * dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, 2 * dim))
        self.by_pixel = nn.Sequential(nn.Conv2d(2 * dim, dim, 1), nn.ReLU(), nn.Conv2d(dim, 2, 1))

    def forward(self, image: Tensor, auxiliary: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([image, auxiliary], dim=1)
        channel_logits = self.by_channel(torch.cat([x.mean(dim=(2, 3)), x.amax(dim=(2, 3))], dim=1))
        weights = channel_logits.sigmoid().unflatten(1, (2, -1, 1, 1)) + self.by_pixel(x).sigmoid()[:, :, None]
        return image + 0.5 * weights[:, 1] * auxiliary, auxiliary + 0.5 * weights[:, 0] * image


class _FeatureFusion(nn.Module):
    """Merges two streams after cross-attention to each other's global context, at a cost linear in the pixel count."""

    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.widen = nn.ModuleList(nn.Linear(dim, 2 * dim) for _ in range(2))
        self.pairs = nn.ModuleList(nn.Linear(dim, 2 * dim, bias=False) for _ in range(2))  # key and value projections
        self.narrow = nn.ModuleList(nn.Linear(2 * dim, dim) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))
        self.shortcut = nn.Conv2d(2 * dim, dim, 1, bias=False)
        self.end = nn.BatchNorm2d(dim)
        self.merge = nn.Sequential(
            nn.Conv2d(2 * dim, dim, 1),
            create_depthwise_conv(dim, 3),
            nn.ReLU(),
            nn.Conv2d(dim, dim, 1),
            nn.BatchNorm2d(dim),
        )

    def forward(self, *feature_maps: Tensor) -> Tensor:
        streams = [flatten_to_tokens(features) for features in feature_maps]
        contexts = []
        outputs = []
        chunks = [layer(tokens).relu().chunk(2, dim=-1) for layer, tokens in zip(self.widen, streams, strict=True)]
        for kv_projection, (_, queries) in zip(self.pairs, chunks, strict=True):
            keys, values = kv_projection(queries).unflatten(-1, (2, self.head_count, -1)).permute(2, 0, 3, 1, 4)
            with torch.autocast(keys.device.type, enabled=False):  # a sum over all pixels overflows half precision
                scores = keys.float().mT @ values.float() * keys.shape[-1] ** -0.5
                contexts.append(scores.softmax(dim=-2).to(keys.dtype))
        for index, (bypass, queries) in enumerate(chunks):
            attended = queries.unflatten(-1, (self.head_count, -1)).transpose(1, 2) @ contexts[1 - index]
            residual = self.narrow[index](torch.cat([bypass, attended.transpose(1, 2).flatten(2)], dim=-1))
            outputs.append(self.norms[index](streams[index] + residual))
        x = unflatten_tokens(torch.cat(outputs, dim=-1), feature_maps[0])
        return self.end(self.shortcut(x) + self.merge(x))


class _FusionStage(nn.Module):
    def __init__(self, index: int, in_dim: int, dim: int, drop_path_rates: Sequence[float], input_count: int) -> None:
        from timm.layers import LayerNorm2d

        super().__init__()
        self.embed = nn.Conv2d(in_dim, dim, *((3, 2, 1) if index else (7, 4, 3)))
        self.norms = nn.ModuleList(LayerNorm2d(dim) for _ in range(input_count))
        self.scores = nn.ModuleList(
            nn.Sequential(create_depthwise_conv(dim, 3), nn.Conv2d(dim, 1, 1), nn.Sigmoid())
            for _ in range(input_count * (input_count > 1))
        )
        self.blocks = nn.Sequential(
            *(_PoolingBlock(dim, _MLP_RATIOS[index], rate) for rate in drop_path_rates), LayerNorm2d(dim)
        )
        self.rectify, self.fuse = _FeatureRectification(dim), _FeatureFusion(dim, _HEAD_COUNTS[index])

    def forward(self, image: Tensor, auxiliary_maps: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the image features and the auxiliary features for the next stage, and the fused features."""
        embedded = [norm(self.embed(features)) for norm, features in zip(self.norms, auxiliary_maps, strict=True)]
        weighted = [features * (1 + score(features)) for score, features in zip(self.scores, embedded, strict=False)]
        selected = torch.stack(weighted).amax(dim=0) if weighted else embedded[0]
        image, rectified = self.rectify(image, self.blocks(selected))
        next_maps = [features + rectified for features in embedded] if weighted else [rectified]
        return image, next_maps, self.fuse(image, rectified)


class CmNext(nn.Module):
    """CMNeXt. Without auxiliary inputs it is a SegFormer with a wide head.

    Args:
        pyramid: The MiT encoder of the image.
        schema: The schema that defines the inputs and the classes.
        head_dim: The channel count of the decode head.
    """

    def __init__(self, pyramid: PyramidEncoder, schema: Schema, head_dim: int) -> None:
        super().__init__()
        self.pyramid, self.input_keys = pyramid, list(schema.inputs)
        self.head = MlpHead(pyramid.channels, len(schema.classes), head_dim)
        if self.input_keys:
            depths: Any = pyramid.encoder.depths
            drop_path_rates = torch.linspace(0, _DROP_PATH_RATE, sum(depths)).split(depths)
            self.band_count = max(len(spec.bands) for spec in schema.inputs.values())
            input_dims = [self.band_count, *pyramid.channels]
            self.stages = nn.ModuleList(
                _FusionStage(index, input_dims[index], dim, drop_path_rates[index].tolist(), len(self.input_keys))
                for index, dim in enumerate(pyramid.channels)
            )

    def forward(self, image: Tensor, **inputs: Tensor) -> Tensor:
        """Return logits at a quarter of the size of ``image``, given the auxiliary ``inputs`` by key."""
        if not self.input_keys:
            return self.head(self.pyramid(image))
        # The auxiliary inputs share their first convolution, so those with fewer than band_count bands are tiled.
        auxiliary_maps = [inputs[key].repeat(1, self.band_count, 1, 1)[:, : self.band_count] for key in self.input_keys]
        fused_maps = []
        for stage_number, stage in enumerate(self.stages, 1):
            for prefix in ("patch_embed", "block", "norm"):
                image = self.pyramid.encoder.get_submodule(f"{prefix}{stage_number}")(image)
            image, auxiliary_maps, fused = stage(image.contiguous(), auxiliary_maps)
            fused_maps.append(fused)
        return self.head(fused_maps)


def build_cmnext(schema: Schema, *, encoder: str, pretrained: bool) -> PaddingWrapper:
    """Build CMNeXt for ``schema`` on the MiT ``encoder``, whose weights are downloaded if ``pretrained``."""
    check_encoder_family(encoder, "mit_")
    check_single_date_rasters("cmnext", schema)
    pyramid = PyramidEncoder(encoder, schema.bands, pretrained=pretrained)
    return PaddingWrapper(CmNext(pyramid, schema, 256 if encoder in ("mit_b0", "mit_b1") else 512), 32, minimum=64)
