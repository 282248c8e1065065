"""Windows, sliding-window tile grids and blending of overlapping tiles, on plain arrays."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from vegseg.errors import OptionError

TILE_SIZE_MULTIPLE = 32
"""Tile sizes are rounded to multiples of this value, the output stride of most encoders."""


class Window(NamedTuple):
    """A rectangle in integer pixel coordinates."""

    row: int
    col: int
    height: int
    width: int

    @property
    def bottom(self) -> int:
        """The first row below the window."""
        return self.row + self.height

    @property
    def right(self) -> int:
        """The first column to the right of the window."""
        return self.col + self.width

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        return self.height, self.width

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.height * self.width

    def intersect(self, other: "Window") -> "Window":
        """Return the intersection with another window. Its area is 0 if they are disjoint.

        Args:
            other: The window to intersect with.
        """
        row, col = max(self.row, other.row), max(self.col, other.col)
        height = min(self.bottom, other.bottom) - row
        width = min(self.right, other.right) - col
        return Window(row, col, max(height, 0), max(width, 0))

    def add_halo(self, halo: int, bounds: "Window | None" = None) -> "Window":
        """Return the window expanded on every side.

        Args:
            halo: The margin to add, in pixels.
            bounds: The window to clip the result to. By default it is not clipped.
        """
        expanded = Window(self.row - halo, self.col - halo, self.height + 2 * halo, self.width + 2 * halo)
        return expanded if bounds is None else expanded.intersect(bounds)

    def to_slices(self, within: "Window | None" = None) -> tuple[slice, slice]:
        """Return the row and column slices that select this window from an array.

        Args:
            within: The window that the array covers. By default the whole raster.
        """
        row, col = (self.row - within.row, self.col - within.col) if within else (self.row, self.col)
        return slice(row, row + self.height), slice(col, col + self.width)


def split_window(region: Window, height: int, width: int | None = None) -> list[Window]:
    """Split a region into non-overlapping windows in row-major order, clipped at the bottom and right edges.

    Args:
        region: The window to split.
        height: The block height in pixels.
        width: The block width in pixels. By default equal to ``height``.
    """
    width = width or height
    return [
        Window(row, col, height, width).intersect(region)
        for row in range(region.row, region.bottom, height)
        for col in range(region.col, region.right, width)
    ]


def compute_overlapping_tiles(region: Window, tile_size: int, overlap: int, *, shrink: bool = True) -> list[Window]:
    """Return the fewest equally sized tiles that cover a region with a minimum overlap, in row-major order.

    Args:
        region: The window to cover.
        tile_size: The maximum tile side in pixels.
        overlap: The minimum overlap of adjacent tiles in pixels.
        shrink: Whether to use the smallest sufficient tile size. 1,024 px with ``tile_size=512`` and ``overlap=64``
            then takes three tiles of 384 px, little more than half the computation of three of 512 px.
    """
    if not (isinstance(tile_size, Integral) and isinstance(overlap, Integral) and 0 <= overlap < tile_size):
        raise OptionError(f"overlap must be whole pixels from 0 to below tile_size ({tile_size}), not {overlap}.")

    def compute_axis_layout(length: int) -> tuple[list[int], int]:
        if length <= tile_size:
            return [0], length
        tile_count = math.ceil((length - overlap) / (tile_size - overlap))
        min_size = (length + (tile_count - 1) * overlap) / tile_count
        size = min(tile_size, TILE_SIZE_MULTIPLE * math.ceil(min_size / TILE_SIZE_MULTIPLE)) if shrink else tile_size
        return [index * (length - size) // (tile_count - 1) for index in range(tile_count)], size

    rows, height = compute_axis_layout(region.height)
    cols, width = compute_axis_layout(region.width)
    return [Window(region.row + row, region.col + col, height, width) for row in rows for col in cols]


@lru_cache(maxsize=4)
def compute_blend_weights(shape: tuple[int, int], overlap: int) -> np.ndarray:
    """Return positive weights for a tile of ``shape`` that rise smoothly over ``overlap`` pixels from its border."""

    def compute_ramp(length: int) -> np.ndarray:
        centres = np.arange(length) + 0.5
        border_distance = np.minimum(centres, length - centres) / max(overlap, 0.5)
        return np.maximum(np.sin(np.pi / 2 * np.minimum(border_distance, 1)) ** 2, 1e-3).astype(np.float32)

    return np.outer(compute_ramp(shape[0]), compute_ramp(shape[1]))


class TileBlender:
    """The weighted mean of overlapping tiles, computed in a rolling buffer that contains only the unfinished rows.

    Args:
        region: The part of the raster that will be read.
        channels: The channel count of each tile's probabilities.
        tiles: Windows in row-major order, each with its probabilities or None to skip it. They are consumed lazily.
        overlap: The overlap of the tiles in pixels.
        library: The array module: NumPy, or torch if the probabilities are tensors.
        **array_options: Keyword arguments for ``library.zeros`` and ``library.asarray``, such as ``device``.
    """

    def __init__(
        self,
        region: Window,
        channels: int,
        tiles: Iterable[tuple[Window, Any]],
        overlap: int,
        library: Any = np,
        **array_options: Any,
    ) -> None:
        self._tiles: Iterator[tuple[Window, Any]] = iter(tiles)
        self._create_zeros = partial(library.zeros, dtype=library.float32, **array_options)
        self._get_weights = cache(lambda shape: library.asarray(compute_blend_weights(shape, overlap), **array_options))
        self._region = region
        self._buffer_window = region._replace(height=0)
        self._sums = self._create_zeros((channels + 1, 0, region.width))  # the last channel sums the weights
        self._next_tile = next(self._tiles, None)

    def read(self, window: Window) -> Any:
        """Return the blended probabilities, which are 0 where no tile contributed.

        Args:
            window: The window to read. Rows above it are discarded and cannot be read afterwards.
        """
        while self._next_tile is not None and self._next_tile[0].row < window.bottom:
            tile, probabilities = self._next_tile
            if probabilities is not None:
                self._extend_buffer(window.row, tile.bottom)
                intersection = tile.intersect(self._buffer_window)
                weights = self._get_weights(tile.shape)[intersection.to_slices(tile)]
                sums = self._sums[:, *intersection.to_slices(self._buffer_window)]
                probabilities = probabilities[:, *intersection.to_slices(tile)]
                if isinstance(sums, np.ndarray):  # one channel at a time fits in the CPU cache
                    for channel_sums, channel_probabilities in zip(sums, probabilities, strict=False):
                        channel_sums += channel_probabilities * weights
                else:
                    sums[:-1].addcmul_(probabilities, weights)
                sums[-1] += weights
            self._next_tile = next(self._tiles, None)
        self._extend_buffer(window.row, window.bottom)
        sums = self._sums[:, *window.to_slices(self._buffer_window)]
        return sums[:-1] / sums[-1].clip(min=1e-12)

    def _extend_buffer(self, top: int, bottom: int) -> None:
        """Extend the buffer to row ``bottom``. If it is reallocated, discard the rows above ``top``."""
        if bottom > max(self._buffer_window.bottom, top):
            buffer_window = self._region._replace(row=top, height=bottom - top)
            sums = self._create_zeros((len(self._sums), *buffer_window.shape))
            retained_sums = self._sums[:, top - self._buffer_window.row :]
            sums[:, : retained_sums.shape[1]] = retained_sums
            self._buffer_window, self._sums = buffer_window, sums
