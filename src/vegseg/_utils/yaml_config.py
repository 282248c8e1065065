"""Reading of user-written YAML configuration files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from vegseg._utils.files import read_text
from vegseg._utils.text_formats import normalize_name
from vegseg.errors import OptionError, VegsegError

_MAX_CHARACTERS = 100_000


@contextmanager
def open_yaml_config(path: Path, example: str) -> Iterator[dict[str, Any]]:
    """Yield the settings in ``path`` by normalised key, and prefix validation errors of the block with ``path``."""
    try:
        if len(text := read_text(path)) > _MAX_CHARACTERS:
            raise OptionError(f"The file exceeds the limit of {_MAX_CHARACTERS:,} characters for a configuration file.")
        yield normalize_mapping_keys(YAML(typ="safe", pure=True).load(text), "The file", example)
    except (YAMLError, RecursionError) as error:
        raise OptionError(f"{path} is not valid YAML: {error}") from error
    except (OptionError, TypeError, ValueError) as error:
        if isinstance(error, VegsegError) and not isinstance(error, OptionError):
            raise
        raise OptionError(f"{path}: {error}") from error


def normalize_mapping_keys(value: Any, source_name: str, example: str = "") -> dict[str, Any]:
    """Return the mapping ``value`` with normalised keys and without None values."""
    if not isinstance(value, Mapping):
        raise OptionError(f"{source_name} must be lines of 'key: value'{example and f', such as {example!r}'}.")
    normalized = {normalize_name(str(key)): item for key, item in value.items() if item is not None}
    if len(normalized) < sum(item is not None for item in value.values()):
        raise OptionError(f"{source_name} has the same key in two spellings. Remove the duplicate.")
    return normalized
