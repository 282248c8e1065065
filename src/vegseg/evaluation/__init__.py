"""Accuracy metrics from confusion matrices, reports, and significance tests."""

from vegseg.evaluation.bootstrap import Difference, paired_bootstrap
from vegseg.evaluation.comparison import compare
from vegseg.evaluation.report import Report
from vegseg.evaluation.scores import class_scores, confusion_matrix, overall_scores

__all__ = ["Difference", "Report", "class_scores", "compare", "confusion_matrix", "overall_scores", "paired_bootstrap"]
