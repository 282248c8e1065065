"""The block layout of a world: a rotated, gently warped grid that divides it into blocks.

Plan coordinates ``(u, v)`` are metres along the two axes of that grid. World coordinates ``(x, y)`` are metres east and
north.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vegseg.synth.generation.terrain import Bounds
from vegseg.synth.noise import derive_seed, sample_uniform

BLOCK_M = (120.0, 80.0)

_WARP_AMPLITUDE_M, _WARP_SCALE_M = 11.0, 105.0
_ROAD_INTERVAL_BLOCKS = (5, 6)


class PlanPoints(NamedTuple):
    """Points in plan coordinates, with the indices of each point's block and its coordinates within that block."""

    u: np.ndarray
    v: np.ndarray
    block_i: np.ndarray
    block_j: np.ndarray
    local_u: np.ndarray
    local_v: np.ndarray

    @classmethod
    def from_coordinates(cls, u: np.ndarray, v: np.ndarray) -> "PlanPoints":
        """Create points from plan coordinates."""
        block_i, block_j = np.floor(u / BLOCK_M[0]), np.floor(v / BLOCK_M[1])
        local_u = (u - block_i * BLOCK_M[0]).astype(np.float32)
        local_v = (v - block_j * BLOCK_M[1]).astype(np.float32)
        return cls(u, v, block_i.astype(int), block_j.astype(int), local_u, local_v)

    def select_subset(self, mask: np.ndarray) -> "PlanPoints":
        """Return the points where ``mask`` is true."""
        return PlanPoints(*(values[mask] for values in self))

    def compute_road_masks(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each axis, a mask of points ``low`` to ``high`` metres from a block edge with a rural road."""
        return (
            (self.block_i % _ROAD_INTERVAL_BLOCKS[0] == 1) & (self.local_u >= low) & (self.local_u < high),
            (self.block_j % _ROAD_INTERVAL_BLOCKS[1] == 0) & (self.local_v >= low) & (self.local_v < high),
        )


class GroundCover(NamedTuple):
    """The ground cover at an array of points.

    Attributes:
        surface: The index in `MATERIALS`.
        tone: The position in that material's reflectance range.
        brightness: A reflectance multiplier that draws lines and crop rows.
    """

    surface: np.ndarray
    tone: np.ndarray
    brightness: np.ndarray


class Sites(NamedTuple):
    """Candidate positions, in plan coordinates, for instances of one asset.

    Attributes:
        asset_name: The asset. None selects the biome's ``lining``.
        surfaces: The surfaces on which an instance may be placed. If empty, the biome's ``surfaces``.
        mask: Which candidates to use.
        rotation: In radians, anticlockwise from the u axis. By default random.
        scale: One factor for all three axes, or one for each axis, shaped (sites, 3).
    """

    asset_name: str | None
    surfaces: tuple[str, ...]
    u: np.ndarray
    v: np.ndarray
    mask: Any = True
    rotation: Any = None
    scale: Any = 1.0


@dataclass(frozen=True)
class BlockLayout:
    """The invertible transform between world coordinates and plan coordinates."""

    seed: int

    @property
    def angle(self) -> float:
        """The direction of the u axis, in radians."""
        return derive_seed(self.seed, "angle") / 2**32 * math.pi

    def _compute_warp(self, coordinate: np.ndarray, axis: int) -> np.ndarray:
        phase = derive_seed(self.seed, "bend", axis) % 628 / 100
        return np.asarray(_WARP_AMPLITUDE_M * np.sin(coordinate / _WARP_SCALE_M + phase))

    def transform_to_plan(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert world coordinates to plan coordinates."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        v = y * cos - x * sin
        u = x * cos + y * sin + self._compute_warp(v, 0)
        return u, v + self._compute_warp(u, 1)

    def transform_to_world(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert plan coordinates to world coordinates."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        v = v - self._compute_warp(u, 1)
        u = u - self._compute_warp(v, 0)
        return u * cos - v * sin, u * sin + v * cos

    def transform_bounds(self, bounds: Bounds) -> Bounds:
        """Return bounds in plan coordinates that contain ``bounds``, which are in world coordinates."""
        u, v = self.transform_to_plan(*np.meshgrid(np.linspace(*bounds[::2], 33), np.linspace(*bounds[1::2], 33)))
        margin = min((bounds[2] - bounds[0] + bounds[3] - bounds[1]) / 200, 2 * _WARP_AMPLITUDE_M) + 1
        return u.min() - margin, v.min() - margin, u.max() + margin, v.max() + margin

    def sample_uniform(self, salt: object, i: Any, j: Any = 0) -> np.ndarray:
        """Return a value in [0, 1) for each block, lot or other index pair. Each ``salt`` gives independent values."""
        return sample_uniform(derive_seed(self.seed, salt), i, j)


def list_cells(bounds: Bounds, step_u: float, step_v: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, along each axis, of all grid cells that intersect ``bounds``."""
    i, j = (
        np.arange(math.floor(low / step), math.floor(high / step) + 1)
        for low, high, step in zip(bounds[:2], bounds[2:], (step_u, step_v), strict=True)
    )
    return np.tile(i, len(j)), np.repeat(j, len(i))
