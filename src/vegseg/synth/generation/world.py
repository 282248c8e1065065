"""`World`: all state that a seed determines. Geometry is built lazily, for each camera."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from vegseg._utils.files import PathLike
from vegseg._utils.seasons import SEASONS
from vegseg._utils.text_formats import normalize_name
from vegseg.errors import LabelError, OptionError, check_choice
from vegseg.labels import from_colors
from vegseg.schema import IGNORE
from vegseg.synth.assets.catalog import Asset, resolve_asset
from vegseg.synth.generation import fields, streets
from vegseg.synth.generation.biomes import BIOMES, PRESETS, Biome
from vegseg.synth.generation.block_layout import BLOCK_M, BlockLayout, PlanPoints
from vegseg.synth.generation.class_mapping import assign_classes
from vegseg.synth.generation.terrain import MAX_SIZE_M, Terrain
from vegseg.synth.generation.yaml_config import open_world_config
from vegseg.synth.noise import derive_seed, sample_fractal_noise, sample_uniform_noise
from vegseg.synth.validation import check_number

PATTERNS: dict[str | None, Any] = {"streets": streets, "fields": fields}

_MILE_M = 1609.344
_SUN_ELEVATION_RANGES_DEG = {"winter": (24, 34), "spring": (42, 56), "summer": (46, 62), "autumn": (34, 46)}
_COLOR_TOLERANCE = 48


class World:
    """A procedural landscape with its lighting and its classes.

    Args:
        preset: ``"forest"``, ``"farmland"``, ``"town"``, or ``"seggen"`` for the paper's mountains and six classes.
        seed: Determines everything that the other arguments do not specify.
        size_m: The side length of the square world. By default one mile.
        relief_m: The approximate elevation range over one mile.
        dem: A georeferenced elevation raster in metres, instead of ``size_m`` and ``relief_m``.
        biomes: `Biome` objects or names of built-in biomes, instead of those of the preset.
        biome_mask: A north-up image in the biomes' colours, which is scaled to cover the world. By default generated.
        roads: Whether rural roads cross the world.
        objects: Individual instances, each as ``(asset or asset name, metres east, metres north)``.
        labels: ``"vegetation"``, ``"species"``, or a mapping from substrings of asset and surface names to classes.
            The first matching substring applies, and names without a match are background.
        season: Determines the foliage, the crops and the default sun elevation.
        sun_elevation_deg: The sun's angle above the horizon, from 10 to 90.
        sun_azimuth_deg: The sun's direction, clockwise from north.

    Attributes:
        classes: The classes, ordered by id.
        class_ids: The class id of each asset and surface in the world, by name.
        terrain: Its ``height(x, y)`` returns the elevation at ``x`` metres east and ``y`` metres north of the
            south-west corner.
    """

    def __init__(
        self,
        preset: str = "forest",
        *,
        seed: int = 0,
        size_m: float | None = None,
        relief_m: float | None = None,
        dem: PathLike | None = None,
        biomes: Sequence[Biome | str] | None = None,
        biome_mask: PathLike | np.ndarray | None = None,
        roads: bool | None = None,
        objects: Sequence[tuple[Asset | str, float, float]] = (),
        labels: str | Mapping[str, str] | None = None,
        season: str = "summer",
        sun_elevation_deg: float | None = None,
        sun_azimuth_deg: float | None = None,
    ) -> None:
        check_choice("preset", preset, PRESETS)
        check_choice("season", season, SEASONS)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OptionError(f"seed must be a non-negative integer, not {seed!r}.")
        if roads not in (None, True, False):
            raise OptionError(f"roads must be true or false, not {roads!r}.")
        defaults, rng = PRESETS[preset], np.random.default_rng(derive_seed(seed, "sun"))
        self.preset = preset
        self.seed = int(seed)
        self.season = season
        self.plan = BlockLayout(int(seed))
        self.roads = defaults.roads if roads is None else bool(roads)
        self.terrain = _create_terrain(self.seed, size_m, relief_m, defaults.relief_m, dem)
        self.biomes = _resolve_biomes(defaults.biomes if biomes is None else biomes)
        self._biome_mask = None if biome_mask is None else _read_biome_mask(biome_mask, self.biomes)
        self.files = [source for source in (dem, biome_mask) if isinstance(source, PathLike)]
        self.objects = _parse_objects(objects, self.size_m)
        elevation = rng.uniform(*_SUN_ELEVATION_RANGES_DEG[season])
        azimuth = rng.uniform(130, 230)
        self.sun_elevation_deg = round(elevation, 1) if sun_elevation_deg is None else sun_elevation_deg
        self.sun_azimuth_deg = round(azimuth, 1) if sun_azimuth_deg is None else sun_azimuth_deg
        check_number("sun_elevation_deg", self.sun_elevation_deg, 10, 90)
        check_number("sun_azimuth_deg", self.sun_azimuth_deg, -360, 360)

        patterns = [PATTERNS[biome.pattern] for biome in self.biomes if biome.pattern]
        surfaces = {name for biome in self.biomes for name in biome.surfaces}
        surfaces |= {name for pattern in patterns for name in pattern.SURFACES}
        surfaces |= {"rock" for biome in self.biomes if biome.rock_deg < 90}
        surfaces |= {"road_asphalt", "road_marking"} if self.roads else set()
        self.scales = {asset: 1.0 for asset, *_ in self.objects}  # the maximum scale factor of each asset
        for assets, scale in (
            *((map(resolve_asset, pattern.ASSETS), 1.5) for pattern in patterns),
            *((biome.lining, 1.0) for biome in self.biomes),
            *((layer.assets, layer.scale) for biome in self.biomes for layer in biome.layers),
        ):
            self.scales |= {asset: max(scale, self.scales.get(asset, 0)) for asset in assets}
        names = sorted(surfaces | {asset.name for asset in self.scales})
        self.classes, self.class_ids = assign_classes(names, defaults.labels if labels is None else labels)

    @classmethod
    def load(cls, path: PathLike, **changes: Any) -> Self:
        """Create a world from a YAML file.

        Args:
            path: A YAML file whose keys are the arguments of `World`. Paths in it are relative to the file.
            **changes: Arguments of `World` that override the file's values.
        """
        with open_world_config(path, cls) as arguments:
            return cls(**arguments | changes)

    @property
    def size_m(self) -> tuple[float, float]:
        """The extent from west to east, and from south to north."""
        return self.terrain.size_m

    @cached_property
    def extents_m(self) -> tuple[float, float]:
        """Upper bounds on the horizontal radius and on the height of any instance."""
        extents = [
            np.multiply(asset.mesh(variant).extent_m, scale * asset.sizes[1] * 1.12)
            for asset, scale in self.scales.items()
            for variant in range(asset.variants)
        ]
        radius, height = np.max([np.ones(2), *extents], axis=0)
        return float(radius), float(height)

    @property
    def sun(self) -> np.ndarray:
        """The unit vector towards the sun, as east, north and up."""
        elevation, azimuth = math.radians(self.sun_elevation_deg), math.radians(self.sun_azimuth_deg)
        horizontal = math.cos(elevation)
        return np.array([horizontal * math.sin(azimuth), horizontal * math.cos(azimuth), math.sin(elevation)])

    def biome_at(self, x: np.ndarray, y: np.ndarray, spots: PlanPoints | None = None) -> np.ndarray:
        """Return the index in ``biomes`` at each position. In a generated mask, streets and fields fill whole blocks.

        Args:
            x: Metres east of the south-west corner.
            y: Metres north of the south-west corner, with the same shape.
            spots: The same positions in the coordinates of the block layout, if they are already computed.
        """
        if self._biome_mask is not None:
            (row_count, column_count), (width, height) = self._biome_mask.shape, self.size_m
            rows = (row_count * (1 - y / height)).astype(int)
            cols = (column_count * x / width).astype(int)
            return np.asarray(self._biome_mask[rows.clip(0, row_count - 1), cols.clip(0, column_count - 1)])
        weights = np.array([biome.share for biome in self.biomes], float)
        has_pattern = np.array([biome.pattern is not None for biome in self.biomes])
        indices, is_natural = np.zeros(x.shape, np.uint8), np.ones(x.shape, bool)
        if weights[has_pattern].any():
            points = spots or PlanPoints.from_coordinates(*self.plan.transform_to_plan(x, y))
            block_u, block_v = points.block_i * BLOCK_M[0], points.block_j * BLOCK_M[1]
            selector = sample_uniform_noise(derive_seed(self.seed, "blocks"), block_u, block_v, 330, 2)
            indices[:] = np.searchsorted(weights.cumsum()[:-1] / weights.sum(), selector, side="right")
            is_natural = ~has_pattern[indices]
        if (weights := weights * ~has_pattern).any():
            x, y = x[is_natural], y[is_natural]
            jitter = 2.5 * sample_fractal_noise(derive_seed(self.seed, "fringe"), x, y, 7, 3, 0.65)
            selector = sample_uniform_noise(derive_seed(self.seed, "biomes"), x + jitter, y - jitter, 190, 3)
            indices[is_natural] = np.searchsorted(weights.cumsum()[:-1] / weights.sum(), selector, side="right")
        return indices

    def fingerprint(self) -> str:
        """Return a hash of everything that affects a rendered image of the world."""
        digest = hashlib.sha256(self.terrain.nodes.tobytes())
        digest.update(b"" if self._biome_mask is None else self._biome_mask.tobytes())
        for asset in self.scales:
            digest.update(asset.mesh(0).build_lod(1).triangles.round(2).tobytes() + repr(asset.materials).encode())
        settings = (self.seed, self.size_m, self.season, self.roads, self.sun_elevation_deg, self.sun_azimuth_deg)
        digest.update(repr((settings, self.biomes, self.objects, self.classes, self.class_ids)).encode())
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        return (
            f"World({self.preset!r}, seed={self.seed}; {self.size_m[0]:.0f} x {self.size_m[1]:.0f} m in {self.season}; "
            f"biomes {', '.join(biome.name for biome in self.biomes)}; "
            f"classes {', '.join(land_class.name for land_class in self.classes)})"
        )


def check_world(world: object) -> None:
    """Raise an `OptionError` unless ``world`` is a `World`."""
    if not isinstance(world, World):
        raise OptionError(f"world must be a World, such as World('town') or World.load(path), not {world!r}.")


def _create_terrain(
    seed: int, size_m: float | None, relief_m: float | None, default_relief_m: float, dem: PathLike | None
) -> Terrain:
    if dem is not None:
        if size_m is not None or relief_m is not None:
            raise OptionError("dem determines the size and the relief. Remove size_m= and relief_m=.")
        return Terrain.from_dem(dem)
    check_number("size_m", size_m := _MILE_M if size_m is None else size_m, 10, MAX_SIZE_M)
    check_number("relief_m", relief_m := default_relief_m if relief_m is None else relief_m, 0, 1500)
    return Terrain.from_noise(seed, float(size_m), float(relief_m))


def _resolve_biomes(biomes: Sequence[Biome | str]) -> list[Biome]:
    if not isinstance(biomes, list | tuple) or not 0 < len(biomes) < IGNORE:
        raise OptionError(f"biomes must be a list, such as ['broadleaf', 'meadow'], not {biomes!r}.")
    for biome in biomes:
        if not isinstance(biome, Biome):
            check_choice("biome", normalize_name(str(biome)), BIOMES)
    resolved_biomes = [biome if isinstance(biome, Biome) else BIOMES[normalize_name(biome)] for biome in biomes]
    if not any(biome.share for biome in resolved_biomes):
        raise OptionError("Every biome has share=0. Set a positive share for at least one.")
    return resolved_biomes


def _parse_objects(objects: Sequence[Any], size_m: tuple[float, float]) -> list[tuple[Asset, float, float]]:
    for item in objects:
        if not isinstance(item, list | tuple) or len(item) != 3:
            raise OptionError(f"Each item of objects must be [asset, x, y], such as ['beech', 20, 35], not {item!r}.")
        check_number("An object's x", item[1], 0, size_m[0])
        check_number("An object's y", item[2], 0, size_m[1])
    return [(resolve_asset(asset), float(x), float(y)) for asset, x, y in objects]


def _read_biome_mask(mask: PathLike | np.ndarray, biomes: Sequence[Biome]) -> np.ndarray:
    """Convert an RGB image to indices in ``biomes``."""
    colors = {str(index): biome.color for index, biome in enumerate(biomes) if biome.color is not None}
    if len(set(map(tuple, colors.values()))) < len(biomes):
        raise OptionError("With biome_mask, each biome requires a unique color.")
    names = [str(index) for index in range(len(biomes))]
    if (unmatched := np.mean(from_colors(mask, colors, classes=names, max_distance=_COLOR_TOLERANCE) == IGNORE)) > 0.05:
        palette = ", ".join(f"{biome.name} {tuple(biome.color or ())}" for biome in biomes)
        source_name = "biome_mask" if isinstance(mask, np.ndarray) else mask
        raise LabelError(f"{source_name}: {unmatched:.0%} of the pixels match no biome's color. Use only: {palette}.")
    indices = from_colors(mask, colors, classes=names)  # anti-aliased edges are assigned to the nearest colour
    return np.where(indices == IGNORE, 0, indices)
