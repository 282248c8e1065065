"""Whether a network runs only library code, which keeps no Python state between calls."""

from collections.abc import Callable
from typing import Any

from torch import nn

_LIBRARIES = ("torch.", "torchvision.", "timm.", "segmentation_models_pytorch.", "vegseg.")


def get_hook_tables(layer: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    """Return the dictionaries that hold the forward and backward hooks of ``layer``. Torch has no public getter."""
    return layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks


def is_library_code(function: Callable[..., Any]) -> bool:
    """Return whether ``function`` is defined in vegseg or in one of the libraries that its networks come from."""
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES)


def runs_only_library_code(network: nn.Module) -> bool:
    """Return whether no layer of ``network`` has a user's ``forward`` or hook."""
    layers = list(network.modules())
    hooks = [hook for layer in layers for table in get_hook_tables(layer) for hook in table.values()]
    return all(map(is_library_code, [*hooks, *(layer.forward for layer in layers)]))
