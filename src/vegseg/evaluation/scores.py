"""Accuracy metrics, all computed from one confusion matrix whose rows are the true classes."""

from collections.abc import Sequence

import numpy as np

from vegseg.errors import LabelError, format_list
from vegseg.schema import IGNORE


def confusion_matrix(truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Count pixels by true class (rows) and predicted class (columns), excluding those that are 255 in either array.

    Args:
        truth: The ground-truth class ids.
        prediction: The predicted class ids, with the shape of ``truth``.
        class_count: The number of classes.
    """
    if truth.shape != prediction.shape:
        raise LabelError(f"truth has shape {truth.shape}, but prediction has shape {prediction.shape}.")
    for ids in (truth, prediction):
        if ids.size and (invalid := ids[((ids < 0) | (ids >= class_count)) & (ids != IGNORE)]).size:
            raise LabelError(
                f"Class ids must be from 0 to {class_count - 1}, but found {format_list(np.unique(invalid))}."
            )
    packed_pairs = truth.astype(np.uint16) << 8 | prediction.astype(np.uint16)
    return np.bincount(packed_pairs.ravel(), minlength=2**16).reshape(256, 256)[:class_count, :class_count].copy()


def class_scores(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return the IoU, F1, producer's accuracy (recall) and user's accuracy (precision) of each class.

    A class that is absent from both truth and prediction scores NaN. A class absent from only one of them scores 0.

    Args:
        matrix: A confusion matrix with true classes as rows and predicted classes as columns.
    """
    true_positives = np.diag(matrix)
    true_counts = matrix.sum(axis=1)
    predicted_counts = matrix.sum(axis=0)

    def divide_counts(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return np.where(true_counts + predicted_counts > 0, numerator / np.maximum(denominator, 1), np.nan)

    return {
        "iou": divide_counts(true_positives, true_counts + predicted_counts - true_positives),
        "f1": divide_counts(2 * true_positives, true_counts + predicted_counts),
        "producers_accuracy": divide_counts(true_positives, true_counts),
        "users_accuracy": divide_counts(true_positives, predicted_counts),
    }


def overall_scores(matrix: np.ndarray) -> dict[str, float]:
    """Return overall accuracy, macro averages over the classes that occur, and Cohen's kappa, NaN where undefined.

    Args:
        matrix: A confusion matrix with true classes as rows and predicted classes as columns.
    """
    scores = class_scores(matrix)
    is_present = ~np.isnan(scores["iou"])
    with np.errstate(invalid="ignore", divide="ignore"):
        fractions = matrix / matrix.sum()
        accuracy = np.trace(fractions)
        chance_agreement = fractions.sum(axis=0) @ fractions.sum(axis=1)
        means = {name: float(values[is_present].sum() / is_present.sum()) for name, values in scores.items()}
        return {
            "overall_accuracy": float(accuracy),
            "miou": means["iou"],
            "mf1": means["f1"],
            "mean_precision": means["users_accuracy"],
            "mean_recall": means["producers_accuracy"],
            "kappa": float((accuracy - chance_agreement) / (1 - chance_agreement)),
        }


def compute_all_scores(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """Return the overall scores, and the per-class scores under keys such as ``"tree_iou"``."""
    return overall_scores(matrix) | {
        f"{name}_{score}": value
        for score, values in class_scores(matrix).items()
        for name, value in zip(classes, values.tolist(), strict=True)
    }
