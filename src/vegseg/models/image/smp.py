"""Networks with the decoders of segmentation_models.pytorch (smp)."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.errors import OptionError, VegsegError
from vegseg.models.encoders import (
    PyramidEncoder,
    create_meta_model,
    is_plain_transformer,
    is_smp_encoder,
    load_pretrained_weights,
)
from vegseg.models.freezing import freeze_unused_parameters
from vegseg.models.padding import PaddingWrapper
from vegseg.models.subpixel import SubPixelBlock
from vegseg.schema import Schema

_MINIMUM_SIZES_PX = {"pan": 128}
_UNET_BLOCK_OPTIONS = {"decoder_attention_type", "decoder_interpolation", "decoder_use_norm"}
"""The U-Net options that `SubPixelBlock` does not support."""


class _SumMerge(nn.Module):
    """The FPN's merge layer. smp stacks the feature maps first, which on a CPU takes longer than all convolutions."""

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return reduce(torch.add, feature_maps)


class _NeckEncoder(PyramidEncoder):
    """Adapts a plain transformer and its neck to smp's encoder interface."""

    def __init__(self, name: str, bands: Sequence[str], *, pretrained: bool, depth: int, output_stride: int) -> None:
        super().__init__(name, bands, pretrained=pretrained, output_stride=output_stride)
        self.out_channels = [len(bands), 0, *self.channels][: depth + 1]
        self.output_stride = output_stride

    def forward(self, image: Tensor) -> list[Tensor]:
        return [image, image[:, :0, ::2, ::2], *super().forward(image)][: len(self.out_channels)]

    def set_in_channels(self, *args: Any, **options: Any) -> None:
        """Do nothing: the constructor has set the input channels."""

    def make_dilated(self, output_stride: int) -> None:
        """Do nothing: the constructor has applied ``output_stride``."""


def build_smp_network(
    decoder: str, schema: Schema, *, encoder: str, pretrained: bool, **options: Any
) -> PaddingWrapper:
    """Build an smp network.

    Args:
        decoder: The name of the architecture in smp.
        schema: The schema that defines the bands and the classes.
        encoder: The name of the encoder in timm or smp.
        pretrained: Whether to download the encoder's weights.
        **options: Keyword arguments of ``smp.create_model``. All others keep smp's defaults.
    """
    import segmentation_models_pytorch as smp

    is_native = is_smp_encoder(encoder)
    needs_neck = decoder != "dpt" and is_plain_transformer(encoder)
    encoder = encoder.removeprefix("tu-")
    key, native_size = encoder, 224
    if needs_neck:  # smp builds encoders by name, so add a temporary entry to its registry
        key, arguments = f"vegseg/{encoder}", {"name": encoder, "bands": schema.bands, "pretrained": pretrained}
        smp.encoders.encoders[key] = {"encoder": _NeckEncoder, "params": arguments}
    elif not is_native:
        key, meta_model = f"tu-{encoder}", create_meta_model(encoder)
        native_size = meta_model.pretrained_cfg["input_size"][-1]
        if hasattr(getattr(meta_model, "patch_embed", None), "strict_img_size"):  # Swin and ViT support any input size
            options = {"dynamic_img_size": True, **options}

    def create_model(band_count: int, weights: Any) -> Any:
        return smp.create_model(decoder, key, weights, in_channels=band_count, classes=len(schema.classes), **options)

    try:
        network = _wrap_with_padding(create_model(len(schema.bands), None), decoder, len(schema.bands), native_size)
    except VegsegError:
        raise
    except Exception as error:  # smp and timm raise many exception types for an unsupported combination
        raise OptionError(
            f"Cannot build {decoder} with the encoder {encoder}: {error!r}. dpt requires a plain vision transformer; "
            "deeplabv3, deeplabv3plus and pan require an encoder that can be dilated, such as a ResNet."
        ) from error
    finally:
        if needs_neck:
            del smp.encoders.encoders[key]
    model: Any = network.model
    if decoder == "fpn" and model.decoder.merge.policy == "add":
        model.decoder.merge = _SumMerge()
    if decoder == "unet" and not options.keys() & _UNET_BLOCK_OPTIONS:
        channels = [model.encoder.out_channels[-1], *(block.conv2[0].out_channels for block in model.decoder.blocks)]
        model.decoder.blocks = nn.ModuleList(map(SubPixelBlock, model.decoder.blocks, channels))
    if pretrained and not needs_neck:
        weights = "imagenet" if is_native else True
        load_pretrained_weights(model.encoder, encoder, schema.bands, lambda: create_model(3, weights).encoder)
    return network


def _wrap_with_padding(model: Any, decoder: str, band_count: int, native_size: int) -> PaddingWrapper:
    """Wrap ``model``, after probing whether its encoder accepts any multiple of its stride or only ``native_size``."""
    multiple = math.lcm(model.encoder.output_stride, 32 if decoder != "dpt" else 2)
    network = PaddingWrapper(model.eval(), multiple, minimum=_MINIMUM_SIZES_PX.get(decoder, 64))
    try:
        with torch.no_grad():
            for shape in ((1, 1), (65, 129)):
                network(torch.zeros(1, band_count, *shape))
        probe_size = multiple * math.ceil(network.minimum / multiple)
    except Exception:
        network, probe_size = PaddingWrapper(model, native_size, fixed_size=True), native_size
    with torch.enable_grad():
        freeze_unused_parameters(model, [model(torch.zeros(1, band_count, probe_size, probe_size))])
    return network.train()


def build_fpn_lite(schema: Schema, *, encoder: str, **options: Any) -> PaddingWrapper:
    """Build a narrow FPN on the first four stages of ``encoder``, with batch instead of group normalisation.

    Vegetation is identified by colour and fine texture, so the last stage of a ResNet is not worth its cost, and
    the first one sharpens class boundaries. Group normalisation computes its statistics over the whole tile, so
    the class of a pixel would depend on the size and the remaining content of the tile.

    ``schema`` and ``options`` are passed to `build_smp_network`.
    """
    if is_smp_encoder(encoder):
        stride = 4 if encoder.startswith("mit_") else 2
    else:
        stride = 4 if create_meta_model(encoder, features_only=True).feature_info.reduction()[0] >= 4 else 2
    defaults: dict[str, Any] = {
        "encoder_depth": 3 + stride // 2,
        "upsampling": stride,
        "decoder_pyramid_channels": 16 * stride,
        "decoder_segmentation_channels": 16 * stride,
        "decoder_dropout": 0.0,
    }
    network = build_smp_network("fpn", schema, encoder=encoder, **defaults | options)
    for block in list(network.model.get_submodule("decoder").modules()):
        for name, layer in block.named_children():
            if isinstance(layer, nn.GroupNorm):
                setattr(block, name, nn.BatchNorm2d(layer.num_channels))
    return network
