"""A constructor's arguments as plain values and back, so that subclasses survive saving."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vegseg._utils.signatures import get_signature
from vegseg.recipes import Recipe
from vegseg.schema import Schema

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": lambda items: tuple(map(decode_value, items)),
    "dict": lambda items: {decode_value(key): decode_value(item) for key, item in items},
    "path": Path,
    "array": lambda stored: np.array(stored[1], stored[0])[()],
    "tensor": lambda stored: torch.from_numpy(np.array(stored[1], stored[0])),
    "schema": Schema.from_dict,
    "recipe": lambda values: Recipe(**values),
}


def encode_value(value: Any) -> Any:
    """Return ``value`` as JSON in which each object is one tag with its content, or raise `TypeError`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode_value(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [encode_value(item) for item in value]}
    if type(value) is dict:
        return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": encode_value(value.detach().cpu().numpy())["array"]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.tolist()]}
    if isinstance(value, Schema | Recipe):
        return {"schema" if isinstance(value, Schema) else "recipe": value.to_dict()}
    raise TypeError(f"a {type(value).__name__} is not a plain value")


def decode_value(stored: Any) -> Any:
    """The inverse of `encode_value`."""
    if isinstance(stored, dict):
        ((tag, content),) = stored.items()
        return _DECODERS[tag](content)
    return [decode_value(item) for item in stored] if isinstance(stored, list) else stored


def _get_positional_names(cls: type) -> list[str]:
    """Return a constructor's positional parameters. ``*args`` is assumed to be forwarded to the parent."""
    names: list[str] = []
    for ancestor in cls.__mro__:
        if "__init__" in vars(ancestor):
            parameters = list(get_signature(vars(ancestor)["__init__"]).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in names]
            if not any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
                break
    return names


def record_arguments(cls: type, arguments: Arguments) -> dict[str, Any]:
    """Return the ``arguments`` of a call of ``cls`` by name, and the names of those that cannot be stored."""
    args, keywords = arguments
    names = _get_positional_names(cls)[: len(args)]
    names += [f"argument_{index}" for index in range(len(names), len(args))]
    values, missing = {}, []
    for name, value in (*zip(names, args, strict=True), *keywords.items()):
        try:
            values[name] = encode_value(value)
        except TypeError:
            missing.append(name)
    return {"values": values, "positional": names, "missing": missing}


def replay_arguments(recorded: Mapping[str, Any], overrides: Mapping[str, Any]) -> Arguments:
    """Return the arguments that repeat a ``recorded`` call, with ``overrides`` applied."""
    keywords = {name: decode_value(value) for name, value in recorded["values"].items()} | dict(overrides)
    return [keywords.pop(name) for name in recorded["positional"]], keywords
