"""Matching of auxiliary inputs and time series to a schema."""

from collections.abc import Mapping

import numpy as np

from vegseg.errors import SchemaError, check_type, emit_warning, format_list
from vegseg.raster.scene import Scene
from vegseg.raster.series import Series
from vegseg.schema import InputSpec, Schema
from vegseg.tiling import split_window

_SAMPLE_BLOCK_COUNT, _SAMPLE_BLOCK_PX = 9, 128


def check_input_keys(inputs: Mapping[str, object], expected: Schema) -> None:
    """Raise a `SchemaError` if ``inputs`` has keys that the model does not use."""
    check_type(inputs, Mapping, "inputs= to be a table like {'height': 'ndsm.tif'}")
    if unused_keys := [key for key in inputs if key not in expected.inputs]:
        expected_keys = format_list(expected.inputs) or "none"
        raise SchemaError(
            f"The model does not take {format_list(unused_keys)}. Its auxiliary inputs are: {expected_keys}."
        )


def match_auxiliary_inputs(
    scene: Scene, inputs: Mapping[str, Series], expected: Schema, *, check_values: bool
) -> dict[str, Series]:
    """Validate the model's inputs and resample them to the scene's grid. ``check_values`` also checks their range."""
    if "image" in inputs and not expected.times:
        raise SchemaError(f"{scene.name} is a time series, but the model takes one image. Use a time series model.")
    if expected.times and "image" not in inputs:
        raise SchemaError(
            f"{scene.name} is one image, but the model takes a series of {expected.time_steps_description}. Create one "
            "with vegseg.preprocessing.compose."
        )
    if missing := sorted(expected.inputs.keys() - inputs.keys()):
        raise SchemaError(f"The model also takes {format_list(missing)}. Pass inputs={{{missing[0]!r}: ...}}.")
    matched = {}
    for key, spec in expected.further.items():
        spec.check_input(inputs[key].to_input_spec(), f"{inputs[key].name}, the model's {key},")
        matched[key] = inputs[key].on(scene.grid)
        if check_values and spec.statistics:
            _check_value_range(matched[key], scene, spec, key)
    return matched


def _check_value_range(series: Series, scene: Scene, spec: InputSpec, key: str) -> None:
    windows = split_window(scene.grid.window, _SAMPLE_BLOCK_PX)
    indices = np.random.default_rng(0).permutation(len(windows))[:_SAMPLE_BLOCK_COUNT]
    samples = [series.read(windows[index], spec.bands).swapaxes(0, 1).reshape(len(spec.bands), -1) for index in indices]
    mismatches = []
    for band, values, statistics in zip(spec.bands, np.concatenate(samples, axis=1), spec.statistics, strict=True):
        if (values := values[~np.isnan(values)]).size:
            low, median, high = np.percentile(values, (1, 50, 99))
            training_range = statistics.high - statistics.low
            is_too_small = 0 < max(abs(low), abs(high)) < training_range / 1000
            if training_range and (
                is_too_small or not statistics.low - training_range <= median <= statistics.high + training_range
            ):
                mismatches.append(
                    f"{band} from {low:.4g} to {high:.4g}, but the training range is "
                    f"{statistics.low:.4g} to {statistics.high:.4g}"
                )
    if key == "image" and len(mismatches) > len(spec.bands) / 2:
        raise SchemaError(
            f"{series.name} has {mismatches[0]}. Compose it in the model's units, with scale= and offset=."
        )
    if mismatches:
        emit_warning(f"{series.name} has {mismatches[0]}. Check its units and the measured quantity.")
