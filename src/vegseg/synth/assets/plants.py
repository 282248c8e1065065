"""Procedural meshes of trees, shrubs, grass and crops."""

import numpy as np

from vegseg.synth.assets.meshes import Leaves, Mesh, build_tubes, normalize_vectors

_UP = np.array([0.0, 0.0, 1.0])
_BARK = 1  # mesh part index


def _build_leaves(
    rng: np.random.Generator,
    centres: np.ndarray,
    mean_normals: np.ndarray,
    tones: np.ndarray,
    area_m2: float,
    *,
    mean_axes: np.ndarray | None = None,
    aspect_ratio: float = 1.3,
) -> Leaves:
    normals = normalize_vectors(mean_normals + 0.36 * rng.standard_normal(centres.shape))
    length_axes = rng.standard_normal(centres.shape) * 0.4 + (0 if mean_axes is None else mean_axes)
    width_axes = normalize_vectors(np.cross(normals, length_axes))
    axes = np.stack([np.cross(width_axes, normals), width_axes], axis=1)
    tones = tones + 0.13 * rng.standard_normal(len(centres))
    return Leaves(centres.astype(np.float32), axes.astype(np.float32), tones.astype(np.float32), area_m2, aspect_ratio)


def _sample_spherical_cap(rng: np.random.Generator, count: int, min_z: float) -> np.ndarray:
    """Return ``count`` stratified, jittered directions on the unit sphere above ``min_z``."""
    z = 1 - (1 - min_z) * (np.arange(count) + rng.random(count)) / count
    azimuth = 2.4 * np.arange(count) + rng.normal(0, 0.35, count)
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z])


def build_broadleaf(
    rng: np.random.Generator,
    *,
    height_m: float,
    radius_m: float,
    depth_m: float,
    branch_count: int,
    lobe_m: float,
    flatness: float = 0.7,
    leaf_area_index: float = 4.6,
    leaf_m2: float = 0.006,
    taper: float = 0.0,
    leaf_aspect_ratio: float = 1.3,
) -> Mesh:
    """Build a trunk with branches, each of which ends in a crown lobe of leaf clusters.

    Args:
        rng: The source of all random variation.
        height_m: The total height.
        radius_m: The crown radius.
        depth_m: The vertical distance from the crown's widest level to its top.
        branch_count: The number of branches, and so of crown lobes.
        lobe_m: The lobe radius.
        flatness: The ratio of height to width of lobes and leaf clusters.
        leaf_area_index: The ratio of leaf area to the ground area below the crown.
        leaf_m2: The area of the smallest rendered leaf.
        taper: The fraction by which the crown radius decreases towards the top.
        leaf_aspect_ratio: The ratio of leaf length to leaf width.
    """
    directions = _sample_spherical_cap(rng, branch_count, -0.62)
    azimuth = np.arctan2(directions[:, 1], directions[:, 0])
    phases = rng.uniform(0, 7, 3)
    harmonics = ((1, 0.13), (2, 0.12), (3, 0.09))
    asymmetry = 1 + sum(amplitude * np.cos(k * azimuth + phases[k - 1]) for k, amplitude in harmonics)
    radii = (radius_m - 0.6 * lobe_m) * asymmetry * (1 - taper * directions[:, 2].clip(0))
    crown_z = height_m - depth_m
    lobes = directions * np.column_stack([radii, radii, np.full(branch_count, depth_m - lobe_m * flatness)])
    lobes = lobes * rng.uniform(0.72, 1.08, (branch_count, 1)) + crown_z * _UP
    lobe_radii = lobe_m * rng.uniform(0.6, 1.25, (branch_count, 1, 1))
    twig_axes = normalize_vectors(rng.standard_normal((branch_count, 14, 3)) + 0.5 * directions[:, None] + 0.5 * _UP)
    clusters = lobes[:, None] + twig_axes * lobe_radii * (1, 1, flatness) * rng.uniform(0.55, 1, (branch_count, 14, 1))

    area = leaf_area_index * np.pi * radius_m**2
    leaf_count = min(int(area / leaf_m2), 32_000)
    branch = rng.integers(branch_count, size=leaf_count)
    cluster = rng.integers(14, size=leaf_count)
    jitter = rng.standard_normal((leaf_count, 3)).clip(-2, 2) * 0.2 * lobe_m * (1, 1, 0.75 * flatness)
    tones = rng.normal(0, 0.1, branch_count)[branch] + rng.normal(0, 0.07, (branch_count, 14))[branch, cluster]
    normals = 0.35 * _UP + 0.6 * twig_axes[branch, cluster] + 0.45 * directions[branch]
    centres = clusters[branch, cluster] + jitter
    mesh = Mesh(_build_leaves(rng, centres, normals, tones, area, aspect_ratio=leaf_aspect_ratio))

    trunk_radius = 0.014 * height_m
    trunk = [-_UP, 0.6 * crown_z * _UP, (crown_z + 0.4 * depth_m) * _UP]
    mesh.add_solid(build_tubes(trunk, trunk_radius * np.array([1.2, 0.9, 0.2])), _BARK)
    forks = np.outer((lobes[:, 2] - 1.1 * np.hypot(*lobes.T[:2])).clip(0.45 * crown_z, crown_z + 0.3 * depth_m), _UP)
    midpoints = (forks + lobes) / 2 + rng.normal(0, 0.06 * radius_m, lobes.shape) - 0.08 * radius_m * _UP
    branches = build_tubes(np.stack([forks, midpoints, lobes], axis=1), trunk_radius * np.array([0.36, 0.24, 0.1]), 3)
    mesh.add_solid(branches, _BARK, thickness_m=0.4 * trunk_radius)
    twigs = np.stack(np.broadcast_arrays(lobes[:, None], clusters), axis=2)[:, ::2]
    mesh.add_solid(build_tubes(twigs, trunk_radius * np.array([0.09, 0.03]), 2), _BARK, thickness_m=0.06 * trunk_radius)
    return mesh


def build_conifer(rng: np.random.Generator, *, height_m: float, radius_m: float) -> Mesh:
    """Build a conical tree with whorls of drooping, needled branches."""
    branch_count = 130
    # The relative depth in the crown: 0 at the tip, and 1 at the lowest whorl.
    depth = np.sqrt((np.arange(branch_count) + rng.random(branch_count)) / branch_count) ** 1.3
    azimuth = 2.4 * np.arange(branch_count) + rng.normal(0, 0.4, branch_count)
    lengths = radius_m * (0.05 + 0.95 * depth**0.95) * rng.uniform(0.68, 1.15, branch_count)
    directions = np.column_stack([np.cos(azimuth), np.sin(azimuth), 0.3 - 0.65 * depth])
    bases = np.outer(height_m * (1 - 0.8 * depth), _UP)
    area = 5 * np.pi * radius_m**2
    leaf_count = int(area / 0.006)
    branch = rng.choice(branch_count, leaf_count, p=lengths**1.5 / (lengths**1.5).sum())
    axial = rng.beta(2.2, 1.3, (leaf_count, 1))
    lateral = rng.uniform(-1, 1, (leaf_count, 1))
    lateral_axes = np.cross(directions[branch], _UP)
    offsets = axial * directions[branch] + 0.42 * lateral * axial * (1.08 - axial) * 2 * lateral_axes
    centres = bases[branch] + lengths[branch, None] * offsets
    centres[:, 2] -= 0.3 * np.abs(lateral[:, 0]) * rng.random(leaf_count)
    tones, leaf_axes = 0.6 * (axial[:, 0] - 0.65), directions[branch] + lateral * lateral_axes
    normals = 0.7 * _UP + 0.8 * directions[branch]
    mesh = Mesh(_build_leaves(rng, centres, normals, tones, area, mean_axes=leaf_axes, aspect_ratio=3))
    mesh.add_solid(build_tubes([-_UP, height_m * _UP], [0.013 * height_m, 0.01]), _BARK)
    branches = np.stack([bases, bases + 0.8 * lengths[:, None] * directions], 1)
    mesh.add_solid(build_tubes(branches, [0.03, 0.01], 2), _BARK, thickness_m=0.02)
    return mesh


def build_hedge(rng: np.random.Generator) -> Mesh:
    """Build a 1.5 m segment of trimmed hedge."""
    shell = rng.uniform(-1, 1, (1500, 3))
    shell[:, 1:] /= np.abs(shell[:, 1:]).max(axis=1, keepdims=True) ** 0.7
    centres = shell * (0.75, 0.5, 0.8) + 0.9 * _UP + rng.normal(0, 0.05, shell.shape)
    return Mesh(_build_leaves(rng, centres, shell * (0, 0.5, 0.5) + 0.5 * _UP, np.zeros(len(shell)), 8.0))


def build_tuft(
    rng: np.random.Generator, *, height_m: float, radius_m: float, blade_count: int, blade_m2: float
) -> Mesh:
    """Build long leaves that arch outward from one point, as in grass and maize."""
    azimuth, relative_z = rng.uniform(0, 7, blade_count), rng.uniform(0.35, 0.85, blade_count)
    directions = np.column_stack([np.cos(azimuth), np.sin(azimuth), rng.uniform(-0.1, 0.9, blade_count)])
    offsets = directions * (1, 1, 0) * radius_m * rng.uniform(0.3, 0.7, (blade_count, 1))
    centres, area = offsets + np.outer(relative_z * height_m, _UP), blade_count * blade_m2
    normals = 1.6 * (_UP - directions * (1, 1, 0) * directions[:, 2:])
    return Mesh(_build_leaves(rng, centres, normals, relative_z - 0.6, area, mean_axes=2 * directions, aspect_ratio=5))


def build_log(rng: np.random.Generator) -> Mesh:
    """Build a fallen trunk with branch stubs."""
    mesh, half_length = Mesh(), rng.uniform(3, 6)
    path = np.linspace((-half_length, 0, 0.3), (half_length, 0, 0.25), 6) + rng.normal(0, 0.06, (6, 3))
    mesh.add_solid(build_tubes([path[0], *path, path[-1]], [0, *np.linspace(0.28, 0.1, 6), 0], 7))
    bases = path[rng.integers(2, 6, 7)]
    tips = bases + np.abs(rng.normal(0, 0.6, (7, 3))) * (1, 0, 0.6) + rng.normal(0, 0.9, (7, 1)) * (0, 1, 0)
    mesh.add_solid(build_tubes(np.stack([bases, tips], axis=1), [0.07, 0.025], 4), thickness_m=0.09)
    return mesh


def build_snag(rng: np.random.Generator) -> Mesh:
    """Build a standing dead tree."""
    mesh, height = Mesh(), rng.uniform(13, 19)
    mesh.add_solid(build_tubes([-_UP, 0.6 * height * _UP, height * _UP + rng.normal(0, 0.4, 3)], [0.3, 0.2, 0.06], 6))
    bases = np.outer(rng.uniform(0.45, 0.9, 11) * height, _UP)
    directions = _sample_spherical_cap(rng, 11, 0.2)
    for radius, length in ((0.1, 2.2), (0.055, 1.3), (0.03, 0.8)):
        tips = bases + length * directions * rng.uniform(0.6, 1.3, (len(bases), 1))
        mesh.add_solid(build_tubes(np.stack([bases, tips], 1), [radius, 0.55 * radius], 3), thickness_m=1.6 * radius)
        bases, directions = tips.repeat(2, axis=0), directions.repeat(2, axis=0)
        directions = normalize_vectors(directions + rng.normal(0, 0.5, directions.shape))
    return mesh
