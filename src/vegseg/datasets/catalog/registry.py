"""Look up dataset loaders by name, for the CLI and configuration files."""

import importlib
from collections.abc import Callable

from vegseg.datasets.datamodule import SegmentationData
from vegseg.errors import check_choice

_NON_DIRECTORY_LOADERS = ("series", "torchgeo", "unlabelled")


def loader(name: str) -> Callable[..., SegmentationData]:
    """Return the function ``load_<name>``, which loads a dataset from a directory.

    Args:
        name: The dataset name, such as ``"folder"``, ``"multiveg"`` or ``"loveda"``.
    """
    package = importlib.import_module("vegseg.datasets")
    names = [key.removeprefix("load_") for key in package.__all__ if key.startswith("load_")]
    check_choice("dataset", name, [candidate for candidate in names if candidate not in _NON_DIRECTORY_LOADERS])
    return getattr(package, f"load_{name}")
