"""MTSViT and TSViT: transformers over the patches and time steps of a series, with one token per class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vegseg._utils.seasons import DAYS_PER_YEAR
from vegseg.models.series.base import MaskedInput, downsample_mask
from vegseg.models.series.transformer import (
    MultiHeadAttention,
    TransformerEncoder,
    WindowedNetwork,
    create_attention_mask,
    create_mlp,
    merge_patches,
    split_into_patches,
)
from vegseg.schema import Schema


class TsVit(WindowedNetwork):
    """Temporal attention per patch, followed by spatial attention per class. Auxiliary inputs become extra bands.

    Args:
        schema: The schema that defines the inputs and the classes.
        patch_size: The side length of a patch, in pixels.
        size: The maximum side length of a window, in pixels.
        width: The embedding dimension.
        depth: The number of layers in each of the two encoders.
    """

    def __init__(
        self, schema: Schema, *, patch_size: int = 2, size: int = 32, width: int = 128, depth: int = 4
    ) -> None:
        super().__init__(schema, patch_size, size)
        self.embed = nn.Linear(self.band_count * patch_size**2, width)
        self.days = nn.Linear(366, width)  # day-of-year embedding
        # Sinusoidal instead of random initialisation encodes the order of the seasons and makes adjacent days similar.
        angles = torch.arange(366) * 2 * torch.pi / 366 * (torch.arange(width)[:, None] // 2 % 8 + 1)
        self.days.weight.data = (angles + torch.rand(width, 1) * 2 * torch.pi).sin()
        self.class_tokens = nn.Parameter(torch.randn(self.class_count, width))
        self.places = self.create_position_embedding(width, 1)
        self.temporal, self.spatial = (TransformerEncoder(width, 4, depth, bias=False) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, patch_size**2))

    def compute_window_logits(self, inputs: Mapping[str, MaskedInput], time: Tensor) -> Tensor:
        """Return the logits of one window of ``inputs``. Steps are embedded by the day of year in ``time``."""
        values, valid_mask = self.stack_inputs(inputs)
        valid_mask = downsample_mask(valid_mask, self.patch_size)
        row_count, column_count = valid_mask.shape[-2:]
        day_embedding = self.days.weight.T[(time % DAYS_PER_YEAR).long()] + self.days.bias
        tokens = self.embed(split_into_patches(values, self.patch_size))
        tokens = tokens + day_embedding[:, :, None].to(tokens.dtype)
        tokens = self.temporal.encode_class_tokens(self.class_tokens, tokens, valid_mask.flatten(2))
        tokens = (tokens + self.places[:row_count, :column_count].flatten(0, 1).to(tokens.dtype)).flatten(0, 1)
        tokens = self.spatial(tokens, valid_mask.any(dim=1).flatten(1).repeat_interleave(self.class_count, dim=0))
        logits = merge_patches(self.head(tokens), self.patch_size, row_count)
        return logits.reshape(len(values), self.class_count, *values.shape[-2:])


class _DecoderLayer(nn.Module):
    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.own = MultiHeadAttention(dim, head_count)  # self-attention
        self.across = MultiHeadAttention(dim, head_count)  # cross-attention
        self.mlp = create_mlp(dim, nn.ReLU())
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))

    def forward(
        self, tokens: Tensor, valid_mask: Tensor, positions: Tensor, memory: Tensor | None, memory_mask: Tensor
    ) -> Tensor:
        queries = tokens + positions
        tokens = self.norms[0](tokens + self.own(queries, queries, tokens, create_attention_mask(valid_mask)))
        if memory is not None:  # zero for a sample whose auxiliary inputs are fully masked, as if they were omitted
            attended = self.across(tokens + positions, memory, memory, create_attention_mask(memory_mask))
            tokens = tokens + attended * memory_mask.any(1)[:, None, None]
        tokens = self.norms[1](tokens)
        return self.norms[2](tokens + self.mlp(tokens))


class MtsVit(WindowedNetwork):
    """Encodes each input over space and then time, with shared weights. The image then cross-attends to the others.

    Args:
        schema: The schema that defines the inputs and the classes.
        patch_size: The side length of a patch, in pixels.
        size: The maximum side length of a window, in pixels.
        width: The embedding dimension.
        depth: The number of layers in each of the two encoders and in the decoder.
    """

    def __init__(
        self, schema: Schema, *, patch_size: int = 4, size: int = 128, width: int = 192, depth: int = 2
    ) -> None:
        super().__init__(schema, patch_size, size)
        specs = self.input_specs.values()
        self.embeds = nn.ModuleList(
            nn.Linear(len(spec.bands) * (patch_size**2 if spec.spatial else 1), width) for spec in specs
        )
        step_count = max(len(spec.times) for spec in specs) or 1
        self.places = self.create_position_embedding(width, width**-0.5)
        self.query_places = self.create_position_embedding(width, 1)
        self.steps = nn.Parameter(torch.randn(step_count, width) * width**-0.5)  # temporal position embedding
        self.class_tokens = nn.Parameter(torch.zeros(self.class_count, width))
        self.spatial = TransformerEncoder(width, 6, depth)
        self.temporal = TransformerEncoder(width, 6, depth)
        self.decoder = nn.ModuleList(_DecoderLayer(width, 6) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, patch_size**2))

    def _encode_input(self, embedding: nn.Module, masked_input: MaskedInput, is_spatial: bool) -> tuple[Tensor, Tensor]:
        """Return tokens of shape (batch * classes, patches, dim), and the mask of patches with any valid step."""
        patch_size = self.patch_size if is_spatial else 1
        tokens = embedding(split_into_patches(masked_input.values, patch_size))
        mask = downsample_mask(masked_input.valid_mask, patch_size)
        if is_spatial:
            tokens = tokens + self.places[: mask.shape[-2], : mask.shape[-1]].flatten(0, 1).to(tokens.dtype)
            tokens = self.spatial(tokens.flatten(0, 1), mask.flatten(2).flatten(0, 1)).unflatten(0, tokens.shape[:2])
        positions = self.steps[torch.arange(tokens.shape[1], device=tokens.device) % len(self.steps), None]
        tokens = tokens + positions.to(tokens.dtype)
        tokens = self.temporal.encode_class_tokens(self.class_tokens, tokens, mask.flatten(2))
        return tokens.flatten(0, 1), mask.any(dim=1).flatten(1).repeat_interleave(self.class_count, dim=0)

    def compute_window_logits(self, inputs: Mapping[str, MaskedInput], time: Tensor) -> Tensor:
        """Return the logits of one window of ``inputs``. Steps are embedded by their index, so ``time`` is unused."""
        encoded = [
            self._encode_input(embedding, inputs[key], spec.spatial)
            for embedding, (key, spec) in zip(self.embeds, self.input_specs.items(), strict=True)
            if key in inputs
        ]
        tokens, valid_mask = encoded[0]
        context = encoded[1:] if len(self.input_specs) > 1 else encoded
        memory, memory_mask = (
            (torch.cat(tensors, dim=1) for tensors in zip(*context, strict=True)) if context else (None, valid_mask)
        )
        batch_size, _, height, width = inputs["image"].valid_mask.shape
        positions = self.query_places[: height // self.patch_size, : width // self.patch_size].flatten(0, 1)
        for layer in self.decoder:
            tokens = layer(tokens, valid_mask, positions.to(tokens.dtype), memory, memory_mask)
        logits = merge_patches(self.head(tokens), self.patch_size, height // self.patch_size)
        return logits.reshape(batch_size, -1, height, width)
