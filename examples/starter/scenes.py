"""The starter model's scenes, as arrays of red, green, blue and near-infrared with their masks."""

import itertools
from collections import namedtuple

import cv2
import numpy as np
import rasterio

import vegseg

LabelledScene = namedtuple("LabelledScene", "name image mask pixel_size_m")

# The approximate values to which `vegseg.predict` maps the 1st and 99th percentiles of a 16-bit scene for this model.
SCALED_RANGE = (22, 215)
# The change in the logarithm of each band from dry to irrigated vegetation.
LUSH_LOG_GAINS = np.array([-0.35, -0.05, -0.25, 0.45], np.float32)[:, None, None]
BRUSHWOOD = 8  # FLAIR's class code


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read()


def load_flair(directory, *, brushwood=True):
    for path in sorted((directory / "images").glob("*.tif")):
        mask = read_raster(directory / "masks" / path.name)[0]
        mask[(read_raster(directory / "codes" / path.name)[0] == BRUSHWOOD) & (not brushwood)] = 255
        yield LabelledScene(path.stem, read_raster(path), mask, 0.5)


def generate_synthetic_scenes(directory, seeds):
    """Yield an aerial image and a pansharpened satellite product per seed. Surveys are cached in ``directory``."""
    configurations = itertools.product(
        ("town", "town", "town", "farmland", "forest"), ("spring", "summer", "summer", "autumn")
    )
    for seed, (preset, season) in zip(seeds, configurations, strict=True):
        if not (sharpened_path := (world_directory := directory / str(seed)) / "sharp.tif").exists():
            world = vegseg.synth.World(preset, seed=seed, season=season, size_m=192)
            survey = vegseg.synth.survey(world, world_directory, rays=2, product=True, overwrite=True)
            pan, *bands = (next(survey.product.glob(f"*_{band}.tif")) for band in "PRGBN")
            vegseg.preprocessing.pansharpen(pan, bands, sharpened_path, bands=vegseg.schema.RGBN)
        mask = read_raster(world_directory / "labels.tif")[0]
        yield LabelledScene(f"world_{seed}", read_raster(world_directory / "image.tif"), mask, 0.5)
        yield LabelledScene(f"product_{seed}", stretch_percentiles(read_raster(sharpened_path)), mask, 0.5)


def stretch_percentiles(image, visible_gain=1.0):
    low, high = np.percentile(image, (1, 99), axis=(1, 2), keepdims=True)
    fraction = (image - low) / np.maximum(high - low, 1e-6)
    fraction[:3] *= visible_gain
    return np.rint(SCALED_RANGE[0] + fraction * np.ptp(SCALED_RANGE)).clip(0, 255).astype(np.uint8)


def blur_bands(image, sigma):
    return np.stack([cv2.GaussianBlur(band, (0, 0), sigma) for band in image])


def simulate_satellite(scene, rng, *, lushness):
    """Return ``scene`` with linear radiometry, pansharpening blur in the colours and a percentile stretch."""
    image = scene.image / np.float32(255)
    for class_id in (1, 2):
        image *= np.exp(
            lushness
            * rng.uniform(0, 1)
            * LUSH_LOG_GAINS
            * blur_bands((scene.mask[None] == class_id).astype(np.float32), 1)
        )
    image **= rng.uniform(1.4, 2.4)
    pan = np.average(image, axis=0, weights=(1, 1, 0.5, rng.uniform(0, 2)))[None].astype(np.float32)
    color_sigma = rng.uniform(0.8, 2.2)
    detail = blur_bands(pan, rng.uniform(0.3, 0.9)) - blur_bands(pan, color_sigma)
    visible_gain = min(rng.uniform(0.45, 1.3), 1)  # white roofs raise the 99th percentile and darken the rest
    return scene._replace(
        name=f"{scene.name}_satellite", image=stretch_percentiles(blur_bands(image, color_sigma) + detail, visible_gain)
    )


def simulate_high_latitude(scene, rng):
    """Return ``scene`` with larger crowns, unsharp masking and the darker shadows of a low sun elevation."""
    zoom = max(rng.uniform(0.6, 2), 1)
    window = np.s_[..., : round(scene.mask.shape[0] / zoom), : round(scene.mask.shape[1] / zoom)]
    rotation_count, size = rng.integers(4), scene.mask.shape[::-1]
    image, mask = (
        np.ascontiguousarray(np.rot90(array, rotation_count, (-2, -1))[window]) for array in (scene.image, scene.mask)
    )
    image = np.stack([cv2.resize(band, size, interpolation=cv2.INTER_CUBIC) for band in image.astype(np.float32)])
    image += rng.uniform(0, 1.5) * (image - blur_bands(image, 1.5))
    brightness = (image[1] + image[3]) / 2
    shadow_gain = np.interp(brightness, np.percentile(brightness, (5, rng.uniform(25, 60))), (rng.uniform(0.45, 1), 1))
    mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return scene._replace(image=(image * shadow_gain).clip(0, 255).astype(np.float32), mask=mask)


def close_crown_gaps(scene):
    """Apply morphological closing to the tree class: rendered masks have gaps in crowns, and drawn labels do not."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))
    crowns = cv2.morphologyEx((scene.mask == 1).astype(np.uint8), cv2.MORPH_CLOSE, kernel)
    return scene._replace(mask=np.where(crowns, 1, scene.mask).astype(np.uint8))


def simulate_coarse_pixels(scene, rng):
    """Downsample ``scene`` to a pixel size of 0.7 to 1.2 m, and upsample it again as `vegseg.predict` does."""
    size, factor = scene.mask.shape[::-1], scene.pixel_size_m / rng.uniform(0.7, 1.2)
    downsampled = [cv2.resize(band, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA) for band in scene.image]
    return scene._replace(name=f"{scene.name}_coarse", image=np.stack([cv2.resize(band, size) for band in downsampled]))


def split_into_quadrants(scene):
    """Yield the four quadrants of ``scene``, so that each is augmented and stretched independently."""
    height, width = scene.mask.shape
    for index, (row, col) in enumerate(itertools.product((0, height // 2), (0, width // 2))):
        window = np.s_[..., row : row + height // 2, col : col + width // 2]
        yield scene._replace(name=f"{scene.name}_{index}", image=scene.image[window], mask=scene.mask[window])


def write_dataset(scenes, directory, **options):
    """Write ``scenes`` to ``directory``, 1 km apart on an arbitrary grid, and load them as a dataset."""
    for index, scene in enumerate(scenes):
        pixel_size_m, (row, col) = scene.pixel_size_m, divmod(index, 50)
        georeference = {
            "crs": "EPSG:32631",
            "transform": rasterio.Affine(pixel_size_m, 0, 475e3 + 1e3 * col, 0, -pixel_size_m, 5e6 + 1e3 * row),
        }
        for role, values in (("images", scene.image), ("masks", scene.mask[None])):
            (directory / role).mkdir(parents=True, exist_ok=True)
            with rasterio.open(
                directory / role / f"{index}_{scene.name}.tif",
                "w",
                "GTiff",
                *values.shape[::-1],
                dtype="uint8",
                photometric="minisblack",
                **georeference,
            ) as file:
                file.write(values)
    return vegseg.datasets.load_folder(directory, bands=vegseg.schema.RGBN, optional_bands=["nir"], **options)
