"""Reflectance in percent of red, green, blue and near-infrared, at both endpoints of each material's range."""

from functools import cache

import numpy as np

Spectrum = tuple[float, float, float, float]
ReflectanceRange = tuple[Spectrum, Spectrum]

_STRAW: ReflectanceRange = ((15, 13, 6.5, 32), (24, 19, 10, 36))
_DORMANT: ReflectanceRange = ((7.5, 8.5, 3.8, 30), (14, 12, 6.5, 29))
_BARK: ReflectanceRange = ((6, 5, 3.8, 22), (11, 9.5, 7.5, 27))

_DEFAULT_RANGES: dict[str, ReflectanceRange] = {
    # Leaves, in summer
    "beech": ((5.2, 9.4, 2.2, 50), (8.6, 12.4, 2.7, 56)),
    "maple": ((6.4, 10.4, 2.9, 46), (10.5, 13.5, 3.2, 52)),
    "alder": ((3.7, 7, 2.6, 40), (5.4, 8.8, 3.3, 45)),
    "spruce": ((2.8, 5.2, 2.4, 26), (4.6, 7, 2.7, 32)),
    "pine": ((3.7, 6, 3, 27), (6, 8, 3.4, 33)),
    "apple": ((5, 9, 3.2, 44), (8, 11, 4.2, 48)),
    "shrub": ((3.4, 7, 2.2, 38), (8.5, 10.5, 3.4, 45)),
    "hedge": ((2.6, 5.8, 1.9, 36), (5.5, 9, 2.4, 44)),
    # Ground surfaces
    "grass_lawn": ((4.6, 9, 2.6, 46), (12, 12.6, 5.2, 36)),
    "grass_meadow": ((5, 9.2, 2.7, 47), (14, 13.6, 5.8, 36)),
    "grass_dry": ((11, 11, 5, 31), (21, 17, 9, 34)),
    "crop_wheat": ((13, 13.5, 5, 42), (24, 18.5, 8.5, 40)),
    "crop_maize": ((3.6, 6.8, 2.6, 44), (5.6, 8.8, 3, 50)),
    "crop_beet": ((5, 9.5, 2.8, 55), (7.5, 11.5, 3.3, 58)),
    "ground_litter": ((4.5, 3.7, 2.2, 20), (10.5, 7.4, 4.2, 27)),
    "ground_soil": ((13, 9.5, 6, 20), (28, 21, 13.5, 33)),
    "ground_ploughed": ((9, 6.2, 4, 15), (22, 15.5, 10, 28)),
    "rock": ((8.5, 8.3, 7.4, 13), (21, 19, 16, 25)),
    "water": ((1.2, 2.4, 2.4, 0.8), (3, 4.6, 3.2, 1.6)),
    "water_pool": ((6, 30, 42, 2), (12, 38, 46, 3)),
    "road_asphalt": ((6.2, 6.3, 6.6, 7), (13, 12.8, 12.4, 14)),
    "road_marking": ((45, 45, 43, 44), (55, 55, 52, 52)),
    "road_pavement": ((17, 16.2, 15, 19), (31, 28.5, 24.5, 32)),
    "road_track": ((22, 18.5, 13.5, 27), (32, 27, 20, 36)),
    # Other mesh parts
    "bark": _BARK,
    "dead_wood": ((15, 12, 9, 28), (30, 27, 23, 38)),
    "tiles": ((15, 5.4, 3.3, 24), (30, 13.5, 7.4, 36)),
    "slate": ((3.6, 3.8, 4.3, 5), (12, 11.6, 11.4, 13)),
    "felt": ((9, 9, 9, 10), (30, 29, 27, 31)),
    "metal": ((18, 21, 24, 20), (50, 51, 51, 47)),
    "green_paint": ((3, 10, 6, 7), (7, 16, 12, 12)),
    "plaster": ((36, 29, 20, 42), (52, 51, 48, 54)),
    "glass": ((1.2, 1.6, 2.4, 2), (2.5, 3.2, 4.8, 3)),
    "solar": ((1.2, 1.7, 3.8, 4), (1.8, 2.5, 5.5, 5)),
    "white_paint": ((22, 23, 25, 22), (62, 62, 62, 58)),
    "dark_paint": ((1.5, 1.5, 1.8, 2), (2.5, 6, 17, 9)),
    "red_paint": ((16, 1.5, 1.5, 22), (34, 3, 2.2, 38)),
}
_SEASONAL_RANGES: dict[str, dict[str, ReflectanceRange]] = {
    "spring": {
        "beech": ((8, 14, 2.3, 47), (12, 17, 3, 52)),
        "maple": ((10, 14, 3, 43), (15, 17.5, 3.6, 48)),
        "alder": ((5, 9.5, 2.6, 37), (7.5, 11, 3.2, 42)),
        "apple": ((8, 13, 4, 42), (24, 23, 17, 48)),
        "shrub": ((4.5, 9, 2.3, 38), (10, 13.5, 3.2, 45)),
        "grass_lawn": ((4.4, 9.8, 2.4, 50), (8, 12.5, 3.4, 44)),
        "grass_meadow": ((4.8, 10.2, 2.4, 52), (9.5, 13.5, 3.6, 45)),
        "grass_dry": ((8, 11, 3.8, 38), (15, 14.5, 7, 34)),
        "crop_wheat": ((3.2, 8, 3, 50), (5.5, 10.5, 3.2, 55)),
    },
    "autumn": {
        "beech": ((10, 11, 2.2, 44), (21, 9, 2.2, 42)),
        "maple": ((15, 15, 2.6, 45), (33, 21, 2.4, 44)),
        "alder": ((3.8, 6.6, 2.4, 35), (7, 7.8, 2.8, 35)),
        "apple": ((7, 9.5, 3, 40), (15, 13, 3.5, 40)),
        "shrub": ((5, 7.5, 2.4, 36), (14, 8.5, 3.2, 38)),
        "ground_litter": ((11, 6.4, 2.8, 28), (21, 12, 4.4, 34)),
        "crop_wheat": _STRAW,
        "crop_maize": _STRAW,
    },
    "winter": {
        **dict.fromkeys(("beech", "maple", "alder", "apple"), _BARK),
        "shrub": ((4, 6, 2.6, 28), (9, 7, 4.4, 26)),
        "grass_lawn": ((5.5, 8.5, 3, 36), (11, 11, 5.4, 30)),
        "grass_meadow": _DORMANT,
        "crop_wheat": ((6, 9, 3.4, 34), (10, 10.5, 5, 29)),
    },
}
MATERIALS = tuple(_DEFAULT_RANGES)


@cache
def get_reflectance_ranges(season: str) -> np.ndarray:
    """Return the reflectance range of each of `MATERIALS` in ``season`` as fractions, shaped (materials, 2, 4)."""
    return np.array(list((_DEFAULT_RANGES | _SEASONAL_RANGES.get(season, {})).values()), np.float32) / 100


def interpolate_reflectance(ranges: np.ndarray, tone: np.ndarray) -> np.ndarray:
    """Interpolate each range linearly, from its first endpoint at ``tone`` 0 to its second at ``tone`` 1."""
    return np.asarray(ranges[..., 0, :] + (ranges[..., 1, :] - ranges[..., 0, :]) * tone.clip(-0.1, 1.1)[..., None])
