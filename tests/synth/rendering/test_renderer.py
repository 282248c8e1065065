from dataclasses import replace

import numpy as np
import pytest
from helpers import write_tif
from hypothesis import given, settings
from hypothesis import strategies as st

from vegseg.errors import OptionError
from vegseg.synth import Asset, Biome, Camera, World, render
from vegseg.synth.assets.meshes import build_box

SOIL = Biome("plain", "ground_soil")
BOX_MIN, BOX_MAX = np.array([44, 47, 0]), np.array([56, 53, 8])


def create_box_world(**options):
    box = Asset.from_triangles("box", build_box(12, 6, 0, 8), reflectance=(0.1, 0.2, 0.3, 0.4))
    return World(size_m=100, relief_m=0, biomes=[SOIL], objects=[(box, 50, 50)], labels={"box": "box"}, **options)


def compute_ray_directions(heading, tilt, size, fov):
    """Return pinhole ray directions of unit depth, from rotation matrices and independently of `Camera.axes`."""
    (width, height), (yaw, pitch) = size, np.radians([-heading, tilt])
    cols, rows = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    step = 2 * np.tan(np.radians(fov) / 2) / width
    rotation_x = [[1, 0, 0], [0, np.cos(pitch), -np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]]
    rotation_z = [[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]]
    return np.stack([cols * step, -rows * step, -np.ones_like(cols)], -1) @ (np.array(rotation_z) @ rotation_x).T


def intersect_box(origins, directions):
    with np.errstate(all="ignore"):
        slabs = np.stack([(BOX_MIN - origins) / directions, (BOX_MAX - origins) / directions])
    t_near, t_far = slabs.min(axis=0).max(axis=-1), slabs.max(axis=0).min(axis=-1)
    return np.where((t_near < t_far) & (t_near > 0), t_near, np.inf)


@settings(max_examples=12)
@given(st.integers(0, 359), st.integers(0, 70), st.integers(15, 45), st.integers(30, 90))
def test_depth_and_labels_match_the_analytic_solution(heading, tilt, height, fov):
    offset = height * np.tan(np.radians(min(tilt, 40)))
    position = np.array(
        [50.31 - offset * np.sin(np.radians(heading)), 49.63 - offset * np.cos(np.radians(heading)), height]
    )
    view = render(
        create_box_world(), Camera(tuple(position), heading_deg=heading, tilt_deg=tilt, size=(90, 60), fov_deg=fov)
    )
    directions = compute_ray_directions(heading, tilt, (90, 60), fov)
    t_ground = -height / directions[..., 2]
    in_bounds = (t_ground > 0) & (np.abs(position + t_ground[..., None] * directions - 50)[..., :2] < 50).all(axis=-1)
    t_box = intersect_box(position, directions)
    expected_depth = np.minimum(t_box, np.where(in_bounds, t_ground, np.inf))
    expected_labels = np.where(np.isinf(expected_depth), 255, np.isfinite(t_box))
    assert (view.labels == expected_labels).all()
    np.testing.assert_allclose(view.depth_m, expected_depth, atol=1e-3)
    np.testing.assert_allclose(view.depth(80), np.clip(1 - expected_depth / 80, 0, 1), atol=1e-4)
    assert ((view.instances > 0) == (expected_labels == 1)).all()
    np.testing.assert_allclose(view.reflectance[:, expected_labels == 1].T - (0.1, 0.2, 0.3, 0.4), 0, atol=1e-6)
    assert (view.normals[2, expected_labels == 0] > 0.999).all()
    assert (np.einsum("chw,hwc->hw", view.normals, directions)[expected_labels < 255] < 0).all()


@pytest.mark.parametrize(("elevation_deg", "azimuth_deg"), [(45, 180), (25, 250), (60, 100)])
def test_shadow_matches_the_sun_direction(elevation_deg, azimuth_deg):
    position, size = (50, 50, 70), (160, 160)
    world = create_box_world(sun_elevation_deg=elevation_deg, sun_azimuth_deg=azimuth_deg)
    view = render(world, Camera(position, size=size, fov_deg=50))
    elevation, azimuth = np.radians([elevation_deg, azimuth_deg])
    sun = np.array([np.cos(elevation) * np.sin(azimuth), np.cos(elevation) * np.cos(azimuth), np.sin(elevation)])
    in_shadow = np.isfinite(intersect_box(position + 70 * compute_ray_directions(0, 0, size, 50), sun))
    irradiance, is_ground = view.radiance / view.reflectance, view.labels == 0
    assert in_shadow[is_ground].sum() > 100 and ((irradiance[0] < 0.4) != in_shadow)[is_ground].sum() <= 3
    assert (irradiance[2] > 1.2 * irradiance[0])[is_ground & in_shadow].mean() > 0.9  # skylight is blue


@pytest.mark.parametrize("crs", ["EPSG:32631", "EPSG:3857"])
def test_dem_is_rendered_in_true_metres(tmp_path, crs):
    map_scale = 1 if crs == "EPSG:32631" else np.cosh(5_000_000 / 6378137)
    east, north = np.meshgrid(np.arange(60) * 2.0 + 1, np.arange(40)[::-1] * 2.0 + 1)
    heights = (300 + 0.25 * east - 0.1 * north).astype("float32")
    heights[0, :2] = -9999
    world = World(dem=write_tif(tmp_path / "dem.tif", heights, size=2 * map_scale, crs=crs), biomes=[SOIL])
    assert world.size_m == pytest.approx((120, 80), abs=0.01 if map_scale == 1 else 6)
    assert world.terrain.nodes.min() > 280
    view = render(world, Camera((60, 40, 350), size=(40, 30), fov_deg=50))
    np.testing.assert_allclose(np.hypot(*view.normals[:2]) / view.normals[2], np.hypot(0.25, 0.1), atol=0.012)
    if map_scale == 1:
        expected_depth = (350 - 311) / (compute_ray_directions(0, 0, (40, 30), 50) @ (0.25, -0.1, -1))
        np.testing.assert_allclose(view.depth_m, expected_depth, atol=2e-3)


def test_render_is_consistent_across_headings_and_determined_by_the_seed():
    world = World("town", seed=2)
    camera = Camera((700, 700, float(world.terrain.height(700, 700)) + 80), size=(120, 120))
    view, rotated_view = render(world, camera), render(world, replace(camera, heading_deg=180))
    assert len(np.unique(view.instances)) > 30
    for name in ("labels", "instances"):
        assert (getattr(view, name) == getattr(rotated_view, name)[::-1, ::-1]).mean() > 0.999
    assert (render(World("town", seed=2), camera).image == view.image).all()
    assert (render(World("town", seed=3), camera).labels != view.labels).mean() > 0.2


def test_frustum_culling_keeps_visible_instances(monkeypatch):
    world = World("forest", seed=1, size_m=200)
    camera = Camera((100, 40, float(world.terrain.height(100, 40)) + 30), tilt_deg=60, size=(96, 54))
    culled_view = render(world, camera)
    monkeypatch.setattr(Camera, "sees", lambda self, centres, radii: np.ones(len(centres), bool))
    monkeypatch.setattr(Camera, "bounds", lambda self, terrain: (0, 0, 200, 200))
    assert (render(world, camera).instances == culled_view.instances).mean() > 0.998


def test_view_outside_the_world_is_sky():
    assert (render(create_box_world(), Camera((500, 500, 50), size=(8, 8))).labels == 255).all()


def test_camera_rejects_invalid_options():
    for options in ({"size": (0, 5)}, {"size": 512}, {"size": (9000, 9000)}, {"fov_deg": 180}, {"tilt_deg": "up"}):
        with pytest.raises(OptionError):
            Camera((0, 0, 10), **options)
