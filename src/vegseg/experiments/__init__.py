"""Benchmarks of several networks and seeds, their comparison, and the papers' experiments built on them."""

from vegseg.experiments.ablations import leave_one_region_out, rgb_against_nir
from vegseg.experiments.config import run_file
from vegseg.experiments.forty import forty
from vegseg.experiments.grid import benchmark
from vegseg.experiments.multiveg import multiveg
from vegseg.experiments.results import Results
from vegseg.experiments.seggen import seggen
from vegseg.experiments.study import Study
from vegseg.experiments.table import Table
from vegseg.experiments.worldview3 import worldview3

__all__ = [
    "Results",
    "Study",
    "Table",
    "benchmark",
    "forty",
    "leave_one_region_out",
    "multiveg",
    "rgb_against_nir",
    "run_file",
    "seggen",
    "worldview3",
]
