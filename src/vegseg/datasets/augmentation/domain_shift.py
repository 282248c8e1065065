"""Transforms that simulate domain shift: a different sensor or a different season."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from vegseg._utils.text_formats import normalize_name
from vegseg.datasets.augmentation.transforms import BandTransform
from vegseg.raster.lazy_source import cast_values
from vegseg.schema import RGBN, Schema

# The change in the natural logarithm of each band from brown to green grass.
_GREENING_LOG_GAINS = {"red": -0.42, "green": -0.12, "blue": -0.33, "nir": 0.35}
_GRASS_CLASSES = ("low_vegetation", "grass", "grassland", "lawn")
BORDER_KERNEL = np.ravel(cv2.getGaussianKernel(9, 1.0, cv2.CV_32F))
"""The Gaussian kernel that feathers the border of the region that `OtherSeason` changes."""


class SchemaAwareTransform(BandTransform):
    """A transform whose ``schema`` attribute is set by the augmenter before it runs."""

    schema: Schema | None = None

    @property
    def bands(self) -> Sequence[str]:
        """The band names of the image."""
        return self.schema.bands if self.schema else RGBN


class OtherSensor(SchemaAwareTransform):
    """Simulates a different sensor and processing chain: per-band response, colour saturation and contrast stretch.

    Args:
        band_gain: The maximum absolute natural logarithm of each visible band's gain. It is doubled for other bands.
        band_gamma: The maximum absolute natural logarithm of each visible band's exponent, doubled for other bands.
        saturation: The maximum natural logarithm of the factor on the differences between red, green and blue.
        contrast: The maximum natural logarithm of the gain about the training mean. The maximum decrease is half of it.
        p: The probability of applying the transform.
    """

    def __init__(
        self,
        band_gain: float = 0.1,
        band_gamma: float = 0.1,
        saturation: float = 0.6,
        contrast: float = 0.5,
        p: float = 0.8,
    ) -> None:
        super().__init__(p=p)
        self.band_gain, self.band_gamma, self.saturation, self.contrast = band_gain, band_gamma, saturation, contrast

    def draw_parameters(self, rng: np.random.Generator, image_count: int, band_count: int) -> dict[str, np.ndarray]:
        """Sample per-band exponents, a band mixing matrix and a shift for each image.

        Args:
            rng: The random generator.
            image_count: The number of images, which is the length of the first axis of each returned array.
            band_count: The number of bands per image.
        """
        is_visible = np.array([band in RGBN[:3] for band in self.bands[:band_count]])
        limits = (2 - is_visible) * np.reshape([self.band_gain, self.band_gamma], (2, 1, 1))
        gains, exponents = np.exp(rng.uniform(-1, 1, (2, image_count, band_count)) * limits)
        saturation = np.exp(self.saturation * rng.uniform(-0.6, 1, (image_count, 1, 1)))
        contrast = np.exp(self.contrast * rng.uniform(-0.5, 1, (image_count, 1, 1)))
        grey = np.outer(is_visible, is_visible) / max(is_visible.sum(), 1)
        mixing = np.eye(band_count) * np.where(is_visible, saturation, 1) + (1 - saturation) * grey
        matrix = (contrast * gains[..., None] * mixing).astype(np.float32)
        return {"matrix": matrix, "exponents": exponents, "shift": 0.4 * (1 - contrast.ravel())}

    def apply(
        self, img: np.ndarray, matrix: np.ndarray, exponents: np.ndarray, shift: float, **params: Any
    ) -> np.ndarray:
        """Return the transformed image.

        Args:
            img: A channels-last image: uint8, or float in about [0, 1].
            matrix: The band mixing matrix.
            exponents: The exponent of each band.
            shift: The additive offset, as a fraction of the full range.
            **params: Other albumentations parameters, which are unused.
        """
        if img.dtype != np.uint8:
            return np.asarray((np.sign(img) * np.abs(img) ** exponents) @ matrix.T + shift, np.float32)
        lookup_table = np.rint(255 * np.linspace(0, 1, 256)[:, None] ** exponents).astype(np.uint8)
        mixed = cv2.transform(
            cv2.LUT(img, lookup_table[None]), np.column_stack([matrix, np.full(len(matrix), 255 * shift)])
        )
        return np.asarray(mixed).reshape(img.shape)


class OtherSeason(SchemaAwareTransform):
    """Makes low vegetation greener or browner, so that a network does not learn to classify all green as tree.

    Args:
        greener: The maximum change towards lush grass. 1 is about the difference between straw and lush grass.
        browner: The maximum change towards straw, on the same scale.
        classes: The classes to change. If the data has none of them, the transform has no effect.
        p: The probability of applying the transform.
    """

    def __init__(
        self, greener: float = 1.0, browner: float = 0.3, classes: Sequence[str] = _GRASS_CLASSES, p: float = 0.5
    ) -> None:
        super().__init__(p=p)
        self.greener, self.browner, self.classes = greener, browner, classes

    @property
    def class_weights(self) -> np.ndarray:
        """A lookup table over the 256 mask values: 1 for the classes to change, and otherwise 0."""
        names, changed_keys = self.schema.class_names if self.schema else (), set(map(normalize_name, self.classes))
        weights = np.zeros(256, np.float32)
        weights[: len(names)] = [normalize_name(name) in changed_keys for name in names]
        return weights

    def draw_parameters(self, rng: np.random.Generator, image_count: int, band_count: int) -> dict[str, np.ndarray]:
        """Sample per-band gains for each image.

        Args:
            rng: The random generator.
            image_count: The number of images, which is the length of the first axis of the returned array.
            band_count: Unused: the bands come from the schema.
        """
        amounts = rng.uniform(-self.browner, self.greener, (image_count, 1))
        return {"gains": np.exp(amounts * [_GREENING_LOG_GAINS.get(band, 0) for band in self.bands]).astype(np.float32)}

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        """Sample the gains for one image, and compute their per-pixel weights from its mask.

        Args:
            params: The parameters that albumentations has collected so far.
            data: The transform's inputs, with ``image`` and ``mask``.
        """
        weights = cv2.sepFilter2D(cv2.LUT(data["mask"], self.class_weights), -1, BORDER_KERNEL, BORDER_KERNEL)
        return super().get_params_dependent_on_data(params, data) | {"where": weights}

    def apply(self, img: np.ndarray, where: np.ndarray, gains: np.ndarray, **params: Any) -> np.ndarray:
        """Return the image with the weighted gains applied.

        Args:
            img: A channels-last image.
            where: The per-pixel weight of the change, from 0 to 1.
            gains: The gain of each band at weight 1.
            **params: Other albumentations parameters, which are unused.
        """
        return (
            cast_values(img * (1 + where[..., None] * (gains - 1).astype(np.float32)), img.dtype)
            if where.any()
            else img
        )
