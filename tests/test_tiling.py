import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vegseg.errors import OptionError
from vegseg.tiling import TileBlender, Window, compute_blend_weights, compute_overlapping_tiles, split_window

side_lengths = st.integers(1, 150)


def count_coverage(windows, region):
    counts = np.zeros(region.shape, int)
    for window in windows:
        assert window.intersect(region) == window
        counts[window.to_slices(region)] += 1
    return counts


@given(side_lengths, side_lengths, side_lengths)
def test_blocks_cover_each_pixel_once(height, width, size):
    region = Window(3, 5, height, width)
    assert (count_coverage(split_window(region, size), region) == 1).all()


@given(st.integers(1, 900), st.integers(8, 300), st.floats(0, 0.9))
def test_tiles_cover_every_pixel_with_minimum_overlap(length, size, overlap_fraction):
    """The edges must be covered even if the region is smaller than a tile or not a multiple of the stride."""
    region, overlap = Window(7, 2, 5, length), int(size * overlap_fraction)
    tiles = compute_overlapping_tiles(region, size, overlap)
    assert count_coverage(tiles, region).min() >= 1
    assert all(tile.width <= size for tile in tiles)
    assert all(tiles[index - 1].right - tiles[index].col >= overlap for index in range(1, len(tiles)))


def test_overlap_equal_to_tile_size_raises():
    with pytest.raises(OptionError, match="overlap"):
        compute_overlapping_tiles(Window(0, 0, 9, 9), 64, 64)


def test_blend_weights_are_positive_and_peak_at_the_centre():
    """Uniform weights cause tile seams, and zero weights cause NaN probabilities."""
    weights = compute_blend_weights((512, 512), 200)
    assert weights.dtype == np.float32
    assert 0 < weights[0, 0] < weights[0, 256] < weights[50, 256] < weights[256, 256] == 1


@given(side_lengths, side_lengths, st.integers(16, 64), st.integers(0, 15), st.integers(1, 40))
def test_rolling_blend_equals_full_size_accumulation(height, width, size, overlap, step):
    rng, region = np.random.default_rng(0), Window(0, 0, height, width)
    tiles = [
        (tile, rng.random((2, *tile.shape), np.float32) if rng.random() < 0.8 else None)
        for tile in compute_overlapping_tiles(region, size, overlap)
    ]
    sums, weights = np.zeros((2, height, width)), np.zeros((height, width))
    for tile, probabilities in tiles:
        if probabilities is not None:
            sums[:, *tile.to_slices()] += probabilities * compute_blend_weights(tile.shape, overlap)
            weights[tile.to_slices()] += compute_blend_weights(tile.shape, overlap)
    expected = sums / np.where(weights > 0, weights, 1)
    blend = TileBlender(region, 2, tiles, overlap)
    for block in split_window(region, step, 50):
        np.testing.assert_allclose(blend.read(block), expected[:, *block.to_slices()], atol=1e-5)


def test_blend_buffers_only_unfinished_rows():
    """Scene-sized accumulators would exhaust memory."""
    region = Window(0, 0, 5000, 40)
    blend = TileBlender(
        region, 1, ((tile, np.ones((1, *tile.shape))) for tile in compute_overlapping_tiles(region, 64, 8)), 8
    )
    for block in split_window(region, 32, 40):
        blend.read(block)
        assert blend._sums.shape[1] <= 32 + 64
