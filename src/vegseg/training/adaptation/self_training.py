"""Self-training: domain adaptation in which a teacher copy of the model gives pseudo-labels to the new imagery."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vegseg._utils.devices import create_constant
from vegseg.models.layers import resize_feature_maps
from vegseg.schema import IGNORE
from vegseg.training.adaptation.adapter import Adapter
from vegseg.training.module import Batch, SegmentationModule
from vegseg.training.optimization import create_progress_function

_BINS = 1000
_MATCHING_ROUNDS = 8


class _TeacherAdapter(Adapter):
    """An adapter with a teacher: a copy of the model that gives pseudo-labels to the target."""

    def __init__(self, model: SegmentationModule, **options: Any) -> None:
        super().__init__(model, **options)
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.teacher.temperature = 1.0

    @torch.no_grad()
    def _predict_with_teacher(self, target: Batch) -> Tensor:
        return self.teacher.eval().output(target).logits.float().softmax(dim=1)

    def _compute_pseudo_label_loss(self, image: Tensor, valid: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted cross-entropy of images in other colours than their labeller saw. Labels may be soft."""
        mean, std = create_constant((self.model.schema.mean, self.model.schema.std), image.device)[..., None, None]
        gain, shift = (2 * torch.rand(2, len(image), 1 + image.shape[1], 1, 1, device=image.device) - 1).unbind()
        gain, shift = 0.3 * gain[:, :1] + 0.1 * gain[:, 1:], 0.5 * shift[:, :1] + 0.2 * shift[:, 1:]
        logits = self.model.output({"image": (image - mean) * gain.exp() + mean + shift * std, "valid": valid}).logits
        options: dict[str, Any] = {} if labels.is_floating_point() else {"ignore_index": IGNORE}
        pixel_losses = functional.cross_entropy(logits.float(), labels, reduction="none", **options)
        return (pixel_losses * weights * valid).sum() / valid.sum().clamp(min=1)

    @torch.no_grad()
    def _update_teacher(self, fraction: float) -> None:
        for teacher_tensor, student_tensor in zip(
            self.teacher.state_dict().values(), self.model.state_dict().values(), strict=True
        ):
            teacher_tensor.copy_(
                teacher_tensor.lerp(student_tensor, fraction) if teacher_tensor.is_floating_point() else student_tensor
            )


class Distillation(_TeacherAdapter):
    """The model learns the probabilities that it gave at first, averaged over plain and enlarged views of the target.

    An enlarged view shows the small plants that a network overlooks. The teacher never changes and its doubts are
    kept, so errors are not fed back. It needs no source data.

    Args:
        model: The model.
        zoom: How many times the second view is enlarged.
        share: Its weight in the average.
        rate: The share of the recipe's learning rate to use.
    """

    needs_source, steps = False, 300

    def __init__(self, model: SegmentationModule, *, zoom: float = 2, share: float = 0.5, rate: float = 0.25) -> None:
        super().__init__(model, rate=rate)
        self.zoom, self.share = zoom, share

    def target_loss(self, target: Batch, source: Batch) -> Tensor:
        """Return the cross-entropy against the teacher's probabilities, of crops rotated by 180 degrees.

        Args:
            target: The batch of the target domain.
            source: The batch of the source domain, with its ``logits``.
        """
        parts = target["image"].float(), target["valid"], self.probabilities(target)
        image, valid, probabilities = (part.flip(-2, -1) for part in parts)
        return self._compute_pseudo_label_loss(image, valid, probabilities, valid)

    @torch.no_grad()
    def probabilities(self, target: Batch) -> Tensor:
        """Return the mean over both views, with the enlarged view's class totals matched to the plain view's.

        Args:
            target: The batch of the target domain.
        """
        plain = self._predict_with_teacher(target)
        valid = target["valid"][:, None]
        image = (
            target["image"].float().where(valid, create_constant(self.model.schema.mean, valid.device)[:, None, None])
        )
        enlarged = self._predict_with_teacher(
            {"image": resize_feature_maps(image, [round(side * self.zoom) for side in image.shape[-2:]])}
        )
        enlarged = functional.adaptive_avg_pool2d(enlarged, (plain.shape[2], plain.shape[3]))
        totals = (plain * valid).sum(dim=(0, 2, 3))
        for _ in range(_MATCHING_ROUNDS):
            enlarged *= ((totals + 1) / ((enlarged * valid).sum(dim=(0, 2, 3)) + 1))[:, None, None]
            enlarged /= enlarged.sum(dim=1, keepdim=True)
        return plain.lerp(enlarged, self.share)


class MeanTeacher(_TeacherAdapter):
    """DACS: an EMA of the model labels the target, onto which half of the source's classes are pasted.

    Args:
        model: The model.
        decay: The decay of the teacher's exponential moving average.
        confidence: The probability from which a pseudo-label counts as confident.
        **options: For `Adapter`.
    """

    def __init__(
        self, model: SegmentationModule, *, decay: float = 0.99, confidence: float = 0.968, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.decay, self.confidence = decay, confidence

    def target_loss(self, target: Batch, source: Batch) -> Tensor:
        """Return the pseudo-label loss, weighted by the fraction of confident pixels.

        Args:
            target: The batch of the target domain.
            source: The batch of the source domain, with its ``logits``.
        """
        self._update_teacher(1 - self.decay)
        confidence, labels = self._predict_with_teacher(target).max(dim=1)
        image = target["image"].float()
        valid = target["valid"]
        weights = (((confidence >= self.confidence) & valid).sum() / valid.sum().clamp(min=1)).expand_as(confidence)
        margins = (0, labels.shape[2] - source["mask"].shape[2], 0, labels.shape[1] - source["mask"].shape[1])
        order = torch.arange(len(image), device=image.device) % len(source["mask"])
        mask = functional.pad(source["mask"][order], margins, value=IGNORE)
        pasted = draw_class_mix_mask(mask, len(self.model.schema.classes))
        image = functional.pad(source["image"][order].float(), margins).where(pasted[:, None], image)
        labels = mask.where(pasted, labels)
        weights = weights.where(~pasted, 1)
        valid = valid | pasted
        return self._compute_pseudo_label_loss(image, valid, labels, weights)


def draw_class_mix_mask(mask: Tensor, classes: int) -> Tensor:
    """For each mask, the pixels of a random half of its classes, rounded up."""
    flat = mask.flatten(1)
    present = torch.zeros(len(mask), IGNORE + 1, dtype=torch.bool, device=mask.device).scatter_(1, flat, True)
    present[:, classes:] = False
    ranks = torch.rand(present.shape, device=mask.device).where(present, 2).argsort(dim=1).argsort(dim=1)
    return (ranks < (present.sum(dim=1, keepdim=True) + 1) // 2).gather(1, flat).view_as(mask)


class ClassBalanced(_TeacherAdapter):
    """CBST: in each round, the current model gives pseudo-labels to the most confident pixels of each class.

    Args:
        model: The model.
        share: The fraction of each class's pixels that get a pseudo-label.
        rounds: How many times the teacher is replaced by the model.
        **options: For `Adapter`.
    """

    counts: Tensor

    def __init__(self, model: SegmentationModule, *, share: float = 0.5, rounds: int = 4, **options: Any) -> None:
        super().__init__(model, **options)
        self.share, self.rounds, self._round = share, rounds, 0
        self.register_buffer("counts", torch.zeros(len(model.schema.classes), _BINS), persistent=False)

    def on_train_start(self) -> None:
        """Create the function that gives the run's progress."""
        super().on_train_start()
        self._progress = create_progress_function(self.trainer)

    def target_loss(self, target: Batch, source: Batch) -> Tensor:
        """Return half the cross-entropy of the pseudo-labels.

        Args:
            target: The batch of the target domain.
            source: The batch of the source domain, with its ``logits``.
        """
        if (round_index := int(self._progress(self.global_step) * self.rounds)) > self._round:
            self._round = round_index
            self._update_teacher(1)
            self.counts.zero_()
        labels = self.labels(self._predict_with_teacher(target), target["valid"])
        has_label = (labels != IGNORE).float()
        return self._compute_pseudo_label_loss(
            target["image"].float(), target["valid"], labels, 0.5 * has_label / has_label.mean().clamp(min=0.01)
        )

    def labels(self, probabilities: Tensor, valid: Tensor) -> Tensor:
        """Return the class that most exceeds its threshold, or 255. Thresholds come from the round's pixels so far.

        Args:
            probabilities: The teacher's, shaped (batch, classes, height, width).
            valid: Where the images are valid.
        """
        confidence, best = probabilities.max(dim=1)
        bins = best * _BINS + (confidence * _BINS).long().clamp(max=_BINS - 1)
        self.counts.view(-1).index_add_(0, bins.flatten(), valid.flatten().float())
        totals = self.counts.sum(dim=1, keepdim=True)
        thresholds = (self.counts.cumsum(dim=1) <= (1 - self.share) * totals).sum(dim=1).clamp(min=1) / _BINS
        ratio, labels = (probabilities / thresholds[:, None, None]).max(dim=1)
        return labels.where((ratio >= 1) & valid, IGNORE)
