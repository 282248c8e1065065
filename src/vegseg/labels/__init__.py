"""Conversion of annotations to masks of class ids, label fusion, and inter-annotator agreement."""

from vegseg.labels.agreement import Agreement, fleiss_kappa
from vegseg.labels.colors import from_colors
from vegseg.labels.fusion import FORTY_CLASSES, fuse
from vegseg.labels.labelme import from_labelme, to_labelme
from vegseg.labels.plots import PlotStatistics, describe_plots, sample_plots
from vegseg.labels.smoothing import smooth
from vegseg.labels.statistics import class_statistics
from vegseg.labels.value_mapping import MaskValues, resolve_value_mappings
from vegseg.labels.vectors import from_vectors

__all__ = [
    "FORTY_CLASSES",
    "Agreement",
    "MaskValues",
    "PlotStatistics",
    "class_statistics",
    "describe_plots",
    "fleiss_kappa",
    "from_colors",
    "from_labelme",
    "from_vectors",
    "fuse",
    "resolve_value_mappings",
    "sample_plots",
    "smooth",
    "to_labelme",
]
