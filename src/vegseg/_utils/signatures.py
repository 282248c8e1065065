"""Signatures of users' callables, whose annotations may name what is imported only under ``TYPE_CHECKING``."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of ``function``, with undefined names in its annotations left as forward references."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def freeze_annotations(function: Callable[..., Any]) -> None:
    """Evaluate the annotations of ``function`` now, as far as they are defined, so that inspecting it cannot fail."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        function = inspect.unwrap(function)
        function.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
