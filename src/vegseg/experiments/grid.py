"""`benchmark`: a grid of runs, one for each network and seed."""

import gc
import logging
import shutil
import tempfile
import traceback
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from vegseg._utils.files import PathLike, check_writable, to_path, write_text
from vegseg._utils.text_formats import casefold_text
from vegseg.datasets import SegmentationData
from vegseg.errors import OptionError, check_choice, emit_warning
from vegseg.experiments.candidates import Candidate, Networks, parse_networks
from vegseg.experiments.published import PAPERS
from vegseg.experiments.results import Results
from vegseg.experiments.run import Run, to_directory_name
from vegseg.recipes import Recipe
from vegseg.training.trainer_setup import check_trainer_options

_FINGERPRINTED_PREFIXES = ("max_", "min_", "limit_", "precision", "accumulate_", "gradient_clip_")

_log = logging.getLogger("vegseg")


def benchmark(
    data: SegmentationData,
    networks: Networks,
    *,
    recipe: str | Recipe | None = None,
    seeds: Sequence[int] = (0,),
    run_dir: PathLike | None = None,
    split: str | None = None,
    published: str | pd.DataFrame | None = None,
    **trainer_options: Any,
) -> Results:
    """Train and score each network with each seed. A failed run is reported, and the others continue.

    Args:
        data: The dataset. All runs share its splits.
        networks: A list, or a dict by label. Each is a name, ``"name/encoder"``, a module, a function from the
            schema to a module, or a dict with ``network`` and overrides: ``recipe``, ``data`` or arguments for
            `vegseg.SegmentationModule`.
        recipe: The training recipe or its name. By default the data's.
        seeds: The random seeds. Each determines the initial weights, the crops and the augmentation of one run.
        run_dir: The parent of the run directories. Repeating the call skips finished runs and resumes an interrupted
            one. If None, the runs are stored in a temporary directory that is deleted with the results.
        split: The split to score. By default the test split, or validation if there is none.
        published: Published scores to show next to the measured ones: ``"multiveg"``, ``"worldview3"``, or a data
            frame with one row for each label and a column for each score. By default those of the recipe's paper.
        **trainer_options: Keyword arguments for `vegseg.train`, such as ``max_epochs`` or ``max_time``.
    """
    specs = parse_networks(networks)
    candidates = [Candidate.from_settings(label, spec, data, recipe) for label, spec in specs.items()]
    _check_arguments(candidates, seeds, trainer_options)
    split = split or ("test" if len(data.test) else "val")
    data.split(split)
    if isinstance(published, str):
        check_choice("paper", published, PAPERS)
    paper = published if published is not None else recipe
    paper_scores = paper if isinstance(paper, pd.DataFrame) else PAPERS.get(paper) if isinstance(paper, str) else None

    root = to_path(run_dir or tempfile.mkdtemp(prefix="vegseg-"))
    check_writable(root / "runs")
    limits = {name: str(value) for name, value in trainer_options.items() if name.startswith(_FINGERPRINTED_PREFIXES)}
    runs = []
    for candidate in candidates:
        fingerprint = _try_compute_fingerprint(candidate) | {"limits": limits, "split": split}
        runs += [Run(candidate, int(seed), root, fingerprint) for seed in seeds]
    results = Results(runs, split, paper_scores)
    if run_dir is None:
        weakref.finalize(results, shutil.rmtree, root, ignore_errors=True)
    pending = sorted((run for run in runs if run.result is None), key=lambda run: list(seeds).index(run.seed))
    for position, run in enumerate(pending, 1):
        if trainer_options.get("enable_progress_bar", True):
            _log.warning("Run %d of %d: %s, seed %d", position, len(pending), run.candidate.label, run.seed)
        reraise = run is pending[-1] and not any(other.result for other in runs)  # every other run has failed
        _try_execute_run(run, split, trainer_options, reraise=reraise)
    return results


def _try_compute_fingerprint(candidate: Candidate) -> dict[str, Any]:
    try:
        return candidate.compute_fingerprint()
    except Exception:  # a network that cannot be built fails in its own run, without aborting the others
        return {}


def _try_execute_run(run: Run, split: str, trainer_options: Mapping[str, Any], *, reraise: bool) -> None:
    error_path: Path = run.directory.path / "error.txt"
    try:
        run.execute(split, trainer_options)
        error_path.unlink(missing_ok=True)
    except Exception as error:  # any error from the user's network or from the system
        if reraise:
            raise
        run.error = f"{type(error).__name__}: {error}"
        emit_warning(f"{run.candidate.label} failed with seed {run.seed}. {run.error}")
        write_text(error_path, traceback.format_exc(), overwrite=True)
    gc.collect()  # a trainer and its module form a reference cycle
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _check_arguments(candidates: Sequence[Candidate], seeds: Sequence[int], trainer_options: Mapping[str, Any]) -> None:
    """Fail fast on arguments that would otherwise raise hours later, or in every run."""
    if not candidates:
        raise OptionError("networks is empty. Pass at least one, such as ['unet', 'fpn'].")
    if len({casefold_text(to_directory_name(candidate.label)) for candidate in candidates}) < len(candidates):
        raise OptionError("Two labels differ only in letter case or punctuation, and share a directory. Rename one.")
    is_valid = isinstance(seeds, list | tuple | range) and all(isinstance(seed, int) and seed >= 0 for seed in seeds)
    if not is_valid or not 0 < len(set(seeds)) == len(seeds):
        raise OptionError(f"seeds= must be a list of distinct non-negative integers, such as [0, 1, 2], not {seeds!r}.")
    check_trainer_options(trainer_options)
    devices = trainer_options.get("devices", 1)
    if devices != 1 and not (isinstance(devices, list) and len(devices) == 1):
        raise OptionError(
            "A benchmark trains each run on one device. To use several, start a process for each with its own "
            "CUDA_VISIBLE_DEVICES and seeds= in the same run_dir, then call it once more with all seeds."
        )
