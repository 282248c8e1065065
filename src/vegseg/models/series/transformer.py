"""Components of the time series transformers: patches, encoder layers, and windows that fit the position embeddings."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vegseg.errors import OptionError
from vegseg.models.layers import compute_attention
from vegseg.models.series.base import MaskedInput, SeriesNetwork
from vegseg.schema import Schema

_MAX_BATCH_SIZE = 2**15  # CUDA's fused attention kernels require fewer than 65,536 sequences


def split_into_patches(values: Tensor, patch_size: int) -> Tensor:
    """Reshape ``values`` from (..., bands, height, width) to (..., patches, bands * patch_size**2), row-major."""
    return nn.functional.pixel_unshuffle(values, patch_size).flatten(-2).mT


def merge_patches(tokens: Tensor, patch_size: int, row_count: int) -> Tensor:
    """Invert `split_into_patches` for ``tokens`` that form ``row_count`` rows of patches of ``patch_size`` pixels."""
    return nn.functional.pixel_shuffle(tokens.mT.unflatten(-1, (row_count, -1)), patch_size)


def create_attention_mask(valid_mask: Tensor) -> Tensor | None:
    """Return the key mask for ``valid_mask``. A fully invalid sequence attends to all keys; its result is unused."""
    if valid_mask.device.type == "cpu" and valid_mask.all():  # on a GPU, this check would cost more than the mask
        return None
    return valid_mask | ~valid_mask.any(dim=-1, keepdim=True)


class MultiHeadAttention(nn.Module):
    """Multi-head attention with input and output projections.

    Args:
        dim: The embedding dimension.
        head_count: The number of attention heads.
        bias: Whether the query, key and value projections have a bias.
    """

    def __init__(self, dim: int, head_count: int, *, bias: bool = True) -> None:
        super().__init__()
        self.head_count, self.end = head_count, nn.Linear(dim, dim)
        self.query, self.key, self.value = (nn.Linear(dim, dim, bias=bias) for _ in range(3))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Return the attention of ``queries`` over the ``keys`` and ``values`` at which ``mask`` is True."""
        chunks = [tokens.split(_MAX_BATCH_SIZE) for tokens in (self.query(queries), self.key(keys), self.value(values))]
        masks = [None] * len(chunks[0]) if mask is None else mask.split(_MAX_BATCH_SIZE)
        outputs = [compute_attention(q, k, v, self.head_count, m) for q, k, v, m in zip(*chunks, masks, strict=True)]
        return self.end(outputs[0] if len(outputs) == 1 else torch.cat(outputs))


def create_mlp(dim: int, activation: nn.Module) -> nn.Sequential:
    """Return a feed-forward block with ``4 * dim`` hidden units and ``activation``."""
    return nn.Sequential(nn.Linear(dim, 4 * dim), activation, nn.Linear(4 * dim, dim))


class TransformerEncoder(nn.Module):
    """Pre-norm transformer layers followed by a final layer normalisation.

    Args:
        dim: The embedding dimension.
        head_count: The number of attention heads.
        depth: The number of layers.
        bias: Whether the query, key and value projections have a bias.
    """

    def __init__(self, dim: int, head_count: int, depth: int, *, bias: bool = True) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(depth + 1))
        self.attentions = nn.ModuleList(MultiHeadAttention(dim, head_count, bias=bias) for _ in range(depth))
        self.mlps = nn.ModuleList(nn.Sequential(nn.LayerNorm(dim), create_mlp(dim, nn.GELU())) for _ in range(depth))

    def forward(self, tokens: Tensor, valid_mask: Tensor, output_length: int | None = None) -> Tensor:
        """Encode ``tokens`` under ``valid_mask``. The last layer computes only the first ``output_length`` tokens."""
        mask = create_attention_mask(valid_mask)
        for norm, attention, mlp in zip(self.norms, self.attentions, self.mlps, strict=False):
            normalized = norm(tokens)
            query_slice = slice(output_length if attention is self.attentions[-1] else None)
            tokens = tokens[:, query_slice] + attention(normalized[:, query_slice], normalized, normalized, mask)
            tokens = tokens + mlp(tokens)
        return self.norms[-1](tokens)

    def encode_class_tokens(self, class_tokens: Tensor, tokens: Tensor, valid_mask: Tensor) -> Tensor:
        """Encode the time series of each patch, with one token per class prepended.

        Args:
            class_tokens: Of shape (classes, dim).
            tokens: Of shape (batch, steps, patches, dim).
            valid_mask: Of shape (batch, steps, patches).

        Returns:
            The encoded class tokens, of shape (batch, classes, patches, dim).
        """
        series, class_count = tokens.transpose(1, 2).flatten(0, 1), len(class_tokens)
        valid_mask = valid_mask.transpose(1, 2).flatten(0, 1)
        sequences = torch.cat([class_tokens.to(series.dtype).expand(len(series), -1, -1), series], dim=1)
        encoded = self(sequences, nn.functional.pad(valid_mask, (class_count, 0), value=True), class_count)
        return encoded.unflatten(0, (len(tokens), -1)).transpose(1, 2)


class WindowedNetwork(SeriesNetwork):
    """A network with learned position embeddings, which splits inputs that exceed them into windows.

    It records the largest training input in ``trained_size``. In eval mode it limits the windows to that size,
    because the embeddings beyond it are untrained.

    Args:
        schema: The schema that defines the inputs and the classes.
        patch_size: The side length of a patch, in pixels.
        size: The maximum side length of a window, in pixels. It must be a multiple of ``patch_size``.
    """

    trained_size: Tensor

    def __init__(self, schema: Schema, patch_size: int, size: int) -> None:
        if not (isinstance(size, int) and isinstance(patch_size, int) and 0 < patch_size <= size) or size % patch_size:
            raise OptionError(f"size={size!r} must be a multiple of patch_size={patch_size!r}, both positive integers.")
        super().__init__(schema, patch_size)
        self.patch_size, self.window_size = patch_size, size
        self.register_buffer("trained_size", torch.zeros(2, dtype=torch.long))

    @property
    def tile_size(self) -> int:
        """The preferred tile size for sliding window inference, in pixels."""
        return int(self.trained_size.min()) or self.window_size

    def create_position_embedding(self, dim: int, std: float) -> nn.Parameter:
        """Return a random embedding of ``dim`` values per patch of a window, with the standard deviation ``std``."""
        grid_size = self.window_size // self.patch_size
        return nn.Parameter(std * torch.randn(grid_size, grid_size, dim))

    @abstractmethod
    def compute_window_logits(self, inputs: Mapping[str, MaskedInput], time: Tensor) -> Tensor:
        """Return the logits of ``inputs`` that fit in one window. ``time`` is as in `compute_logits`."""

    def compute_logits(self, inputs: Mapping[str, MaskedInput], time: Tensor) -> Tensor:
        """Split ``inputs`` into windows, compute their logits at the days ``time``, and reassemble the result."""
        shape, max_size = list(inputs["image"].valid_mask.shape[-2:]), self.window_size
        limits = [max_size] * 2 if self.training else [side or max_size for side in self.trained_size.tolist()]
        height, width = map(min, shape, limits)
        if self.training:
            self.trained_size[0].clamp_(min=height)
            self.trained_size[1].clamp_(min=width)
        if [height, width] == shape:
            return self.compute_window_logits(inputs, time)
        row_count, column_count = -(-shape[0] // height), -(-shape[1] // width)

        def split_windows(tensor: Tensor, is_spatial: bool) -> Tensor:
            if not is_spatial:
                return tensor.repeat_interleave(row_count * column_count, dim=0)
            windows = tensor.unflatten(-1, (column_count, width)).unflatten(-3, (row_count, height))
            return windows.movedim((-4, -2), (1, 2)).flatten(0, 2)

        windows = {
            key: MaskedInput(*(split_windows(tensor, self.input_specs[key].spatial) for tensor in padded))
            for key, padded in self.pad_inputs(inputs, [row_count * height, column_count * width]).items()
        }
        logits = self.compute_window_logits(windows, split_windows(time, False))
        return logits.unflatten(0, (-1, row_count, column_count)).movedim((1, 2), (-4, -2)).flatten(-2).flatten(-3, -2)
