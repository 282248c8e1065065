"""Ray generation: a pinhole camera, and a nadir orthographic camera."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from vegseg.errors import OptionError
from vegseg.synth.generation.terrain import Bounds, Terrain
from vegseg.synth.validation import check_number

MAX_PIXELS = 4096 * 3072


def check_frame_size(size: tuple[int, int]) -> None:
    """Raise an `OptionError` unless ``size`` is a positive integer width and height with at most `MAX_PIXELS`."""
    if np.shape(size) != (2,) or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
        raise OptionError(f"size must be the width and height in pixels, such as (1920, 1080), not {size!r}.")
    if size[0] * size[1] > MAX_PIXELS:
        raise OptionError(f"size {size} exceeds {MAX_PIXELS / 1e6:.1f} megapixels. For a larger image, use survey.")


@dataclass(frozen=True)
class Camera:
    """A pinhole camera with square pixels and no roll.

    Attributes:
        position: Metres east and north of the world's south-west corner, and the elevation.
        heading_deg: The direction of the top of the image, clockwise from north.
        tilt_deg: The angle from nadir: 0 points straight down, and 90 at the horizon.
        size: The image width and height in pixels.
        fov_deg: The horizontal field of view.
        range_m: The maximum depth. Anything beyond it is rendered as sky.
    """

    position: tuple[float, float, float]
    _: KW_ONLY
    heading_deg: float = 0.0
    tilt_deg: float = 0.0
    size: tuple[int, int] = (1920, 1080)
    fov_deg: float = 70.0
    range_m: float = 600.0

    def __post_init__(self) -> None:
        if np.shape(self.position) != (3,) or not np.isfinite(self.position).all():
            raise OptionError(f"position must be three finite numbers (metres east, north, up), not {self.position!r}.")
        check_frame_size(self.size)
        for name, low, high in (("heading_deg", -360, 360), ("tilt_deg", 0, 100), ("fov_deg", 1, 120)):
            check_number(name, getattr(self, name), low, high)
        check_number("range_m", self.range_m, 1, 3000)

    @property
    def focal_px(self) -> float:
        """The focal length in pixels. The principal point is the image centre."""
        return self.size[0] / 2 / math.tan(math.radians(self.fov_deg) / 2)

    @cached_property
    def axes(self) -> np.ndarray:
        """The rotation matrix. Its rows are the image's right, its down and the optical axis, as east, north and up."""
        heading, tilt = math.radians(self.heading_deg), math.radians(self.tilt_deg)
        forward = np.array([math.sin(heading), math.cos(heading), 0])
        up = np.array([0, 0, 1])
        optical_axis = math.sin(tilt) * forward - math.cos(tilt) * up
        return np.array([right := np.cross(forward, up), np.cross(optical_axis, right), optical_axis])

    def rays(self, rows: np.ndarray, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins, relative to `position`, and the directions of the rays through pixel centres.

        Directions are scaled so that the ray parameter equals the depth in metres.

        Args:
            rows: The row index of each pixel, as a 1-D array.
            cols: The column index of each pixel, with the same length.
        """
        x, y = ((index + 0.5 - side / 2) / self.focal_px for index, side in zip((cols, rows), self.size, strict=True))
        directions = (np.column_stack([x, y, np.ones(len(rows))]) @ self.axes).astype(np.float32)
        return np.zeros_like(directions), directions

    def spacing_m(self, points: np.ndarray) -> np.ndarray:
        """Return the distance between adjacent rays at each point.

        Args:
            points: Metres east, north and up, shaped (..., 3).
        """
        return np.asarray(np.linalg.norm(points - self.position, axis=-1) / self.focal_px)

    def sees(self, centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return a mask of the bounding spheres that may intersect the view frustum.

        Args:
            centres: The sphere centres in metres east, north and up, shaped (count, 3).
            radii: The sphere radii in metres, shaped (count,).
        """
        right, down, depth = self.axes @ (centres - self.position).T
        visible_mask = depth - radii < self.range_m
        for offset, side in zip((right, down), self.size, strict=True):
            slope = side / 2 / self.focal_px
            visible_mask &= np.abs(offset) - slope * depth < radii * math.hypot(1, slope)
        return np.asarray(visible_mask)

    def outline(self, lowest_m: float) -> np.ndarray:
        """Return east and north of the camera and of the endpoints of a 9 x 9 grid of rays that spans the image.

        Args:
            lowest_m: The elevation at which a ray ends, unless it reaches ``range_m`` first.
        """
        cols, rows = np.meshgrid(*(np.linspace(-0.5, side - 0.5, 9) for side in self.size))
        directions = self.rays(rows.ravel(), cols.ravel())[1]
        depths = (max(self.position[2] - lowest_m, 0) / (-directions[:, 2:]).clip(1e-9)).clip(max=self.range_m)
        return np.asarray(np.vstack([(0, 0), (depths * directions)[:, :2]]) + self.position[:2])

    def bounds(self, terrain: Terrain) -> Bounds:
        """Return west, south, east and north of the area over which the rays can pass.

        Args:
            terrain: The ``terrain`` of the world.
        """
        bounds = (0.0, 0.0, *terrain.size_m)
        for _ in range(4):  # each iteration finds the minimum elevation in a smaller area
            points = self.outline(terrain.get_elevation_range(bounds)[0])
            bounds = (*points.min(axis=0), *points.max(axis=0))
        return bounds


@dataclass(frozen=True)
class OrthographicCamera:
    """Vertical rays on a north-up grid, with the interface of `Camera`.

    ``position`` is the north-west corner of the grid, above all geometry.
    """

    position: tuple[float, float, float]
    size: tuple[int, int]
    step_m: float
    range_m = 1e6

    def rays(self, rows: np.ndarray, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins, relative to ``position``, and the directions of the rays at ``rows`` and ``cols``."""
        origins = (np.column_stack([cols + 0.5, -rows - 0.5, 0 * rows]) * self.step_m).astype(np.float32)
        return origins, np.tile(np.array([0, 0, -1], np.float32), (len(rows), 1))

    def spacing_m(self, points: np.ndarray) -> np.ndarray:
        """Return the constant distance between adjacent rays for each of ``points``."""
        return np.full(points.shape[:-1], self.step_m)

    def sees(self, centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Cull no sphere within the bounds and their margin, so that adjacent blocks have the same shadows."""
        return np.ones(len(centres), bool)

    def bounds(self, terrain: Terrain) -> Bounds:
        """Return the bounds of the ray grid, which are independent of ``terrain``."""
        west, north, _ = self.position
        return west, north - self.size[1] * self.step_m, west + self.size[0] * self.step_m, north
