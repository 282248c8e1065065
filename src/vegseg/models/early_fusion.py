"""Early fusion: auxiliary inputs and time steps become extra input channels of a single-stream network."""

import torch
from torch import Tensor, nn

from vegseg.errors import SchemaError
from vegseg.models.output import Output
from vegseg.schema import InputSpec, Schema


def get_channel_names(key: str, spec: InputSpec) -> list[str]:
    """Return a name for each band of each time step of the input ``key``, which ``spec`` describes.

    A single-date image keeps its band names, because pretrained filters are assigned by name.
    """
    if key == "image" and not spec.times:
        return list(spec.bands)
    return [f"{key}_{band}_{step}" for step in range(max(len(spec.times), 1)) for band in spec.bands]


def create_stacked_schema(schema: Schema) -> Schema:
    """Return the schema of a single image whose bands are all inputs and time steps of ``schema``."""
    input_specs = {"image": schema, **schema.inputs}
    return Schema([name for key, spec in input_specs.items() for name in get_channel_names(key, spec)], schema.classes)


def flatten_time_steps(values: Tensor, spec: InputSpec, reference: Tensor) -> Tensor:
    """Check the time steps of ``values`` against ``spec``, and reshape it to (batch, steps * bands, height, width).

    A non-spatial input is broadcast to the height and width of ``reference``.
    """
    flattened = values.flatten(1, -3)
    if flattened.shape[1] != spec.plane_count:
        raise SchemaError(
            f"This network takes exactly {spec.time_steps_description}. For a variable step count, use utae or mtsvit."
        )
    return flattened.expand(-1, -1, *reference.shape[-2:])


class EarlyFusion(nn.Module):
    """Concatenates all inputs along the channel axis and passes them to a single-stream network.

    Args:
        model: A network that was built for ``create_stacked_schema(schema)``.
        schema: The schema of the separate inputs.
    """

    def __init__(self, model: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.model, self._input_specs = model, {"image": schema, **schema.inputs}

    def forward(self, image: Tensor, **auxiliary_inputs: Tensor) -> Tensor | Output:
        """Return the output of the wrapped network for ``image`` and ``auxiliary_inputs``."""
        inputs = {"image": image, **auxiliary_inputs}
        flattened = [flatten_time_steps(inputs[key], spec, image) for key, spec in self._input_specs.items()]
        return self.model(torch.cat(flattened, dim=1).contiguous(memory_format=torch.channels_last))
