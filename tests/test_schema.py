import dataclasses
import json

import pytest

from vegseg import Recipe, Schema, recipes
from vegseg.errors import OptionError
from vegseg.schema import InputSpec


def test_schema_json_round_trip():
    schema = Schema(
        ["R", "Green", "Near Infrared"],
        ["땅", "Tree"],
        statistics=[(1, 2, 0, 9)] * 3,
        optional_bands=["NIR"],
        pixel_size_m=(0.3, 0.5),
        inputs={"depth": InputSpec(["depth"], dtype="float32")},
    )
    assert (schema.bands, schema.optional_bands) == (("red", "green", "nir"), ("nir",))
    assert {Schema.from_dict(json.loads(json.dumps(schema.to_dict())))} == {schema}
    with pytest.raises(dataclasses.FrozenInstanceError):
        schema.bands = ()


def test_generated_class_colors_are_unique():
    assert len({entry.color for entry in Schema(["red"], [f"c{index}" for index in range(60)]).classes}) == 60


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bands": "rgb"}, "list of names"),
        ({"bands": 4}, "list of names"),
        ({"bands": ["r", "red"]}, "repeats red"),
        ({"classes": 3}, "list of names"),
        ({"classes": ["tree"]}, "2 to 255"),
        ({"classes": ["Low veg", "low_veg"]}, "repeats"),
        ({"optional_bands": ["nir"]}, "optional band"),
        ({"radiometry": "raw"}, "as_stored"),
        ({"radiometry": "stretched", "dtype": "uint16"}, "8-bit"),
        ({"pixel_size_m": (0, 1)}, "above zero"),
        ({"inputs": {"valid": InputSpec(["x"])}}, "cannot name"),
    ],
)
def test_schema_rejects_invalid_fields(fields, message):
    with pytest.raises(OptionError, match=message):
        Schema(**{"bands": ["red", "green"]} | fields)


def test_recipe_json_round_trip_and_get_returns_a_copy():
    recipe = Recipe(loss={"focal": 0.5}, class_weights=[1, 2], augmentation=[("Affine", {"scale": (0.9, 1.1)})])
    assert Recipe(**json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert recipes.get("default") == Recipe()
    recipes.get("default").loss.clear()
    assert recipes.get("default").loss


@pytest.mark.parametrize(
    "changes", [{"loss": {"mse": 1}}, {"loss": {}}, {"batch_size": 0}, {"warmup": 1}, {"augmentation": [object()]}]
)
def test_recipe_rejects_invalid_fields(changes):
    with pytest.raises(OptionError):
        Recipe(**changes)
