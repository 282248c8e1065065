"""Gated late fusion, which SegGen proposes for an input that reduces accuracy under early fusion."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.models import registry
from vegseg.models.early_fusion import flatten_time_steps, get_channel_names
from vegseg.models.output import Branch, Output
from vegseg.schema import Schema

_GATE_CHANNELS = 16
_GATE_BIAS = -2.0  # the initial gate value is sigmoid(-2), about 1/8


class GatedFusion(nn.Module):
    """Adds the logits of each auxiliary input to those of the image, weighted by a gate per class and pixel.

    In training mode, the logits of each stream are also returned as an auxiliary `Branch`.

    Args:
        streams: The network of each input, by input key.
        schema: The schema that defines the inputs and the classes.
    """

    def __init__(self, streams: Mapping[str, nn.Module], schema: Schema) -> None:
        super().__init__()
        self._input_specs = {"image": schema, **schema.inputs}
        class_count = len(schema.classes)
        self.streams = nn.ModuleList(streams[key] for key in self._input_specs)
        self.gates = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(2 * class_count, _GATE_CHANNELS, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(_GATE_CHANNELS, class_count, 1),
            )
            for _ in schema.inputs
        )

    def forward(self, image: Tensor, **auxiliary_inputs: Tensor) -> Tensor | Output:
        """Return the fused logits of ``image`` and ``auxiliary_inputs``."""
        inputs, branches, aux_outputs = {"image": image, **auxiliary_inputs}, [], list[Any]()
        for (key, spec), stream in zip(self._input_specs.items(), self.streams, strict=True):
            output = stream(flatten_time_steps(inputs[key], spec, image))
            branches.append(Branch(output.logits if isinstance(output, Output) else output, key))
            aux_outputs += output.aux if isinstance(output, Output) else ()
        logits = branches[0].logits
        for gate, (branch_logits, _) in zip(self.gates, branches[1:], strict=True):
            probabilities = torch.cat([branches[0].logits.softmax(dim=1), branch_logits.softmax(dim=1)], dim=1)
            logits = logits + (gate(probabilities.detach()) + _GATE_BIAS).sigmoid() * branch_logits
        aux_outputs += branches if self.gates else []
        return Output(logits, aux_outputs) if self.training and aux_outputs else logits


def build_gated_fusion(schema: Schema, *, stream: str = "fpn_lite", encoder: str, **options: Any) -> GatedFusion:
    """Build a `GatedFusion` with one ``stream`` network, with ``encoder`` and ``options``, per input of ``schema``."""
    stream_encoder = encoder if registry.get_default_encoder(stream) else None
    input_specs = {"image": schema, **schema.inputs}
    schemas = {key: Schema(get_channel_names(key, spec), schema.classes) for key, spec in input_specs.items()}
    streams = {key: registry.create(stream, schemas[key], encoder=stream_encoder, **options) for key in schemas}
    return GatedFusion(streams, schema)
