"""The placement of asset instances. The result at a position is independent of the queried bounds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vegseg.synth.assets.catalog import Asset, resolve_asset
from vegseg.synth.assets.materials import MATERIALS
from vegseg.synth.generation.biomes import Layer
from vegseg.synth.generation.block_layout import Sites, list_cells
from vegseg.synth.generation.ground_cover import compute_cover
from vegseg.synth.generation.terrain import Bounds
from vegseg.synth.generation.world import PATTERNS, World
from vegseg.synth.noise import derive_seed, sample_uniform, sample_uniform_noise

_CLUSTERED_FRACTION = 0.55
_CLUSTER_SIZE_M = 45


class AssetInstances(NamedTuple):
    """Instances of one asset.

    Attributes:
        positions: Metres east, north and up, shaped (instances, 3).
        rotations: In radians, anticlockwise from east.
        scales: A factor for each axis, shaped (instances, 3).
        ids: Integers in [1, 2**53) that are unique within the world.
    """

    asset: Asset
    positions: np.ndarray
    rotations: np.ndarray
    scales: np.ndarray
    ids: np.ndarray

    def sample_uniform(self, salt: str) -> np.ndarray:
        """Return a value in [0, 1) for each instance, which depends only on its id and on ``salt``."""
        return sample_uniform(derive_seed(0, salt), self.ids & 0xFFFFFF, self.ids >> 24)

    def select_subset(self, mask: np.ndarray) -> "AssetInstances":
        """Return the instances where ``mask`` is true."""
        return AssetInstances(self.asset, *(values[mask] for values in self[1:]))


def generate_instances(world: World, bounds: Bounds, spacing_m: float = 0) -> Iterator[AssetInstances]:
    """Yield ``world.objects`` and the instances within ``bounds``, omitting layers too small for ``spacing_m``."""
    bounds = (max(bounds[0], 0), max(bounds[1], 0), min(bounds[2], world.size_m[0]), min(bounds[3], world.size_m[1]))
    if bounds[0] >= bounds[2] or bounds[1] >= bounds[3]:
        return
    for object_index, (asset, x, y) in enumerate(world.objects):
        position = np.array([[x, y, world.terrain.height(x, y)]])
        yield AssetInstances(asset, position, np.zeros(1), np.ones((1, 3)), np.array([object_index + 1]))
    for biome_index, biome in enumerate(world.biomes):
        for index, layer in enumerate(biome.layers):
            if any(asset.seen_m >= spacing_m for asset in layer.assets):
                seed = derive_seed(world.seed, biome_index, index)
                yield from _scatter_layer(world, biome_index, layer, seed, bounds)
        if biome.pattern:
            plan_bounds = world.plan.transform_bounds(bounds)
            for index, sites in enumerate(PATTERNS[biome.pattern].generate_sites(world.plan, plan_bounds, spacing_m)):
                seed = derive_seed(world.seed, biome_index, "sites", index)
                yield from _populate_sites(world, biome_index, sites, seed, bounds)


def _scatter_layer(world: World, biome_index: int, layer: Layer, seed: int, bounds: Bounds) -> Iterator[AssetInstances]:
    """Place one instance in each cell of a grid with staggered rows, jittered as far as ``layer.spacing_m`` allows."""
    step, max_jitter = layer.step_m, layer.step_m - layer.spacing_m
    i, j = list_cells((bounds[0] - step, *bounds[1:]), step, step)
    x = (i + sample_uniform(seed, j)) * step + max_jitter * sample_uniform(seed + 1, i, j)
    y = j * step + max_jitter * sample_uniform(seed + 2, i, j)
    mask = _is_in_bounds(x, y, bounds) & (sample_uniform_noise(seed + 3, x, y, layer.patch_m, 2) >= layer.gaps)
    x, y = x[mask], y[mask]
    mask = _is_on_surface(world, biome_index, layer.on, x, y)
    x, y = x[mask], y[mask]
    slope = np.degrees(np.arccos(world.terrain.compute_normals(x, y)[:, 2]))
    elevation = world.terrain.height(x, y)
    mask = (slope >= layer.slope_deg[0]) & (slope <= layer.slope_deg[1])
    mask &= (elevation >= layer.elevation_m[0]) & (elevation <= layer.elevation_m[1])
    scales = np.full((mask.sum(), 3), layer.scale)
    yield from _create_instances(world, layer.assets, seed, x[mask], y[mask], None, scales)


def _populate_sites(
    world: World, biome_index: int, sites: Sites, seed: int, bounds: Bounds
) -> Iterator[AssetInstances]:
    weights = world.biomes[biome_index].lining if sites.asset_name is None else {resolve_asset(sites.asset_name): 1.0}
    u, v, mask, rotations = map(np.ravel, np.broadcast_arrays(sites.u, sites.v, sites.mask, sites.rotation))
    x, y = world.plan.transform_to_world(u, v)
    indices = np.flatnonzero(mask & _is_in_bounds(x, y, bounds))
    if weights:
        indices = indices[_is_on_surface(world, biome_index, sites.surfaces, x[indices], y[indices])]
    if not weights or not len(indices):
        return
    u, v, x, y, rotations = (values[indices] for values in (u, v, x, y, rotations))
    if sites.rotation is not None:
        forward_x, forward_y = world.plan.transform_to_world(u + np.cos(rotations), v + np.sin(rotations))
        rotations = np.arctan2(forward_y - y, forward_x - x)
    scales = np.broadcast_to(sites.scale, (len(mask), 3))[indices]
    yield from _create_instances(world, weights, seed, x, y, None if sites.rotation is None else rotations, scales)


def _is_in_bounds(x: np.ndarray, y: np.ndarray, bounds: Bounds) -> np.ndarray:
    return np.asarray((x >= bounds[0]) & (y >= bounds[1]) & (x < bounds[2]) & (y < bounds[3]))


def _is_on_surface(world: World, biome_index: int, surfaces: Sequence[str], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the positions in the biome and on one of ``surfaces``, or of its defaults if that is empty."""
    biome_indices, cover = compute_cover(world, x, y)
    allowed_surfaces = [MATERIALS.index(name) for name in surfaces or world.biomes[biome_index].surfaces]
    return np.asarray((biome_indices == biome_index) & np.isin(cover.surface, allowed_surfaces))


def _create_instances(
    world: World,
    weights: Mapping[Asset, float],
    seed: int,
    x: np.ndarray,
    y: np.ndarray,
    rotations: np.ndarray | None,
    scales: np.ndarray,
) -> Iterator[AssetInstances]:
    # An id encodes the position, quantised to 4 mm, in 23 bits per axis, and the layer in 7 bits.
    east, north = (x * 256).astype(np.int64), (y * 256).astype(np.int64)
    ids = (seed % 127 + 1) << 46 | north << 23 | east
    selector, clustering, size, width, angle = (sample_uniform(seed + 4 + offset, east, north) for offset in range(5))
    cluster_selector = sample_uniform_noise(seed + 9, x, y, _CLUSTER_SIZE_M)
    selector = np.where(clustering < _CLUSTERED_FRACTION, cluster_selector, selector)
    asset_indices = np.searchsorted(np.cumsum(list(weights.values()))[:-1], selector, side="right")
    positions = np.column_stack([x, y, world.terrain.height(x, y)])
    rotations = 2 * np.pi * angle if rotations is None else rotations
    for asset_index, asset in enumerate(weights):
        if (mask := asset_indices == asset_index).any():
            low, high = asset.sizes
            factors = (low + (high - low) * size ** (3 if asset.lies else 1))[:, None] * scales
            factors[:, :2] *= 1 + 0.24 * (width[:, None] - 0.5) * (low < high)
            yield AssetInstances(asset, positions, rotations, factors, ids).select_subset(mask)
