"""Procedural meshes of rocks, buildings and cars."""

from itertools import pairwise

import numpy as np

from vegseg.synth.assets.meshes import Mesh, build_box, loft_rectangles, normalize_vectors, triangulate_grid

_ROOF, _WALL, _GLASS, _FIXTURE = range(4)  # mesh part indices
_FOUNDATION_M = -3.0  # walls extend below the ground, so that there is no gap on a slope


def build_rock(rng: np.random.Generator) -> Mesh:
    """Build a boulder: a sphere clipped by random planes."""
    mesh = Mesh()
    zenith, azimuth = np.meshgrid(np.linspace(0, 2.3, 7), np.linspace(0, 2 * np.pi, 12), indexing="ij")
    sphere = np.stack([np.sin(zenith) * np.cos(azimuth), np.sin(zenith) * np.sin(azimuth), np.cos(zenith)], axis=-1)
    planes = normalize_vectors(rng.standard_normal((22, 3))) / rng.uniform(0.6, 1.0, (22, 1))
    vertices = sphere / (sphere @ planes.T).max(axis=-1, keepdims=True).clip(0.8)
    mesh.add_solid(triangulate_grid(vertices * (1.25, 0.9, 0.75)))
    return mesh


def _add_walls(mesh: Mesh, length: float, width: float, height: float, x: float = 0, y: float = 0) -> None:
    mesh.add_solid(loft_rectangles([(length, width, _FOUNDATION_M), (length, width, height)], x, y), _WALL)
    for sill_z in np.arange(1, height - 1.5, 2.8):
        for offset in np.arange(1.5 - length / 2, length / 2 - 1, 2.4):
            mesh.add_solid(build_box(1.2, width + 0.06, sill_z, sill_z + 1.3, x + offset, y), _GLASS, thickness_m=0.05)
        for offset in (-width / 4, width / 4):
            mesh.add_solid(build_box(length + 0.06, 1.2, sill_z, sill_z + 1.3, x, y + offset), _GLASS, thickness_m=0.05)


def _build_pitched_roof(
    length: float, width: float, eaves_z: float, rise: float, hip: float, row_count: int
) -> list[np.ndarray]:
    """Return the triangles of each row of roof tiles, from the eaves to the ridge, which is parallel to ``length``."""
    fractions = np.linspace(0, 1, row_count + 1)
    sections = [(length - hip * width * t, width * (1 - t), eaves_z + rise * t) for t in fractions]
    return [loft_rectangles(sections[row : row + 2]) for row in range(row_count)]


def build_house(rng: np.random.Generator) -> Mesh:
    """Build a 12 x 9 m house with a gabled or hipped roof, an optional cross wing, and skylights or solar panels."""
    mesh = Mesh()
    eaves_z = float(rng.choice([3.0, 5.6]))
    rise = rng.uniform(2.4, 3.6)
    hip = float(rng.choice([0.0, 0.9]))
    _add_walls(mesh, 11.2, 8.2, eaves_z + 0.1)
    for row, triangles in enumerate(_build_pitched_roof(12, 9, eaves_z, rise, hip, 14)):
        mesh.add_solid(triangles, tone=0.1 * (row % 2) + rng.normal(0, 0.03))
    mesh.add_solid(build_box(12 - 9 * hip, 0.3, eaves_z + rise - 0.1, eaves_z + rise + 0.06), tone=0.3)
    if not hip:
        gables = [[(x, -4.3, eaves_z), (x, 4.3, eaves_z), (x, 0, eaves_z + rise - 0.1)] for x in (-6.01, 6.01)]
        mesh.add_solid(gables, _WALL)
    wing_x = float(rng.choice([-2.4, 2.4]))
    if rng.random() < 0.55:
        _add_walls(mesh, 4.2, 4, eaves_z + 0.1, wing_x, 3.6)
        for row, triangles in enumerate(_build_pitched_roof(7.5, 5, eaves_z, 0.62 * rise, 0.7, 8)):
            mesh.add_solid(triangles[..., [1, 0, 2]] + (wing_x, 2.3, 0), tone=0.1 * (row % 2))
    mesh.add_solid(build_box(0.8, 0.6, eaves_z, eaves_z + rise + 0.6, -wing_x / 2, 0.9), _WALL, tone=-0.4)
    is_solar = rng.random() < 0.3
    for x in np.arange(-2.4, 2, 1.1) if is_solar else rng.uniform(-2.5, 1.5, 2):
        ys = (-3.9, -2.0 + 0.3 * (not hip)) if is_solar else (-3.0, -2.1)
        panel = [[(x + dx, y, eaves_z + rise * (1 + y / 4.5) + 0.08) for dx in (0, 1 if is_solar else 0.7)] for y in ys]
        mesh.add_solid(triangulate_grid(panel), _FIXTURE if is_solar else _GLASS)
    return mesh


def build_flat_roof_building(
    rng: np.random.Generator, *, length_m: float, width_m: float, storeys: tuple[int, int]
) -> Mesh:
    """Build a building with a flat roof in strips, a parapet, vents and skylights."""
    mesh, height = Mesh(), 2.8 * rng.integers(*storeys, endpoint=True) + 0.6
    _add_walls(mesh, length_m, width_m, height)
    parapet = [(length_m, width_m, height), (length_m - 0.7, width_m - 0.7, height)]
    mesh.add_solid(loft_rectangles([*parapet, (*parapet[1][:2], height - 0.4)]), _FIXTURE)
    edges = np.linspace(-length_m / 2, length_m / 2, round(length_m / 1.5))
    for strip in pairwise(edges):
        corners = [[(x, y, height - 0.4) for x in strip] for y in (-width_m / 2, width_m / 2)]
        mesh.add_solid(triangulate_grid(corners), tone=rng.normal(0, 0.04))
    for x, y in rng.uniform(-0.4, 0.4, (rng.integers(4, 10), 2)) * (length_m, width_m):
        length, width = rng.uniform(0.6, 2.6, 2)
        mesh.add_solid(build_box(length, width, height - 0.4, height + rng.uniform(0.2, 1.4), x, y), _FIXTURE)
    for x in edges[3:-3:5] if rng.random() < 0.6 else ():
        mesh.add_solid(build_box(1.1, width_m / 4, height - 0.4, height - 0.1, x), _GLASS)
    return mesh


def build_shed(rng: np.random.Generator) -> Mesh:
    """Build a garden shed."""
    mesh = Mesh()
    mesh.add_solid(loft_rectangles([(3.6, 2.6, _FOUNDATION_M), (3.6, 2.6, 2.1)]), _WALL)
    mesh.add_solid(_build_pitched_roof(4, 3, 2, rng.uniform(0.3, 0.9), 0, 1)[0])
    return mesh


def build_car(rng: np.random.Generator) -> Mesh:
    """Build a car that is oriented along the x axis."""
    mesh, length, roof_length = Mesh(), rng.uniform(4, 4.8), rng.uniform(1.4, 2.3)
    body = [(length, 1.75, 0.15), (length, 1.8, 0.65), (length - 0.35, 1.6, 0.9), (length - 0.35, 0, 0.93)]
    mesh.add_solid(loft_rectangles(body))
    mesh.add_solid(loft_rectangles([(roof_length + 1.2, 1.58, 0.9), (roof_length, 1.25, 1.42)], -0.35), 1)
    mesh.add_solid(loft_rectangles([(roof_length, 1.25, 1.42), (roof_length - 0.2, 0, 1.47)], -0.35))
    return mesh
