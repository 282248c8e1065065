"""Validation of numeric parameters."""

from numbers import Real
from typing import Any

from vegseg.errors import OptionError


def check_number(parameter_name: str, value: Any, low: float, high: float) -> None:
    """Raise an `OptionError` unless ``value`` is a real number in ``[low, high]``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise OptionError(f"{parameter_name} must be a number from {low:g} to {high:g}, not {value!r}.")
