"""Flight paths: waypoints, and evenly spaced camera positions on a spline through them."""

import math
from collections.abc import Sequence

import numpy as np

from vegseg.errors import OptionError

MAX_FRAMES = 99_999


def plan_flight_lines(size_m: tuple[float, float], footprint_m: tuple[float, float]) -> np.ndarray:
    """Return the waypoints of adjacent north-south flight lines, with a margin that keeps frames inside the world."""
    margin = min(0.8 * max(footprint_m), 0.45 * min(size_m))
    east = np.arange(margin, size_m[0] - margin, footprint_m[0])
    north = np.linspace(margin, size_m[1] - margin, max(math.ceil(2 * (size_m[1] - 2 * margin) / footprint_m[0]), 2))
    return np.array([(x, y) for line_index, x in enumerate(east) for y in north[:: 1 - 2 * (line_index % 2)]])


def sample_path(waypoints: Sequence[Sequence[float]] | np.ndarray, spacing_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return positions ``spacing_m`` apart on a cubic spline through ``waypoints``, and their headings in degrees."""
    from scipy.interpolate import CubicSpline

    points = np.asarray(waypoints, float)
    knots = np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()]
    knots, unique_indices = np.unique(knots, return_index=True)  # removes consecutive duplicate waypoints
    if len(knots) < 2:
        return points[:1], np.zeros(1)
    spline = CubicSpline(knots, points[unique_indices], bc_type="natural")
    dense_parameters = np.interp(np.arange(64 * (len(knots) - 1) + 1) / 64, np.arange(len(knots)), knots)
    arc_lengths = np.r_[0, np.linalg.norm(np.diff(spline(dense_parameters), axis=0), axis=1).cumsum()]
    position_count = min(int(arc_lengths[-1] / spacing_m + 1e-9) + 1, MAX_FRAMES + 1)
    parameters = np.interp(spacing_m * np.arange(position_count), arc_lengths, dense_parameters)
    return spline(parameters), np.degrees(np.arctan2(*spline(parameters, 1).T)) % 360


def parse_waypoints(path: Sequence[Sequence[float]], size_m: tuple[float, float]) -> np.ndarray:
    """Return ``path`` as an array. Raise an `OptionError` if it is malformed, empty or outside the world."""
    try:
        points = np.asarray(path, float)
    except (TypeError, ValueError):
        points = np.empty((0, 0))
    if points.shape[1:] != (2,) or not len(points) or not ((points >= 0) & (points <= size_m)).all():
        raise OptionError(
            f"path must be points in metres east and north, from (0, 0) to ({size_m[0]:.0f}, {size_m[1]:.0f}), such as "
            f"[(100, 100), (300, 200)], not {str(path)[:80]}."
        )
    return points
