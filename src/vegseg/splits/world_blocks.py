"""Splits of global point locations by large spatial blocks, as in ForTy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vegseg.errors import DatasetError, OptionError
from vegseg.splits.spatial import assign_groups, hash_name, normalize_ratios

_METRES_PER_DEGREE = 111_195.0


def compute_block_indices(lon: np.ndarray, lat: np.ndarray, block_m: float) -> np.ndarray:
    """Return the row and column of each point's block. Each latitude band is divided into as many squares as fit."""
    rows = np.floor((lat + 90) * _METRES_PER_DEGREE / block_m)
    centre_latitudes = np.radians(((rows + 0.5) * block_m / _METRES_PER_DEGREE - 90).clip(-90, 90))
    column_counts = np.maximum(np.rint(360 * _METRES_PER_DEGREE * np.cos(centre_latitudes) / block_m), 1)
    return np.column_stack([rows, np.floor((lon + 180) % 360 / 360 * column_counts)]).astype(np.int64)


def split_blocks(
    lon: Any, lat: Any, *, block_m: float = 100_000, ratios: Sequence[float] = (8, 1, 1), seed: int = 0
) -> list[str]:
    """Return the split of each point. Whole blocks are assigned at random, regardless of the order of the points.

    Args:
        lon: The longitude of each point in degrees.
        lat: The latitude of each point in degrees.
        block_m: The side length of the blocks in metres.
        ratios: The relative sizes of train, val and test.
        seed: The random seed of the assignment.
    """
    lon = np.ravel(lon).astype(float)
    lat = np.ravel(lat).astype(float)
    fractions = normalize_ratios(ratios)
    if lon.shape != lat.shape or not (np.all(np.abs(lat) <= 90) and np.all(np.abs(lon) <= 360) and block_m > 0):
        raise OptionError("lon and lat must be in degrees and of equal length, and block_m must be positive.")
    point_blocks = compute_block_indices(lon, lat, block_m)
    blocks, inverse, point_counts = np.unique(point_blocks, axis=0, return_inverse=True, return_counts=True)
    if len(blocks) < len(fractions):
        raise DatasetError(f"The points lie in only {len(blocks)} block(s) of {block_m:g} m. Pass a smaller block_m=.")
    hashes = [hash_name(seed, f"{row}/{col}") for row, col in blocks]
    block_splits = assign_groups(hashes, point_counts[:, None].astype(float), fractions)
    return [block_splits[index] for index in inverse.ravel()]
