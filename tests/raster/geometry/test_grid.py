import itertools

import numpy as np
import pyproj
import pytest
from rasterio import CRS, Affine

from vegseg.raster import Grid, find_touching_pairs


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (32631, Affine(0.5, 0, 700_000, 0, -0.5, 5_000_000)),
        (4326, Affine(5e-6, 0, 10, 0, -5e-6, 60)),
        (3857, Affine(1, 0, 1_000_000, 0, -1, 8_400_000)),
        (2263, Affine(1, 0, 1_000_000, 0, -1, 200_000)),
        (32631, Affine(0.3, 0.4, 500_000, 0.4, -0.3, 5_000_000)),
    ],
)
def test_pixel_size_is_geodesic(crs, transform):
    """The cases cover UTM, degrees, Web Mercator, feet and a rotated transform."""
    grid = Grid(100, 100, CRS.from_epsg(crs), transform)
    xs, ys = grid.coordinates([50, 51, 50], [50, 50, 51])
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(xs, ys)
    expected = [pyproj.Geod(ellps="WGS84").inv(lon[0], lat[0], lon[end], lat[end])[2] for end in (1, 2)]
    assert grid.pixel_size_m == pytest.approx(expected, rel=1e-4)


def test_pixel_size_is_none_without_georeferencing():
    assert Grid(9, 9).pixel_size_m is None


def test_pixel_size_of_local_crs_uses_its_linear_unit():
    grid = Grid.north_up((9, 9), 'LOCAL_CS["site",UNIT["foot",0.3048]]', 0, 0, 2)
    assert grid.pixel_size_m == pytest.approx((0.6096, 0.6096))


def test_touching_pairs_equal_brute_force():
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.integers(0, 500, (80, 2)), rng.integers(1, 120, (80, 2))])
    grids = [Grid.north_up((h, w), "EPSG:32631", 500_000 + c, 5_000_000 - r, 1) for r, c, h, w in boxes.tolist()]
    expected = [
        (a, b)
        for a, b in itertools.combinations(range(80), 2)
        if (
            np.minimum(boxes[a, :2] + boxes[a, 2:], boxes[b, :2] + boxes[b, 2:])
            > np.maximum(boxes[a, :2], boxes[b, :2])
        ).all()
    ]
    assert find_touching_pairs(grids, min_overlap_px=0.5) == expected


def test_overlap_uses_reprojected_coordinates():
    utm = Grid.north_up((100, 100), "EPSG:32631", 500_000, 5_000_000, 1)
    x, y = pyproj.Transformer.from_crs(32631, 3857, always_xy=True).transform(500_050, 4_999_950)
    distant_grids = [Grid.north_up((100, 100), "EPSG:32646", 500_000, 100_000, 1)] * 2
    other_zone = Grid.north_up((100, 100), "EPSG:32633", 500_000, 5_000_000, 1)
    grids = [utm, Grid.north_up((100, 100), "EPSG:3857", x, y, 1), other_zone, *distant_grids]
    assert sorted(find_touching_pairs(grids, min_overlap_px=0.5)) == [(0, 1), (3, 4)]
