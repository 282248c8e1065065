"""Format version checks and parse errors for the JSON metadata that vegseg stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vegseg.errors import VegsegError


@contextmanager
def wrap_parse_errors(path: object, error_type: type[VegsegError], remedy: str) -> Iterator[None]:
    """Convert the exceptions caused by a missing or mistyped field to ``error_type``, with ``path`` and ``remedy``."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        if isinstance(error, error_type):
            raise
        cause = str(error).rstrip(".") if isinstance(error, ValueError) else repr(error)
        raise error_type(f"{path} is damaged: {cause}. {remedy}") from error


def check_format_version(metadata: Any, max_version: int, path: object, error_type: type[VegsegError]) -> None:
    """Raise ``error_type`` if the format version in ``metadata`` exceeds ``max_version``."""
    if metadata["format"] > max_version:
        raise error_type(
            f"{path} has format {metadata['format']}, but this vegseg reads up to {max_version}. Upgrade vegseg."
        )
