"""The farmland pattern: blocks divided into strips of crops, with tracks, hedgerows and orchards."""

from collections.abc import Iterator

import numpy as np

from vegseg.synth.assets.materials import MATERIALS
from vegseg.synth.generation.block_layout import BLOCK_M, BlockLayout, GroundCover, PlanPoints, Sites, list_cells
from vegseg.synth.generation.terrain import Bounds

ASSETS = ("shrub", "tree_apple", "crop_maize_plant")
SURFACES = ("crop_wheat", "crop_maize", "crop_beet", "ground_ploughed", "grass_meadow", "grass_dry", "road_track")

_WHEAT, _MAIZE, _BEET, _PLOUGHED, _MEADOW, _DRY, _TRACK = map(MATERIALS.index, SURFACES)
_CROPS = np.array([_WHEAT] * 4 + [_MAIZE] * 3 + [_BEET] + [_PLOUGHED] * 3 + [_MEADOW] * 3 + [_DRY, _MEADOW])
_ORCHARD_INDEX = len(_CROPS) - 1
_MARGIN_M, _ROW_M = 4.0, 0.8


def _locate_fields(layout: BlockLayout, points: PlanPoints) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each point, the index in `_CROPS`, the field's two indices, and whether it is inside the margin."""
    _, _, block_i, block_j, local_u, local_v = points
    is_merged = layout.sample_uniform("joined", block_i // 2, block_j) < 0.45
    width = BLOCK_M[1] / (1 + (layout.sample_uniform("strips", block_i // 2, block_j) * 2.4).astype(int))
    i = np.where(is_merged, block_i & ~1, block_i)
    j = 4 * block_j + (local_v // width).astype(int)
    in_field = (local_v > _MARGIN_M) & (local_v % width > 0.8) & ((local_u > _MARGIN_M) | (i != block_i))
    return (layout.sample_uniform("crop", i, j) * len(_CROPS)).astype(int), i, j, in_field


def paint_cover(layout: BlockLayout, points: PlanPoints, cover: GroundCover, *, season: str, spacing_m: float) -> None:
    """Overwrite ``cover`` in place with the fields. Maize and beet fields are ploughed in winter and spring."""
    crop_indices, i, j, in_field = _locate_fields(layout, points)
    surface = _CROPS[crop_indices]
    if season in ("winter", "spring"):
        surface[(surface == _MAIZE) | (surface == _BEET)] = _PLOUGHED
    is_arable = (surface != _MEADOW) & (surface != _DRY)
    crop_rows = np.cos(2 * np.pi * points.v / _ROW_M) * max(1 - 2 * spacing_m / _ROW_M, 0)
    on_tramline = np.abs(np.abs(points.local_v % 16 - 8) - 0.9) < 0.22
    swaths = layout.sample_uniform("passes", i, np.floor(points.v / 3).astype(int)) - 0.5
    row_contrast = np.where(surface == _WHEAT, 0.04, 0.22)
    brightness = 1 + is_arable * (row_contrast * crop_rows - 0.28 * on_tramline) + 0.09 * swaths
    for target, values in zip(cover, (surface, layout.sample_uniform("ripeness", i, j), brightness), strict=True):
        target[in_field] = values[in_field]
    has_track = layout.sample_uniform("track", points.block_j) < 0.3
    cover.surface[(np.abs(np.abs(points.local_v - 2) - 0.8) < 0.45) & has_track] = _TRACK


def generate_sites(layout: BlockLayout, bounds: Bounds, spacing_m: float) -> Iterator[Sites]:
    """Yield the sites of hedgerows, orchard trees and maize plants within ``bounds``, in plan coordinates."""
    for axis in (0, 1):
        for name, step, probability, scale in (("shrub", 1.6, 0.9, 1.5), (None, 8.0, 0.45, 0.8)):
            index, edge = list_cells(bounds, *np.roll([step, BLOCK_M[1 - axis]], axis))[:: 1 - 2 * axis]
            axial, lateral, sample = (layout.sample_uniform((name, axis, salt), index, edge) for salt in range(3))
            coordinates = (index + axial) * step, edge * BLOCK_M[1 - axis] + 1 + 2 * lateral
            points = PlanPoints.from_coordinates(*coordinates[:: 1 - 2 * axis])
            has_hedge = layout.sample_uniform(("hedgerow", axis), points.block_i, points.block_j) < 0.45
            is_off_track = (axis | (layout.sample_uniform("track", points.block_j) >= 0.3)).astype(bool)
            has_hedge &= ~_locate_fields(layout, points)[3] & is_off_track
            yield Sites(name, (), points.u, points.v, has_hedge & (sample < probability), None, scale)
    i, j = list_cells(bounds, 4.5, 6)
    crop_indices, _, _, in_field = _locate_fields(layout, points := PlanPoints.from_coordinates(4.5 * i, 6.0 * j))
    yield Sites("tree_apple", ("grass_meadow",), points.u, points.v, in_field & (crop_indices == _ORCHARD_INDEX))
    i, j = list_cells(bounds, 0.4, _ROW_M) if spacing_m <= 0.16 else (i[:0], j[:0])
    yield Sites("crop_maize_plant", ("crop_maize",), 0.4 * i, _ROW_M * j, np.abs(_ROW_M * j % 16 - 8) > 0.9)
