"""`render`: trace one primary ray per pixel, and record all modalities at its hit point."""

from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np

from vegseg._utils.parallel import map_blocks
from vegseg.schema import IGNORE
from vegseg.synth.assets.materials import MATERIALS
from vegseg.synth.assets.meshes import normalize_vectors
from vegseg.synth.generation.ground_cover import compute_cover, compute_ground_reflectance, sample_texture
from vegseg.synth.generation.world import World
from vegseg.synth.rendering import lighting
from vegseg.synth.rendering.cameras import Camera, OrthographicCamera
from vegseg.synth.rendering.embree_scene import RenderScene
from vegseg.tiling import Window, split_window

_TILE_PX = 192
_LENS_BLUR_PX = 0.6


@dataclass(frozen=True)
class View:
    """A rendered frame. Arrays are band-first, and a pixel comes from the same ray in all of them.

    Attributes:
        camera: The camera that the frame was rendered with.
        radiance: Red, green, blue and near-infrared, as the reflectance of equally bright, level, sunlit ground.
        reflectance: The surface reflectance in the same bands, without lighting.
        depth_m: The distance along the optical axis, not along each ray. It is infinite for the sky.
        labels: Class ids, and 255 for the sky.
        instances: Instance ids, which are the same in every view of a world, and 0 for the ground and the sky.
        normals: The unit normal of the visible side of each surface, as east, north and up.
    """

    camera: Camera | OrthographicCamera
    radiance: np.ndarray
    reflectance: np.ndarray
    depth_m: np.ndarray
    labels: np.ndarray
    instances: np.ndarray
    normals: np.ndarray

    @cached_property
    def image(self) -> np.ndarray:
        """The tone-mapped uint8 image in red, green, blue and near-infrared, with a slight lens blur."""
        blurred = np.stack([cv2.GaussianBlur(band, (3, 3), _LENS_BLUR_PX) for band in self.radiance])
        return lighting.apply_tone_mapping(blurred)

    def depth(self, calibration_m: float) -> np.ndarray:
        """Return the normalised depth of SegGen's equation 1, which decreases linearly from 1 at the camera.

        Args:
            calibration_m: The depth at and beyond which the result is 0.
        """
        return np.asarray((1 - self.depth_m / np.float32(calibration_m)).clip(0, 1))


def render(world: World, camera: Camera | OrthographicCamera) -> View:
    """Ray-trace one frame in memory.

    Args:
        world: The world to render.
        camera: The pose, field of view and image size of the frame.
    """
    scene, (width, height) = RenderScene(world, camera), camera.size
    radiance, reflectance, ambient = (np.zeros((height, width, 4), np.float32) for _ in range(3))
    normals = np.zeros((height, width, 3), np.float32)
    depth = np.zeros((height, width), np.float32)
    labels = np.zeros((height, width), np.uint8)
    instances = np.zeros((height, width), np.int64)
    buffers: list[np.ndarray] = [radiance, reflectance, ambient, normals, depth, labels, instances]
    tiles = split_window(Window(0, 0, height, width), _TILE_PX)
    for tile, tile_arrays in zip(tiles, map_blocks(partial(_render_tile, scene, camera), tiles), strict=True):
        for buffer, values in zip(buffers, tile_arrays, strict=True):
            buffer[tile.to_slices()] = values.reshape(*tile.shape, *buffer.shape[2:])
    spacing_per_m, spacing_m = (1 / camera.focal_px, 0.0) if isinstance(camera, Camera) else (0.0, scene.min_spacing_m)
    radiance += reflectance * lighting.filter_ambient_light(ambient, depth, spacing_per_m, spacing_m)
    if isinstance(camera, Camera):
        is_sky = np.isinf(depth)
        fog = np.where(is_sky, 1, (depth / np.float32(camera.range_m)) ** 6 + depth / np.float32(16_000)).clip(max=1)
        radiance += fog[..., None] * (lighting.SKY_RADIANCE - radiance)
    else:
        radiance += lighting.PATH_RADIANCE
    radiance, reflectance, normals = (values.transpose(2, 0, 1) for values in (radiance, reflectance, normals))
    return View(camera, np.ascontiguousarray(radiance), reflectance, depth, labels, instances, normals)


def _render_tile(scene: RenderScene, camera: Camera | OrthographicCamera, tile: Window) -> tuple[np.ndarray, ...]:
    world = scene.world
    rows, cols = np.indices(tile.shape).reshape(2, -1) + np.array(tile[:2])[:, None]
    origins, directions = camera.rays(rows, cols)
    hits = scene.trace_rays(origins, directions, camera.range_m)
    is_hit = hits["primID"] >= 0
    depth = hits["tfar"] * is_hit
    points, normals = origins + depth[:, None] * directions, normalize_vectors(hits["Ng"])
    normals *= -np.sign(np.einsum("ij,ij->i", normals, directions))[:, None]
    x, y, _ = (points + scene.origin).T

    is_leaf = scene.is_leaf(hits["primID"])
    is_solid = is_hit & ~is_leaf
    coarse, fine = np.zeros((2, len(is_hit)), np.float32)
    coarse[is_solid], fine[is_solid] = sample_texture(world, x[is_solid], y[is_solid], scene.min_spacing_m)
    instance_indices, reflectance = scene.get_surfaces(hits["primID"], 0.06 * (coarse + fine))
    labels, shading_normals = scene.attributes.class_ids[instance_indices], normals.copy()
    if (is_ground := is_hit & (instance_indices < 0)).any():
        cover = compute_cover(world, x[is_ground], y[is_ground], scene.min_spacing_m)[1]
        reflectance[is_ground] = compute_ground_reflectance(world, cover, coarse[is_ground], fine[is_ground])
        labels[is_ground] = np.array([world.class_ids.get(name, 0) for name in MATERIALS], np.uint8)[cover.surface]
        shading_normals[is_ground] = world.terrain.compute_normals(x[is_ground], y[is_ground])
    biased_points = points + np.float32(0.004) * normals
    direct = reflectance * lighting.compute_direct_light(scene, biased_points, shading_normals, is_leaf)
    ambient = lighting.sample_ambient_light(scene, biased_points, shading_normals, is_leaf, 4 * (rows % 4) + cols % 4)
    labels[~is_hit], depth[~is_hit] = IGNORE, np.inf
    return direct, reflectance, ambient, normals, depth, labels, scene.attributes.ids[instance_indices]
