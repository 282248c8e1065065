"""The triangle mesh of an asset at any level of detail, and the geometric primitives that it is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

_LEAF_AREA_PX = 9.0
_MIN_LEAF_COUNT = 60
_MIN_THICKNESS_PX = 0.3
_TWIG_AREA_FRACTION = 0.3


class Leaves(NamedTuple):
    """Leaves in random order, so that any prefix of them, scaled up, approximates the whole foliage.

    Attributes:
        centres: The leaf positions, shaped (leaves, 3).
        axes: Each leaf's unit length and width vectors, shaped (leaves, 2, 3).
        tones: Each leaf's offset from the plant's tone, which is its position in the material's reflectance range.
        area_m2: The total leaf area.
        aspect_ratio: The ratio of leaf length to leaf width.
    """

    centres: np.ndarray
    axes: np.ndarray
    tones: np.ndarray
    area_m2: float
    aspect_ratio: float = 1.3


class LodMesh(NamedTuple):
    """A mesh at one level of detail (LOD): triangles shaped (count, 3, 3), each with a part index and a tone offset."""

    triangles: np.ndarray
    part_indices: np.ndarray
    tones: np.ndarray


@dataclass
class Mesh:
    """The geometry of an asset in metres, with its base at the origin. Leaves use the material of part 0."""

    leaves: Leaves | None = None
    _solids: list[tuple[np.ndarray, int, float, float]] = field(default_factory=list)

    def add_solid(self, triangles: Any, part_index: int = 0, *, thickness_m: float = np.inf, tone: float = 0) -> None:
        """Add a solid. Levels of detail that are too coarse to resolve ``thickness_m`` omit it."""
        self._solids.append((np.asarray(triangles, np.float32), part_index, thickness_m, tone))

    @cached_property
    def extent_m(self) -> tuple[float, float]:
        """The radius around the vertical axis, and the height."""
        vertices = [triangles.reshape(-1, 3) for triangles, *_ in self._solids]
        points = np.concatenate(vertices + ([self.leaves.centres] if self.leaves else []))
        return float(np.hypot(points[:, 0], points[:, 1]).max()), float(points[:, 2].max())

    def build_lod(self, spacing_m: float, *, leafless: bool = False) -> LodMesh:
        """Return the triangles for the ray spacing ``spacing_m``.

        The total leaf area is independent of the spacing. With ``leafless``, twigs replace the leaves.
        """
        components = [
            (triangles, np.full(len(triangles), part_index, np.uint8), np.full(len(triangles), tone, np.float32))
            for triangles, part_index, thickness_m, tone in self._solids
            if thickness_m >= _MIN_THICKNESS_PX * spacing_m
        ]
        if leaves := self.leaves:
            target_count = leaves.area_m2 / (_LEAF_AREA_PX * spacing_m**2)
            leaf_count = int(np.clip(target_count, _MIN_LEAF_COUNT, len(leaves.centres)))
            area = leaves.area_m2 / leaf_count * (_TWIG_AREA_FRACTION if leafless else 1)
            length = np.sqrt(2 * area * (14 if leafless else leaves.aspect_ratio))
            outline = np.array([(2 / 3, 0), (-1 / 3, 0.5), (-1 / 3, -0.5)]) * (length, 2 * area / length)
            triangles = leaves.centres[:leaf_count, None] + outline.astype(np.float32) @ leaves.axes[:leaf_count]
            components.append((triangles, np.zeros(leaf_count, np.uint8), leaves.tones[:leaf_count]))
        return LodMesh(*map(np.concatenate, zip(*components, strict=True)))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale the vectors along the last axis to unit length."""
    return np.asarray(vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors)).clip(1e-20)[..., None])


def triangulate_grid(points: Any) -> np.ndarray:
    """Return two triangles for each cell of the vertex grids ``points``, shaped (..., rows, columns, 3)."""
    grid = np.asarray(points, np.float32)
    a, b, c, d = grid[..., :-1, :-1, :], grid[..., :-1, 1:, :], grid[..., 1:, :-1, :], grid[..., 1:, 1:, :]
    return np.stack([a, b, d, a, d, c], axis=-2).reshape(-1, 3, 3)


def build_tubes(paths: Any, radii: Any, side_count: int = 5) -> np.ndarray:
    """Return the triangles of uncapped tubes along ``paths``, shaped (..., points, 3), with one radius per point."""
    paths = np.asarray(paths, float)
    tangent = normalize_vectors(paths[..., -1:, :] - paths[..., :1, :])
    normal = normalize_vectors(np.cross(tangent, (0.31, 0.95, 0.02)))
    angles = np.linspace(0, 2 * np.pi, side_count + 1)[:, None]
    ring = np.cos(angles) * normal[..., None, :] + np.sin(angles) * np.cross(tangent, normal)[..., None, :]
    return triangulate_grid(paths[..., None, :] + np.asarray(radii)[..., None, None] * ring)


def loft_rectangles(sections: Sequence[tuple[float, float, float]], x: float = 0, y: float = 0) -> np.ndarray:
    """Return the triangles that connect horizontal rectangles centred on ``(x, y)``, each as (length, width, z)."""
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) / 2
    return triangulate_grid([[(x + a * length, y + b * width, z) for a, b in corners] for length, width, z in sections])


def build_box(length: float, width: float, bottom: float, top: float, x: float = 0, y: float = 0) -> np.ndarray:
    """Return the triangles of an axis-aligned box without a bottom face."""
    return loft_rectangles([(length, width, bottom), (length, width, top), (length, 0, top)], x, y)
