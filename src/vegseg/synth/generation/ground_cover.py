"""The ground cover at any position, and its reflectance."""

import math

import numpy as np

from vegseg.synth.assets.materials import MATERIALS, get_reflectance_ranges, interpolate_reflectance
from vegseg.synth.generation import fields, streets
from vegseg.synth.generation.block_layout import GroundCover, PlanPoints
from vegseg.synth.generation.world import World
from vegseg.synth.noise import derive_seed, sample_fractal_noise, sample_uniform_noise

_ROCK, _MEADOW = map(MATERIALS.index, ("rock", "grass_meadow"))
# By prefix of the surface name: the amplitude of tone noise at metre scale, and of brightness at centimetre scale.
_NOISE_BY_PREFIX = {
    "grass_lawn": (0.15, 0.1),
    "grass": (0.2, 0.16),
    "crop": (0.11, 0.13),
    "ground_litter": (0.24, 0.26),
    "ground": (0.13, 0.13),
    "rock": (0.26, 0.15),
    "water": (0.08, 0.02),
    "": (0.08, 0.035),
}
_NOISE_AMPLITUDES = np.array(
    [next(pair for key, pair in _NOISE_BY_PREFIX.items() if name.startswith(key)) for name in MATERIALS], np.float32
)


def compute_cover(world: World, x: np.ndarray, y: np.ndarray, spacing_m: float = 1) -> tuple[np.ndarray, GroundCover]:
    """Return the biome index and the ground cover at each position, for the ray spacing ``spacing_m``."""
    points = PlanPoints.from_coordinates(*world.plan.transform_to_plan(x, y))
    biome_indices = world.biome_at(x, y, points)
    surfaces = np.array([MATERIALS.index(biome.ground) for biome in world.biomes], np.uint8)
    cover = GroundCover(surfaces[biome_indices], np.full(x.shape, 0.42, np.float32), np.ones(x.shape, np.float32))
    grass_fraction = np.array([biome.grassy for biome in world.biomes])[biome_indices]
    if (mask := grass_fraction > 0).any():
        is_grass, seed = mask.copy(), derive_seed(world.seed, "grassy")
        is_grass[mask] = sample_uniform_noise(seed, x[mask], y[mask], 11, 7, 0.8) < grass_fraction[mask]
        cover.surface[is_grass], cover.brightness[is_grass] = _MEADOW, 0.7
    rock_deg = np.array([biome.rock_deg for biome in world.biomes])[biome_indices]
    if (mask := rock_deg < 90).any():
        slope = np.degrees(np.arccos(world.terrain.compute_normals(x[mask], y[mask])[:, 2]))
        jitter = 2 * sample_fractal_noise(derive_seed(world.seed, "outcrops"), x[mask], y[mask], 5, 4, 0.65)
        cover.surface[mask] = np.where(slope + jitter > rock_deg[mask], _ROCK, cover.surface[mask])
    for biome_index, biome in enumerate(world.biomes):
        if biome.pattern and (mask := biome_indices == biome_index).any():
            biome_points, biome_cover = points.select_subset(mask), GroundCover(*(values[mask] for values in cover))
            if biome.pattern == "streets":
                streets.paint_cover(world.plan, biome_points, biome_cover)
            else:
                fields.paint_cover(world.plan, biome_points, biome_cover, season=world.season, spacing_m=spacing_m)
            for values, biome_values in zip(cover, biome_cover, strict=True):
                values[mask] = biome_values
    if world.roads:
        streets.paint_roads(cover, points, *points.compute_road_masks(*streets.ROAD_M))
    return biome_indices, cover


def sample_texture(world: World, x: np.ndarray, y: np.ndarray, spacing_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return coarse and fine texture noise. The fine noise has the octaves that the ray spacing can resolve."""
    octaves = int(np.clip(math.log2(1 / spacing_m) + 1, 1, 5))
    fine = sample_fractal_noise(derive_seed(world.seed, "grain"), x, y, 0.9, octaves, 1.05) * math.sqrt(octaves / 5)
    return sample_fractal_noise(derive_seed(world.seed, "patches"), x, y, 22, 5, 0.75), fine


def compute_ground_reflectance(world: World, cover: GroundCover, coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
    """Return the reflectance of ``cover`` with the noise from `sample_texture`, shaped (points, 4)."""
    tone_amplitude, brightness_amplitude = _NOISE_AMPLITUDES[cover.surface].T
    tone = cover.tone + tone_amplitude * (coarse + 0.5 * fine)
    reflectance = interpolate_reflectance(get_reflectance_ranges(world.season)[cover.surface], tone)
    return np.asarray(reflectance * (cover.brightness * np.exp(brightness_amplitude * fine))[:, None])
