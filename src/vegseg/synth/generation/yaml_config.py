"""Parsing of the arguments of `World` from a YAML file."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from vegseg._utils.files import PathLike, to_path
from vegseg._utils.text_formats import normalize_name
from vegseg._utils.yaml_config import normalize_mapping_keys, open_yaml_config
from vegseg.errors import OptionError, check_choice
from vegseg.synth.generation.biomes import BIOMES, Biome, Layer


@contextmanager
def open_world_config(source: PathLike, world_class: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    """Yield the arguments for ``world_class``. Argument errors raised in the ``with`` block get the file's path."""
    path = to_path(source)
    with open_yaml_config(path, "preset: forest") as config:
        arguments = _parse_arguments(config, world_class, "the world")
        for key in arguments.keys() & {"dem", "biome_mask"}:
            arguments[key] = path.parent / to_path(str(arguments[key]))
        if isinstance(biomes := arguments.get("biomes"), list):
            arguments["biomes"] = [biome if isinstance(biome, str) else _parse_biome(biome) for biome in biomes]
        yield arguments


def _parse_arguments(config: Any, cls: Callable[..., Any], section_name: str) -> dict[str, Any]:
    arguments = normalize_mapping_keys(config, section_name.capitalize())
    for key, value in arguments.items():
        check_choice(f"key of {section_name}", key, list(inspect.signature(cls).parameters))
        if key in ("preset", "season", "labels", "pattern") and isinstance(value, str):
            arguments[key] = normalize_name(value)
    return arguments


def _parse_biome(config: Any) -> Biome:
    """Create a custom biome, or override fields of the built-in biome with the same name."""
    arguments = _parse_arguments(config, Biome, "a biome")
    if "name" not in arguments:
        raise OptionError("A biome has no name. Add the key 'name'.")
    if isinstance(arguments.get("layers"), list):
        arguments["layers"] = [_parse_layer(layer) for layer in arguments["layers"]]
    if isinstance(color := arguments.get("color"), str):
        arguments["color"] = tuple(bytes.fromhex(color.removeprefix("#")))
    base = BIOMES.get(normalize_name(str(arguments["name"])))
    return Biome(**{field.name: getattr(base, field.name) for field in fields(Biome) if base} | arguments)


def _parse_layer(config: Any) -> Layer:
    if not (arguments := _parse_arguments(config, Layer, "a layer")).keys() >= {"assets", "per_ha"}:
        raise OptionError("A layer requires the keys assets and per_ha, such as {assets: beech, per_ha: 200}.")
    return Layer(**arguments)
