"""Lazy import of the names that a package lists in ``__init__.pyi``."""

import gc
from collections.abc import Callable
from typing import Any

import lazy_loader


def attach_lazy_imports(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return ``__getattr__``, ``__dir__`` and ``__all__`` for ``package``, whose ``__init__.py`` is ``file``."""
    load_attribute, list_attributes, public_names = lazy_loader.attach_stub(package, file)

    def load_without_gc(name: str) -> Any:
        """Pause the garbage collector, which would rescan the million long-lived objects of torch and Lightning."""
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            return load_attribute(name)
        finally:
            if gc_was_enabled:
                gc.enable()

    return load_without_gc, list_attributes, public_names
