import pytest
import segmentation_models_pytorch as smp
import torch
from torch.nn import functional

from vegseg.training.losses import compute_segmentation_loss
from vegseg.training.metrics import SplitScores

LOSS_WEIGHTS = {"cross_entropy": 1, "dice": 1, "focal": 0.5}


@pytest.fixture
def batch():
    torch.manual_seed(0)
    mask = torch.randint(0, 3, (2, 12, 12))
    mask[:, :5] = 255
    return torch.randn(2, 3, 12, 12, requires_grad=True), mask


def test_loss_terms_match_reference_implementations(batch):
    logits, mask = batch
    pixel_losses = functional.cross_entropy(logits, mask, ignore_index=255, reduction="none")[mask != 255]
    expected = {
        "cross_entropy": pixel_losses.mean(),
        "dice": smp.losses.DiceLoss("multiclass", ignore_index=255)(logits, mask),
        "focal": ((1 - (-pixel_losses).exp()) ** 2 * pixel_losses).mean(),
    }
    for name, value in expected.items():
        torch.testing.assert_close(compute_segmentation_loss(logits, mask, {name: 1}), value)
    torch.testing.assert_close(
        compute_segmentation_loss(logits, mask, LOSS_WEIGHTS),
        sum(LOSS_WEIGHTS[name] * expected[name] for name in LOSS_WEIGHTS),
    )
    weighted = functional.cross_entropy(logits, mask, torch.tensor([1.0, 5, 2]), ignore_index=255)
    torch.testing.assert_close(
        compute_segmentation_loss(logits, mask, {"cross_entropy": 1}, class_weights=[1, 5, 2]), weighted
    )


def test_ignored_pixels_do_not_affect_loss(batch):
    """Guards against ignored pixels diluting the loss."""
    logits, mask = batch
    torch.testing.assert_close(
        compute_segmentation_loss(logits, mask, LOSS_WEIGHTS),
        compute_segmentation_loss(logits[:, :, 5:], mask[:, 5:], LOSS_WEIGHTS),
    )


def test_fully_ignored_batch_gives_differentiable_zero_loss(batch):
    """Guards against a batch without labelled pixels."""
    logits, mask = batch
    loss = compute_segmentation_loss(logits, torch.full_like(mask, 255), LOSS_WEIGHTS, class_weights=[1, 2, 3])
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loss_does_not_overflow(dtype):
    """Guards against dice overflowing in float16."""
    logits, mask = (8 * torch.randn(1, 2, 512, 512)).to(dtype), torch.zeros(1, 512, 512, dtype=torch.uint8)
    with torch.autocast("cpu", dtype):
        loss = compute_segmentation_loss(logits, mask, LOSS_WEIGHTS)
    assert loss.dtype == torch.float32
    assert loss == compute_segmentation_loss(logits.float(), mask, LOSS_WEIGHTS) < 10


def test_split_scores_accumulate_one_confusion_matrix(batch):
    logits, mask = batch
    metric = SplitScores("abc")
    for batch_slice in (slice(0, 1), slice(1, 2)):
        metric.update(logits[batch_slice], mask[batch_slice], torch.tensor(1.0))
    expected = [
        [((mask == reference) & (logits.argmax(1) == predicted)).sum() for predicted in range(3)]
        for reference in range(3)
    ]
    assert metric.counts.tolist() == expected
