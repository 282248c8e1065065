"""The default augmentations on whole batches in torch, so that they run on the device that trains.

The parameters come from the same transforms as in albumentations, and are drawn on the host from a NumPy generator.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import albumentations as A
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vegseg._utils.devices import copy_to_device
from vegseg.datasets.augmentation.domain_shift import BORDER_KERNEL, OtherSeason, OtherSensor
from vegseg.datasets.augmentation.per_sample import DROP_OPTIONAL_BAND_PROBABILITY, Augmenter, draw_cut_mix_boxes
from vegseg.datasets.augmentation.transforms import BandJitter
from vegseg.datasets.batching import Sample
from vegseg.schema import IGNORE

# A transform picks one of its rows: whether to transpose, then to reverse the rows, then to reverse the columns.
_SYMMETRIES: dict[type, Any] = {
    A.D4: list(product((0, 1), repeat=3)),
    A.RandomRotate90: [(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1)],
    A.Transpose: [(1, 0, 0)],
    A.VerticalFlip: [(0, 1, 0)],
    A.HorizontalFlip: [(0, 0, 1)],
}
_REFLECTIONS: tuple[Callable[[Tensor], Tensor], ...] = (lambda x: x.mT, lambda x: x.flip(-2), lambda x: x.flip(-1))


def _raise_to_power(images: Tensor, exponents: Tensor) -> Tensor:
    return images.abs().pow_(exponents.view(len(images), -1, 1, 1)).copysign_(images)


def _apply_band_jitter(_: Any, images: Tensor, masks: Tensor, gains: Tensor, exponent: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.view(-1, 1, 1, 1), _raise_to_power(images, exponent), gains[..., None, None])


def _apply_other_sensor(
    _: Any, images: Tensor, masks: Tensor, matrix: Tensor, exponents: Tensor, shift: Tensor
) -> Tensor:
    mixed = torch.baddbmm(shift.view(-1, 1, 1), matrix, _raise_to_power(images, exponents).flatten(2))
    return mixed.view(images.shape)


def _apply_other_season(transform: OtherSeason, images: Tensor, masks: Tensor, gains: Tensor) -> Tensor:
    weights = copy_to_device(transform.class_weights, images.device)[masks.int()].unsqueeze(1)
    radius = len(BORDER_KERNEL) // 2
    weights = functional.pad(weights, [radius] * 4, "reflect" if min(masks.shape[1:]) > radius else "replicate")
    for axis in (2, 3):
        taps = weights.unfold(axis, len(BORDER_KERNEL), 1).unbind(-1)
        weights = weights.new_zeros(taps[0].shape)
        for tap, coefficient in zip(taps, BORDER_KERNEL.tolist(), strict=True):
            weights.add_(tap, alpha=coefficient)
    return torch.addcmul(images, images, weights * (gains - 1)[..., None, None])


_COLOR_CHANGES: dict[type, Callable[..., Tensor]] = {
    BandJitter: _apply_band_jitter,
    OtherSensor: _apply_other_sensor,
    OtherSeason: _apply_other_season,
}


def can_augment_batches(augmenter: Augmenter) -> bool:
    """Return whether `BatchAugmenter` implements every transform of ``augmenter``."""
    return all(type(transform) in _SYMMETRIES | _COLOR_CHANGES for transform in augmenter.pipeline.transforms)


def _select_values(condition: Tensor, changed: Tensor, unchanged: Tensor) -> Tensor:
    """Apply ``torch.where`` with a condition for each sample or each pixel, to masks or to images."""
    condition = condition if condition.ndim == 3 else condition.view(-1, 1, 1)
    return changed.where(condition if changed.ndim == 3 else condition.unsqueeze(1), unchanged)


class BatchAugmenter(nn.Module):
    """Does to a batch on any device what an `Augmenter` does to each sample, without waiting for the device.

    Args:
        augmenter: The transforms and the scaling of the bands. See `can_augment_batches`.
    """

    def __init__(self, augmenter: Augmenter) -> None:
        super().__init__()
        self._augmenter, self._transforms = augmenter, list(augmenter.pipeline.transforms)

    def forward(self, batch: Sample, rng: np.random.Generator) -> Sample:
        """Return a new batch. It is padded to a square if a transform may transpose it.

        Args:
            batch: ``image``, ``mask`` and ``valid``. It is not changed.
            rng: The source of every random choice.
        """
        is_8_bit, device = batch["image"].dtype == torch.uint8, batch["image"].device
        scaling = np.stack(np.broadcast_arrays(self._augmenter.mean, self._augmenter.zero, self._augmenter.value_range))
        mean, zero, value_range = copy_to_device(scaling, device, torch.float32)[..., None, None]
        is_scaled, sample_count = False, len(batch["image"])
        for transform in self._transforms:
            is_selected = rng.random(sample_count) < transform.p
            if type(transform) in _SYMMETRIES:
                batch = _reflect_samples(
                    batch, rng.choice(_SYMMETRIES[type(transform)], sample_count) * is_selected[:, None]
                )
                continue
            images = batch["image"]
            if not is_scaled:
                images, is_scaled = images / 255 if is_8_bit else (images - zero) / value_range, True
            drawn = transform.draw_parameters(rng, *images.shape[:2])
            parameters = {name: copy_to_device(values, device, torch.float32) for name, values in drawn.items()}
            changed = _COLOR_CHANGES[type(transform)](transform, images, batch["mask"], **parameters)
            changed = changed.clamp_(0, 1) if is_8_bit else changed
            changed = (
                changed if is_selected.all() else _select_values(copy_to_device(is_selected, device), changed, images)
            )
            batch = batch | {"image": changed}
        images = batch["image"]
        if is_scaled:
            images = images.mul_(255).round_().byte() if is_8_bit else torch.addcmul(zero, images, value_range)
        if indices := self._augmenter.optional_band_indices:
            is_dropped = np.zeros((*images.shape[:2], 1, 1), bool)
            is_dropped[:, indices] = rng.random((sample_count, len(indices), 1, 1)) < DROP_OPTIONAL_BAND_PROBABILITY
            images = (mean.round().byte() if is_8_bit else mean).where(copy_to_device(is_dropped, device), images)
        return self._cut_mix(batch | {"image": images}, rng)

    def _cut_mix(self, batch: Sample, rng: np.random.Generator) -> Sample:
        if not self._augmenter.cut_mix:
            return batch
        (sample_count, *shape), device = batch["mask"].shape, batch["mask"].device
        boxes = draw_cut_mix_boxes(np.tile(shape, (sample_count, 1)), rng)
        boxes[rng.random(sample_count) >= self._augmenter.cut_mix] = 0
        starts, lengths = copy_to_device(boxes, device).view(-1, 2, 2, 1).unbind(1)
        offsets = torch.arange(max(shape), device=device) - starts
        in_rows, in_columns = ((offsets >= 0) & (offsets < lengths)).unbind(1)
        in_box = in_rows[:, : shape[0], None] & in_columns[:, None, : shape[1]]
        return {key: _select_values(in_box, values.roll(1, 0), values) for key, values in batch.items()}


def _reflect_samples(batch: Sample, flags: np.ndarray) -> Sample:
    """Apply to each sample the `_REFLECTIONS` that its row of ``flags`` selects."""
    height, width = batch["mask"].shape[1:]
    if height != width and flags[:, 0].any():
        padding = (0, max(height - width, 0), 0, max(width - height, 0))
        batch = {key: functional.pad(values, padding, value=IGNORE * (key == "mask")) for key, values in batch.items()}
    for reflect, is_selected in zip(_REFLECTIONS, flags.T.astype(bool, order="C"), strict=True):
        if is_selected.any():
            condition = copy_to_device(is_selected, batch["mask"].device)
            batch = {key: _select_values(condition, reflect(values), values) for key, values in batch.items()}
    return batch
