"""How many worker processes load data, and how they are started."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

import cv2

from vegseg._utils.parallel import count_usable_cores
from vegseg.errors import OptionError

_MAX_WORKERS = 16
_MIN_BATCHES_PER_WORKER = 2


def get_worker_options(
    num_workers: int | None, *, device_type: str, batch_count: int, process_count: int, runs_user_code: bool
) -> dict[str, Any]:
    """Return the arguments of a ``DataLoader`` that concern its workers.

    Args:
        num_workers: The user's choice. By default the cores that training leaves idle, unless workers cannot start.
        device_type: Where the network runs. On the CPU it needs every core.
        batch_count: The batches of an epoch. A few are loaded sooner than workers start.
        process_count: How many processes train.
        runs_user_code: Whether loading runs code that may have been typed into a notebook.
    """
    start_method = _select_start_method()
    script = getattr(sys.modules["__main__"], "__file__", None)
    # A spawned worker runs the script again from its top, and cannot import what a notebook defines.
    is_unguarded = start_method != "fork" and script is not None and not _has_main_guard(Path(script))
    if num_workers is None:
        would_fail = is_unguarded or (start_method != "fork" and script is None and runs_user_code)
        idle_core_count = min(
            count_usable_cores() // process_count - 1, batch_count // _MIN_BATCHES_PER_WORKER, _MAX_WORKERS
        )
        num_workers = 0 if device_type == "cpu" or would_fail else idle_core_count
    if num_workers <= 0:
        return {}
    if is_unguarded:
        raise OptionError(
            f"num_workers={num_workers} with the start method {start_method!r} would run {script} again in each "
            'worker. Put its code under if __name__ == "__main__":, or pass num_workers=0.'
        )
    return {
        "num_workers": num_workers,
        "multiprocessing_context": start_method,
        "persistent_workers": True,
        "worker_init_fn": _initialize_worker,
    }


def _select_start_method() -> str:
    """Fork on Linux, unless the user has set spawn. Python's default, forkserver, has the limits of spawn."""
    is_forkable = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    return "fork" if is_forkable else multiprocessing.get_start_method()


def _has_main_guard(script: Path) -> bool:
    return script.name == "__main__.py" or (script.is_file() and b"__main__" in script.read_bytes())


def _initialize_worker(_: int) -> None:
    """Keep OpenCV to one thread, because the workers already fill the cores."""
    cv2.setNumThreads(0)
