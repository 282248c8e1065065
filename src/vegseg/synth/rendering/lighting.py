"""Direct sunlight, skylight and one-bounce indirect light, in red, green, blue and near-infrared."""

import numpy as np

from vegseg.synth.assets.meshes import normalize_vectors
from vegseg.synth.noise import compile_kernel
from vegseg.synth.rendering.embree_scene import OCCLUSION_RADIUS_M, RenderScene

SKY_RADIANCE = np.array([0.25, 0.31, 0.4, 0.2], np.float32)
"""The radiance of the sky near the horizon."""
PATH_RADIANCE = np.array([0.007, 0.009, 0.014, 0.004], np.float32)
"""The radiance that the atmosphere adds to an image from high altitude."""

_SKY_FRACTION = np.array([0.15, 0.19, 0.27, 0.08], np.float32)  # of the irradiance on level ground
_LEAF_TRANSMISSION = np.array([0.3, 0.4, 0.15, 0.7], np.float32)
_GROUND_REFLECTANCE = np.array([0.11, 0.1, 0.06, 0.28], np.float32)
_OCCLUDER_IRRADIANCE = 0.55  # assumed for the surfaces that occlude the sky
_EXPOSURE = np.array([3.1, 3.1, 3.1, 1.3])


def _compute_sphere_samples() -> np.ndarray:
    """Return 16 points on the unit sphere, one per pixel of a 4 x 4 tile. Added to a normal, they are Lambertian."""
    order = np.array([0, 8, 2, 10, 12, 4, 14, 6, 3, 11, 1, 9, 15, 7, 13, 5])
    z, azimuth = 1 - (order + 0.5) / 8, 2.39996 * order
    radius = np.sqrt(1 - z**2)
    return np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z]).astype(np.float32)


def compute_direct_light(
    scene: RenderScene, points: np.ndarray, normals: np.ndarray, is_leaf: np.ndarray
) -> np.ndarray:
    """Return the solar irradiance at ``points``. Leaves that are lit from behind transmit a fraction of it."""
    sun = scene.world.sun.astype(np.float32)
    cosine = normals @ sun
    indices = np.flatnonzero((cosine > 0) | is_leaf)
    in_shadow = scene.is_occluded(points[indices] + 0.03 * sun, np.tile(sun, (len(indices), 1)), scene.shadow_range_m)
    indices = indices[~in_shadow]
    light = np.zeros((len(points), 4), np.float32)
    light[indices] = np.where(cosine[indices, None] > 0, 1, -_LEAF_TRANSMISSION) * cosine[indices, None]
    return np.asarray(light * ((1 - _SKY_FRACTION) / max(sun[2], 0.6)))


def sample_ambient_light(
    scene: RenderScene, points: np.ndarray, normals: np.ndarray, is_leaf: np.ndarray, sample_indices: np.ndarray
) -> np.ndarray:
    """Return the light at each point from one of 16 directions: from the sky, or from the surface that occludes it."""
    hemisphere_axes = np.where(is_leaf[:, None], np.array([0, 0, 1], np.float32), normals)
    directions = normalize_vectors(hemisphere_axes + _compute_sphere_samples()[sample_indices])
    triangle_indices = scene.trace_rays(points + 0.02 * directions, directions, OCCLUSION_RADIUS_M)["primID"]
    instance_indices, reflectance = scene.get_surfaces(triangle_indices)
    reflectance[instance_indices < 0] = _GROUND_REFLECTANCE
    is_sky = (triangle_indices < 0) & (directions[:, 2] > 0)
    return np.where(is_sky[:, None], _SKY_FRACTION, _OCCLUDER_IRRADIANCE * reflectance + 0.06 * _SKY_FRACTION)


@compile_kernel
def filter_ambient_light(light: np.ndarray, depth: np.ndarray, spacing_per_m: float, spacing_m: float) -> np.ndarray:
    """Average ``light`` over the pixels of similar depth in each 4 x 4 window, which contains all 16 directions.

    The ray spacing at a pixel is ``spacing_m + spacing_per_m * depth``.
    """
    (height, width), out = depth.shape, np.zeros_like(light)
    for row in range(height):
        for col in range(width):
            centre_depth, sample_count = depth[row, col], 0
            tolerance = max(0.6, 6 * (spacing_m + spacing_per_m * centre_depth))
            for sample_row in range(max(row - 2, 0), min(row + 2, height)):
                for sample_col in range(max(col - 2, 0), min(col + 2, width)):
                    if abs(depth[sample_row, sample_col] - centre_depth) < tolerance:
                        sample_count += 1
                        for band in range(4):
                            out[row, col, band] += light[sample_row, sample_col, band]
            for band in range(4):
                out[row, col, band] /= max(sample_count, 1)
    return out


def apply_tone_mapping(radiance: np.ndarray) -> np.ndarray:
    """Convert band-first radiance to uint8 like a camera, with gamma encoding and highlight compression."""
    levels = np.arange(4096) / 4095 * 1.2 * _EXPOSURE[:, None]
    lookup_tables = np.rint(255 * (levels / (1 + levels**3) ** (1 / 3)) ** (1 / 1.75)).clip(1).astype(np.uint8)
    indices = (radiance * np.float32(4095 / 1.2) + np.float32(0.5)).clip(0, 4095).astype(np.uint16)
    return np.stack([table[band] for table, band in zip(lookup_tables, indices, strict=True)])
