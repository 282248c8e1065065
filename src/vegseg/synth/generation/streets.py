"""The town pattern: streets along two edges of each block, and lots with buildings, gardens and car parks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vegseg.synth.assets.materials import MATERIALS
from vegseg.synth.generation.block_layout import BLOCK_M, BlockLayout, GroundCover, PlanPoints, Sites, list_cells
from vegseg.synth.generation.terrain import Bounds

ROAD_M = (3.2, 9.8)
"""The distances from a block edge at which the asphalt starts and ends."""

ASSETS = ("building_house", "building_flats", "building_hall", "building_shed", "car", "hedge")
SURFACES = ("road_asphalt", "road_marking", "road_pavement", "road_track", "water", "water_pool", "grass_lawn")

_ASPHALT, _MARKING, _PAVEMENT, _TRACK, _WATER, _POOL, _LAWN = map(MATERIALS.index, SURFACES)
_STREET_M, _PAVEMENT_M, _BAY_M = 13.0, 1.8, 2.5
_INNER_M = np.subtract(BLOCK_M, _STREET_M)
_HOUSES, _FLATS, _HALL, _PARK = range(4)  # block types
_BLOCK_TYPE_CDF = np.cumsum([0.66, 0.14, 0.08])
# For each block type: the lot counts along u and v, and a building's length, width and setback from the street.
_LOT_COUNTS = np.array([(6, 2), (2, 2), (1, 1), (1, 1)])
_BUILDINGS_M = np.array([(12, 9, 5), (36, 13, 12), (62, 30, 27), (0, 0, 0)], np.float32)


class _Lots(NamedTuple):
    """The lot that contains each point.

    Attributes:
        i: The lot's index along u.
        j: The lot's index along v.
        s: The point's offset along the street from the centre of the building.
        t: The point's distance from the street.
        direction: 1 where ``t`` increases with v, and -1 where it decreases.
        scale: The scale factors of the building's length and width.
        setback: The distance from the street to the building.
    """

    block_type: np.ndarray
    i: np.ndarray
    j: np.ndarray
    s: np.ndarray
    t: np.ndarray
    direction: np.ndarray
    scale: np.ndarray
    setback: np.ndarray


def _sample_block_types(layout: BlockLayout, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    return np.searchsorted(_BLOCK_TYPE_CDF, layout.sample_uniform("kind of block", i, j))


def _locate_lots(layout: BlockLayout, points: PlanPoints) -> _Lots:
    block_type = _sample_block_types(layout, points.block_i, points.block_j)
    width, depth = (_INNER_M / _LOT_COUNTS)[block_type].T
    inner_u, inner_v = (points.local_u - _STREET_M).clip(0), (points.local_v - _STREET_M).clip(0)
    column, row = (inner_u // width).astype(int), (inner_v // depth).astype(int)
    i, j = 8 * points.block_i + column, 4 * points.block_j + row
    scales = [0.8 + 0.3 * layout.sample_uniform("length", i, j), 0.85 + 0.3 * layout.sample_uniform("width", i, j)]
    s = inner_u - (column + 0.5) * width + 1.3 * _sample_driveway_side(layout, i, j)
    t = np.where(row, _INNER_M[1] - inner_v, inner_v)
    setback = _BUILDINGS_M[block_type, 2] + 3 * layout.sample_uniform("setback", i, j) * (block_type == _HOUSES)
    return _Lots(block_type, i, j, s, t, 1 - 2 * row, np.stack(scales, axis=-1), setback)


def _sample_driveway_side(layout: BlockLayout, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Return -1 or 1 for each lot: the side of the house on which the driveway is."""
    return np.where(layout.sample_uniform("side", i, j) < 0.5, -1, 1)


def paint_roads(cover: GroundCover, points: PlanPoints, v_road: np.ndarray, u_road: np.ndarray) -> None:
    """Overwrite ``cover`` in place with asphalt that has a dashed centre line and lighter wheel tracks.

    ``v_road`` and ``u_road`` are masks of the points on roads parallel to the v axis and to the u axis.
    """
    roads = (v_road, u_road, points.local_u, points.v), (u_road, v_road, points.local_v, points.u)
    for mask, cross_road, lateral, axial in roads:
        offset = np.abs(lateral[mask] - sum(ROAD_M) / 2)
        on_centre_line = (offset < 0.07) & (axial[mask] % 8 < 3) & ~cross_road[mask]
        cover.surface[mask] = np.where(on_centre_line, _MARKING, _ASPHALT)
        cover.tone[mask] = 0.45 + 0.1 * np.cos(offset * 3.7 + 3) * ~cross_road[mask]
        cover.brightness[mask] = 1


def paint_cover(layout: BlockLayout, points: PlanPoints, cover: GroundCover) -> None:
    """Overwrite ``cover`` in place with the town's surfaces."""
    lots = _locate_lots(layout, points)
    s, t, (surface, tone, brightness), (_, _, block_i, block_j, local_u, local_v) = lots.s, lots.t, cover, points
    half_length, depth = (_BUILDINGS_M[lots.block_type, :2] * lots.scale / (2, 1)).T
    rear_offset, side = t - lots.setback - depth, _sample_driveway_side(layout, lots.i, lots.j)
    tone[:] = layout.sample_uniform("lawn", lots.i, lots.j) ** 1.5
    brightness[:] = 1 + 0.03 * np.sign(np.sin(4 * s)) * (tone < 0.3)  # mowing stripes

    def set_surface(mask: np.ndarray, material_index: int, salt: str) -> None:
        surface[mask], brightness[mask] = material_index, 1
        tone[mask] = layout.sample_uniform(salt, lots.i[mask], lots.j[mask])

    is_house, is_flats, is_hall, is_park = (lots.block_type == value for value in (_HOUSES, _FLATS, _HALL, _PARK))
    apron = (np.abs(s) < half_length + 0.7) & (t > lots.setback - 0.9) & (rear_offset < 1.2)
    set_surface(apron & ~is_park, _PAVEMENT, "paving")
    set_surface(is_house & (np.abs(s * side - half_length - 1.4) < 1.5) & (rear_offset < -2), _PAVEMENT, "paving")
    path_or_patio = (np.abs(s) < 0.5) & (rear_offset < 0) | (np.abs(s + side) < 3) & (np.abs(rear_offset) < 4)
    set_surface(is_house & path_or_patio, _PAVEMENT, "paving")
    has_pool = is_house & (layout.sample_uniform("pool", lots.i, lots.j) < 0.1)
    set_surface(has_pool & (np.abs(s) < 4.2) & (np.abs(rear_offset - 6.5) < 2.7), _PAVEMENT, "paving")
    set_surface(has_pool & (np.abs(s) < 3.4) & (np.abs(rear_offset - 6.5) < 1.8), _POOL, "pool")
    parking = is_flats & (t < 9.5) & (np.abs(s) < 21) | is_hall & (rear_offset < 5) & (np.abs(s) < 46)
    set_surface(parking & (surface != _PAVEMENT), _ASPHALT, "parking")
    in_bay = (np.abs(t % 16 - 3.5) < 2.4) & (t < lots.setback - 3)
    set_surface(parking & in_bay & (points.u % _BAY_M < 0.12), _MARKING, "marking")
    path_offsets = np.abs(t - 33 - 17 * np.sin(s / 19 + lots.i)), np.abs(s - 22 * np.sin(t / 25 + lots.j) + 9)
    set_surface(is_park & (np.minimum(*path_offsets) < 1.2), _TRACK, "path")
    pond = np.hypot((s - 24) / 1.5, t - 30) + 2 * np.sin(s / 5) + 1.5 * np.sin(t / 4) < 12
    set_surface(is_park & pond & (layout.sample_uniform("pond", block_i, block_j) < 0.5), _WATER, "pond")

    road_masks, verge_masks = (
        [(lateral >= low) & (lateral < high) for lateral in (local_u, local_v)]
        for low, high in (ROAD_M, (_PAVEMENT_M, _STREET_M - _PAVEMENT_M))
    )
    street, junction = (local_u < _STREET_M) | (local_v < _STREET_M), (local_u < _STREET_M) & (local_v < _STREET_M)
    surface[street], tone[street] = _PAVEMENT, 0.35
    brightness[street] = 1 - 0.15 * ((local_u[street] % 1.8 < 0.05) | (local_v[street] % 1.8 < 0.05))
    verge = (verge_masks[0] | verge_masks[1]) & ~junction & (layout.sample_uniform("verge", block_i, block_j) < 0.7)
    surface[verge], tone[verge], brightness[verge] = _LAWN, 0.55, 1
    paint_roads(cover, points, *road_masks)
    zebra_crossing = road_masks[1] & (np.abs(local_u - 15) < 1.6) & (local_v % 1.1 < 0.55)
    surface[zebra_crossing & (layout.sample_uniform("zebra", block_i, block_j) < 0.4)] = _MARKING


def generate_sites(layout: BlockLayout, bounds: Bounds, spacing_m: float) -> Iterator[Sites]:
    """Yield the sites of buildings, cars, hedges and street trees within ``bounds``, in plan coordinates."""
    i, j = list_cells(bounds, *BLOCK_M)
    block_types = _sample_block_types(layout, i, j)
    for block_type, building_name in enumerate(ASSETS[:3]):
        column, row = (indices.ravel() for indices in np.indices(_LOT_COUNTS[block_type]))
        width, depth = _INNER_M / _LOT_COUNTS[block_type]
        u = (i[block_types == block_type, None] * BLOCK_M[0] + _STREET_M + (column + 0.5) * width).ravel()
        v = (j[block_types == block_type, None] * BLOCK_M[1] + _STREET_M + (row + 0.5) * depth).ravel()
        lots = _locate_lots(layout, PlanPoints.from_coordinates(u, v))
        front_v, side = v - lots.direction * lots.t, _sample_driveway_side(layout, lots.i, lots.j)
        half_length, building_depth = (_BUILDINGS_M[block_type, :2] * lots.scale / (2, 1)).T
        scale = np.column_stack([lots.scale, lots.scale.mean(axis=1)])
        rotation = np.pi * (lots.direction < 0)
        centre_v = front_v + lots.direction * (lots.setback + building_depth / 2)
        yield Sites(building_name, ("road_pavement",), u - lots.s, centre_v, True, rotation, scale)
        if block_type == _HOUSES:
            sample = layout.sample_uniform("extras", lots.i, lots.j)
            car_u, car_v = u - lots.s + side * (half_length + 1.6), front_v + 3.6 * lots.direction
            yield Sites("car", ("road_pavement",), car_u, car_v, sample < 0.5, rotation + np.pi / 2)
            shed_u, shed_v = u + 5.5 * side, front_v + 30.5 * lots.direction
            yield Sites("building_shed", (), shed_u, shed_v, sample % 0.2 < 0.08, rotation)
            offsets, edge_u = np.arange(0.5, 24) * 1.38, u[:, None] - width / 2
            side_hedge = np.broadcast_arrays(edge_u + 0.3, front_v[:, None] + np.outer(lots.direction, offsets))
            yield Sites("hedge", (), side_hedge[0], side_hedge[1], (sample % 0.03 < 0.015)[:, None], np.pi / 2)
            rear_hedge = np.broadcast_arrays(edge_u + offsets[:13], (front_v + 33 * lots.direction)[:, None])
            yield Sites("hedge", (), rear_hedge[0], rear_hedge[1], (sample % 0.007 < 0.003)[:, None], 0.0)

    bay_index, edge = list_cells(bounds, _BAY_M, BLOCK_M[1])
    for t in (3.5, 19.5, _INNER_M[1] - 3.5):
        points = PlanPoints.from_coordinates((bay_index + 0.5) * _BAY_M, edge * BLOCK_M[1] + _STREET_M + t)
        is_occupied = (layout.sample_uniform(("bay", t), bay_index, edge) < 0.5) & (points.local_u > _STREET_M)
        yield Sites("car", ("road_asphalt",), points.u, points.v, is_occupied, np.pi / 2)
    for axis in (0, 1):
        for asset_name, step, edge_offsets in (("car", 6.0, (4.3, 8.7)), (None, 10.0, (2.5, 10.5))):
            for offset in edge_offsets:
                index, edge = list_cells(bounds, *np.roll([step, BLOCK_M[1 - axis]], axis))[:: 1 - 2 * axis]
                coordinates = (index + 0.5) * step, edge * BLOCK_M[1 - axis] + offset
                points = PlanPoints.from_coordinates(*coordinates[:: 1 - 2 * axis])
                near_junction = (points.local_u, points.local_v)[axis] < _STREET_M + 4
                sample = layout.sample_uniform((asset_name, axis, offset), index, edge) + near_junction
                if asset_name:
                    yield Sites(asset_name, ("road_asphalt",), points.u, points.v, sample < 0.16, axis * np.pi / 2)
                else:
                    is_avenue = layout.sample_uniform(("avenue", axis), points.block_i, points.block_j) < 0.5
                    yield Sites(None, ("grass_lawn",), points.u, points.v, is_avenue & (sample < 0.8), None, 0.72)
