"""Exceptions and warnings for invalid user input.

Every exception derives from `VegsegError` and from the matching built-in exception. Its message states the file, the
cause and the remedy.
"""

import difflib
import math
import sys
import warnings
from collections.abc import Collection, Hashable, Iterable
from numbers import Real
from typing import Any

_MAX_CHOICES = 45


class VegsegError(Exception):
    """Base class of all exceptions for invalid user input."""


class OptionError(VegsegError, ValueError):
    """An argument has an invalid value."""


class DataNotFoundError(VegsegError, FileNotFoundError):
    """A file, a dataset or pretrained weights were not found."""


class FileError(VegsegError, OSError):
    """A file cannot be read or written."""


class OutputExistsError(VegsegError, FileExistsError):
    """Writing would replace an input, or an existing file without ``overwrite=True``."""


class BandError(VegsegError, ValueError):
    """The band order is ambiguous, or a required band is missing."""


class GridError(VegsegError, ValueError):
    """Rasters lack the required georeferencing or cannot be aligned."""


class LabelError(VegsegError, ValueError):
    """The values of a mask cannot be mapped to classes."""


class DatasetError(VegsegError, ValueError):
    """The files of a dataset are inconsistent."""


class SchemaError(VegsegError, ValueError):
    """The data does not match the schema of the model."""


class ModelFileError(VegsegError, ValueError):
    """A model cannot be saved or loaded."""


class VegsegWarning(UserWarning):
    """Base class of all warnings about user input."""


class BandOrderWarning(VegsegWarning):
    """The pixel values or the band descriptions contradict the band order in use."""


class UnfamiliarSceneWarning(VegsegWarning):
    """A scene is far outside the training distribution of the model."""


def format_list(items: Iterable[object], *, limit: int = 5) -> str:
    """Join ``items`` with commas for a message. Items beyond ``limit`` are replaced by their count."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def check_choice(parameter_name: str, value: object, choices: Collection[str]) -> None:
    """Raise an `OptionError` that lists ``choices`` and the closest match, unless ``value`` is in ``choices``."""
    if isinstance(value, Hashable) and value in choices:
        return
    choices_by_key = {str(choice).casefold(): choice for choice in choices}
    matches = [choices_by_key[key] for key in difflib.get_close_matches(str(value).casefold(), choices_by_key, n=5)]
    listed_choices = matches if matches and len(choices) > _MAX_CHOICES else choices
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    raise OptionError(
        f"Unknown {parameter_name} {value!r}. Choose from: "
        f"{format_list(listed_choices, limit=_MAX_CHOICES)}.{suggestion}"
    )


def check_type(value: object, expected_type: Any, description: str) -> None:
    """Raise an `OptionError` unless ``value`` is an instance of ``expected_type``, described by ``description``."""
    if not isinstance(value, expected_type):
        raise OptionError(f"Expected {description}, not a {type(value).__name__}. Check the arguments and their order.")


def check_positive(parameter_name: str, value: float, *, zero: bool = False) -> None:
    """Raise an `OptionError` unless ``value`` is a finite positive number, or is 0 with ``zero=True``."""
    if not isinstance(value, Real) or not (0 < value < math.inf or (zero and value == 0)):
        raise OptionError(
            f"{parameter_name} must be a number {'of at least zero' if zero else 'above zero'}, not {value!r}."
        )


def emit_warning(message: str, category: type[VegsegWarning] = VegsegWarning) -> None:
    """Emit a warning that is attributed to the first stack frame outside vegseg."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("vegseg."):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)
