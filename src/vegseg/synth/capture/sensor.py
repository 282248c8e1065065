"""A simulated sensor like KOMPSAT-3A: its bands, blur and noise, and the file names of its products."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

RESOLUTION_RATIO = 4
"""The multispectral pixel size divided by the panchromatic pixel size."""
PAN_WEIGHTS = (0.3, 0.28, 0.14, 0.28)
"""The weights of red, green, blue and near-infrared in the panchromatic band."""

_DN_PER_REFLECTANCE, _MAX_DN = 16_000, 2**14 - 1
_BLUR_PX = 0.5
_READ_NOISE, _SHOT_NOISE = 6.0, 0.25
_DATES = {"winter": "20240115", "spring": "20240425", "summer": "20240715", "autumn": "20241020"}
# For each band: the suffix of its file name, and its tag in the metadata.
_BANDS = {"pan": ("P", "PAN"), "blue": ("B", "MS1"), "green": ("G", "MS2"), "red": ("R", "MS3"), "nir": ("N", "MS4")}


def simulate_bands(radiance: np.ndarray, crop: tuple[slice, slice], rng: np.random.Generator) -> list[np.ndarray]:
    """Return the digital numbers (DN) of pan, blue, green, red and near-infrared for ``crop`` of RGBN ``radiance``."""

    def digitize_band(band: np.ndarray, ratio: int) -> np.ndarray:
        blurred = cv2.GaussianBlur(band, (0, 0), _BLUR_PX * ratio**0.7)[crop]
        signal = _DN_PER_REFLECTANCE * blurred.reshape(len(blurred) // ratio, ratio, -1, ratio).mean(axis=(1, 3))
        noise = np.hypot(_READ_NOISE, _SHOT_NOISE * np.sqrt(signal)) * rng.standard_normal(signal.shape)
        return np.rint(signal + noise).clip(1, _MAX_DN).astype(np.uint16)

    pan = digitize_band(np.tensordot(PAN_WEIGHTS, radiance, 1), 1)
    return [pan, *(digitize_band(radiance[index], RESOLUTION_RATIO) for index in (2, 1, 0, 3))]


def get_product_paths(directory: Path, season: str) -> tuple[dict[str, Path], Path]:
    """Return the path of each band file, and the path of the metadata file."""
    stem = f"K3A_{_DATES[season]}120000_synthetic_L1G"
    band_paths = {band: directory / f"{stem}_{suffix}.tif" for band, (suffix, _) in _BANDS.items()}
    return band_paths, directory / f"{stem}_Aux.xml"


def format_metadata(band_paths: Mapping[str, Path], season: str) -> str:
    """Return the content of the product's ``_Aux.xml``."""
    time = f"<ImagingTime><ImagingCenterTime><UTC>{_DATES[season]}120000</UTC></ImagingCenterTime></ImagingTime>"
    images = "".join(
        f"  <{tag}><ImageFileName>{band_paths[band].name}</ImageFileName>{time}</{tag}>\n"
        for band, (_, tag) in _BANDS.items()
    )
    general = "<General><Satellite>synthetic</Satellite></General>"
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<Auxiliary>\n {general}\n <Image>\n{images} </Image>\n</Auxiliary>\n'
    )
