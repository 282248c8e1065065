"""Nearest-neighbour resampling of a class map to another raster's grid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vegseg.greenness.core.class_map import ClassMap
from vegseg.greenness.core.coordinate_frame import CoordinateFrame
from vegseg.raster import Scene, warp_scene
from vegseg.raster.bands import BandLayout
from vegseg.raster.io.sources import Source
from vegseg.schema import IGNORE
from vegseg.tiling import Window


class _ClassMapSource(Source):
    def __init__(self, class_map: ClassMap) -> None:
        self._class_map = class_map
        self.name = class_map.coordinate_frame.name
        self.grid = class_map.grid
        self.dtype = np.dtype(np.uint8)
        self.colors, self.descriptions, self.tags = ("undefined",), ("class",), {}

    def read(self, window: Window, indexes: Sequence[int]) -> np.ndarray:
        return self._class_map.read_window(window)[None]


def resample_class_map(class_map: ClassMap, coordinate_frame: CoordinateFrame) -> ClassMap:
    """Resample ``class_map`` to the grid of ``coordinate_frame`` by nearest neighbour, with 255 outside its extent."""
    if class_map.grid == coordinate_frame.grid:
        return class_map
    scene = Scene(_ClassMapSource(class_map), BandLayout(("class",), False), None)
    warped_scene = warp_scene(scene, coordinate_frame.grid, kernel="nearest")

    def read_resampled_window(window: Window) -> np.ndarray:
        class_ids, valid_mask = warped_scene.read(window)
        return np.asarray(class_ids[0] | ~valid_mask * np.uint8(IGNORE))

    return replace(class_map, coordinate_frame=coordinate_frame, reader=read_resampled_window)
