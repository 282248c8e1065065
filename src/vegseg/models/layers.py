"""Layers and tensor operations that several architectures share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vegseg.errors import OptionError
from vegseg.schema import Schema


def create_conv_norm(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    *,
    activation: type[nn.Module] = nn.ReLU,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> nn.Sequential:
    """Return a convolution with "same" padding and no bias, followed by batch normalisation and ``activation``.

    The other parameters are those of `torch.nn.Conv2d`.
    """
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation())


def resize_feature_maps(features: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a batch of ``features`` to ``size`` (height, width) by bilinear interpolation."""
    has_size = tuple(features.shape[-2:]) == tuple(size)
    return features if has_size else nn.functional.interpolate(features, tuple(size), mode="bilinear")


def concatenate_features(feature_maps: Sequence[Tensor]) -> Tensor:
    """Resize ``feature_maps`` to the size of the first and concatenate them along the channel axis."""
    return torch.cat([resize_feature_maps(features, feature_maps[0].shape[-2:]) for features in feature_maps], dim=1)


def create_classifier(in_channels: int, class_count: int, *, dropout: float = 0.1) -> nn.Sequential:
    """Return MMSegmentation's classifier: channel ``dropout`` and a 1x1 convolution that is initialised near zero."""
    convolution = nn.Conv2d(in_channels, class_count, 1)
    nn.init.normal_(convolution.weight, std=0.01)
    nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
    return nn.Sequential(nn.Dropout2d(dropout), convolution)


def create_depthwise_conv(channels: int, kernel_size: int) -> nn.Conv2d:
    """Return a depthwise convolution of ``channels`` channels, with "same" padding for ``kernel_size``."""
    return nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels)


def flatten_to_tokens(features: Tensor) -> Tensor:
    """Reshape ``features`` from (batch, channels, height, width) to (batch, pixels, channels)."""
    return features.flatten(2).mT


def unflatten_tokens(tokens: Tensor, reference: Tensor) -> Tensor:
    """Invert `flatten_to_tokens`: reshape ``tokens`` to the height and width of ``reference``."""
    return tokens.mT.unflatten(2, reference.shape[2:])


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, head_count: int, mask: Tensor | None = None, dropout: float = 0
) -> Tensor:
    """Compute multi-head attention with the fused kernel.

    Args:
        queries: Of shape (batch, queries, channels), which is also the shape of the result.
        keys: Of shape (batch, keys, channels).
        values: Of shape (batch, keys, channels).
        head_count: The number of attention heads.
        mask: Of shape (batch, keys), and True for the keys to attend to.
        dropout: The dropout probability of the attention weights.
    """
    qkv = [tokens.unflatten(-1, (head_count, -1)).transpose(1, 2) for tokens in (queries, keys, values)]
    mask = None if mask is None else mask[:, None, None]
    return nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask, dropout).transpose(1, 2).flatten(2)


def check_single_date_rasters(network_name: str, schema: Schema) -> None:
    """Raise `OptionError` for ``network_name`` if ``schema`` has a time series or a non-spatial input."""
    if unsupported_keys := [key for key, spec in schema.further.items() if spec.times or not spec.spatial]:
        raise OptionError(
            f"{network_name} takes only single-date rasters, but the input {unsupported_keys[0]} is a time series or "
            "non-spatial. Use mtsvit or gated_fusion."
        )
