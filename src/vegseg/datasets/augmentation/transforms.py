"""Albumentations transforms that accept any number of bands and are faster than its closest equivalents."""

from functools import cache
from typing import Any

import albumentations as A
import cv2
import numpy as np

from vegseg.schema import IGNORE

_ELASTIC_SPACING_PX = 48
_NOISE_BUFFER_LENGTH = 2**22


class BandTransform(A.ImageOnlyTransform):
    """A colour transform with one parameter sampler for both albumentations and batch augmentation."""

    def draw_parameters(self, rng: np.random.Generator, image_count: int, band_count: int) -> dict[str, np.ndarray]:
        """Sample the arguments of ``apply``, each with a first axis of length ``image_count``.

        Args:
            rng: The random generator.
            image_count: The number of images.
            band_count: The number of bands per image.
        """
        return {}

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        """Sample the parameters for one image.

        Args:
            params: The parameters that albumentations has collected so far, which are unused.
            data: The transform's inputs, with ``image``.
        """
        parameters = self.draw_parameters(self.random_generator, 1, np.atleast_3d(data["image"]).shape[2])
        return {name: values[0] for name, values in parameters.items()}


class BandJitter(BandTransform):
    """Random gamma, gain and offset: colour jitter for any number of bands.

    Args:
        gain: The maximum absolute natural logarithm of the brightness gain that all bands share.
        band_gain: The maximum absolute natural logarithm of the additional gain of each band.
        gamma: The maximum absolute natural logarithm of the exponent.
        offset: The maximum additive offset, as a fraction of the full range.
        p: The probability of applying the transform.
    """

    def __init__(
        self,
        gain: float = 0.2,
        band_gain: float = 0.06,
        gamma: float = 0.14,
        offset: float = 0.05,
        p: float = 0.5,
    ) -> None:
        super().__init__(p=p)
        self.gain, self.band_gain, self.gamma, self.offset = gain, band_gain, gamma, offset

    def draw_parameters(self, rng: np.random.Generator, image_count: int, band_count: int) -> dict[str, np.ndarray]:
        """Sample per-band gains, an exponent and a shift for each image.

        Args:
            rng: The random generator.
            image_count: The number of images, which is the length of the first axis of each returned array.
            band_count: The number of bands per image.
        """
        uniform_values = rng.uniform(-1, 1, (image_count, 3 + band_count))
        return {
            "gains": np.exp(self.gain * uniform_values[:, :1] + self.band_gain * uniform_values[:, 3:]).astype(
                np.float32
            ),
            "exponent": np.exp(self.gamma * uniform_values[:, 1]).astype(np.float32),
            "shift": (self.offset * uniform_values[:, 2]).astype(np.float32),
        }

    def apply(self, img: np.ndarray, gains: np.ndarray, exponent: float, shift: float, **params: Any) -> np.ndarray:
        """Return the jittered image.

        Args:
            img: A channels-last image: uint8, which uses a lookup table, or float in about [0, 1].
            gains: The gain of each band.
            exponent: The gamma exponent.
            shift: The additive offset, as a fraction of the full range.
            **params: Other albumentations parameters, which are unused.
        """
        if img.dtype != np.uint8:
            return np.asarray(np.sign(img) * np.abs(img) ** exponent * gains + shift, np.float32)
        lookup_table = (np.linspace(0, 1, 256)[:, None] ** exponent * gains + shift).clip(0, 1)
        return np.asarray(cv2.LUT(img, np.rint(255 * lookup_table).astype(np.uint8)[None])).reshape(img.shape)


@cache
def _get_noise_buffer() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_NOISE_BUFFER_LENGTH, np.float32)


class BandNoise(A.ImageOnlyTransform):
    """Gaussian noise, sliced at a random offset from one precomputed buffer.

    Args:
        std: The maximum standard deviation, as a fraction of the full range. Each image gets 25% to 100% of it.
        p: The probability of applying the transform.
    """

    def __init__(self, std: float = 0.02, p: float = 0.5) -> None:
        super().__init__(p=p)
        self.std = std

    def get_params(self) -> dict[str, Any]:
        """Sample the standard deviation and the buffer offset for one image."""
        return {"sigma": self.std * self.random_generator.uniform(0.25, 1), "start": self.random_generator.random()}

    def apply(self, img: np.ndarray, sigma: float, start: float, **params: Any) -> np.ndarray:
        """Return the image with noise added.

        Args:
            img: A channels-last image: uint8, or float in about [0, 1].
            sigma: The standard deviation, as a fraction of the full range.
            start: The relative offset into the noise buffer, from 0 to 1.
            **params: Other albumentations parameters, which are unused.
        """
        values = (
            _get_noise_buffer()
            if img.size <= _NOISE_BUFFER_LENGTH // 2
            else np.resize(_get_noise_buffer(), 2 * img.size)
        )
        noise = values[int(start * (len(values) - img.size)) :][: img.size].reshape(len(img), -1)
        if img.dtype != np.uint8:
            return np.asarray(img + np.float32(sigma) * noise.reshape(img.shape))
        noisy = cv2.addWeighted(img.reshape(noise.shape), 1, noise, 255 * sigma, 0, dtype=cv2.CV_8U)
        return np.asarray(noisy).reshape(img.shape)


class Warp(A.DualTransform):
    """Shift, scale, rotation and elastic deformation in one resampling. Out-of-bounds pixels are labelled 255.

    Args:
        shift: The maximum shift, as a fraction of the side length.
        scale: The maximum relative change of scale.
        rotate: The maximum rotation, in degrees.
        affine_p: The probability of the shift, scale and rotation.
        elastic_px: The standard deviation of a smooth random displacement field, with control points every 48 pixels.
        elastic_p: The probability of the elastic deformation.
        p: The probability of applying the transform.
    """

    def __init__(
        self,
        shift: float = 0.05,
        scale: float = 0.1,
        rotate: float = 15,
        affine_p: float = 0.5,
        elastic_px: float = 2,
        elastic_p: float = 0.3,
        p: float = 1,
    ) -> None:
        super().__init__(p=p)
        self.shift, self.scale, self.rotate, self.affine_p = shift, scale, rotate, affine_p
        self.elastic_px, self.elastic_p = elastic_px, elastic_p

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        """Sample ``origins``, the inverse mapping: empty (identity), a 2x3 matrix, or a column map and a row map.

        Args:
            params: The parameters that albumentations has collected so far, with the image ``shape``.
            data: The transform's inputs, which are unused.
        """
        rng, (height, width) = self.random_generator, params["shape"][:2]
        is_affine, is_elastic = rng.random(2) < (self.affine_p, self.elastic_p)
        angle, zoom, column_shift, row_shift = rng.uniform(-1, 1, 4) * is_affine
        centre = ((width - 1) / 2, (height - 1) / 2)
        matrix = cv2.getRotationMatrix2D(centre, angle * self.rotate, 1 / (1 + zoom * self.scale))
        matrix[:, 2] += self.shift * np.array([column_shift * width, row_shift * height])
        if not is_elastic:
            return {"origins": (matrix,) if is_affine else ()}
        control_shape = (2, height // _ELASTIC_SPACING_PX + 2, width // _ELASTIC_SPACING_PX + 2)
        fields = self.elastic_px * rng.standard_normal(control_shape, np.float32)
        maps = []
        for field, (column_scale, row_scale, offset) in zip(fields, matrix.astype(np.float32), strict=True):
            maps.append(cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC))
            maps[-1] += column_scale * np.arange(width, dtype=np.float32) + offset
            maps[-1] += row_scale * np.arange(height, dtype=np.float32)[:, None]
        return {"origins": tuple(maps)}

    def apply(self, img: np.ndarray, origins: tuple[np.ndarray, ...], **params: Any) -> np.ndarray:
        """Resample an image bilinearly, in groups of four bands, which is OpenCV's limit.

        Args:
            img: A channels-last image.
            origins: The inverse mapping from `get_params_dependent_on_data`.
            **params: Other albumentations parameters, which are unused.
        """
        if origins and img.ndim == 3 and img.shape[2] > 4:
            return np.dstack([self.apply(img[..., band : band + 4], origins) for band in range(0, img.shape[2], 4)])
        return _resample_array(img, origins, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def apply_to_mask(self, mask: np.ndarray, origins: tuple[np.ndarray, ...], **params: Any) -> np.ndarray:
        """Resample a mask with nearest-neighbour interpolation.

        Args:
            mask: The class ids.
            origins: The inverse mapping from `get_params_dependent_on_data`.
            **params: Other albumentations parameters, which are unused.
        """
        return _resample_array(mask, origins, cv2.INTER_NEAREST, borderMode=cv2.BORDER_CONSTANT, borderValue=IGNORE)


def _resample_array(
    values: np.ndarray, origins: tuple[np.ndarray, ...], interpolation: int, **border: int
) -> np.ndarray:
    if not origins:
        return values
    if len(origins) == 2:
        result = cv2.remap(values, *origins, interpolation, **border)
    else:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        result = cv2.warpAffine(values, *origins, values.shape[1::-1], flags=flags, **border)
    return np.asarray(result).reshape(values.shape)
