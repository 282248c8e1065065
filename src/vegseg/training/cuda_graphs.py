"""A network's forward and backward passes as two CUDA graphs, each launched at once and not kernel by kernel."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vegseg.errors import OptionError

_WARM_UP_COUNT = 2
_CHECK_GRADIENT_SCALE = 2**-8  # sums of such values neither overflow nor vanish in fp16
_CHECK_TOLERANCE = 0.05  # kernels with atomic sums round differently in each run
_ALIGNMENT = 16  # fused optimisers are slower on gradients that do not start at a multiple of their vector width


def map_tensors(function: Callable[[Tensor], Any], output: Any) -> Any:
    """Return a network's output with ``function`` applied to each tensor in its tuples and lists."""
    if isinstance(output, tuple | list):
        items = [map_tensors(function, item) for item in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    return function(output) if isinstance(output, Tensor) else output


def run_without_weight_cache(network: Callable[..., Any], image: Tensor, **inputs: Tensor) -> Any:
    """Call ``network`` under the current autocast, casting the weights anew so that a graph records the casts."""
    device_type = image.device.type
    dtype, is_enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, dtype, enabled=is_enabled, cache_enabled=False):
        return network(image, **inputs)


class TrainingPasses:
    """Runs both passes of a network on private copies of its inputs, and changes no ``grad`` of its parameters.

    Args:
        network: In the mode in which it trains. It may be compiled.
        image: An example of its first argument.
        inputs: Examples of its keyword arguments.
    """

    def __init__(self, network: nn.Module, image: Tensor, inputs: Mapping[str, Tensor]) -> None:
        self.network, self.image = network, image.clone()
        self.inputs = {key: values.clone() for key, values in inputs.items()}
        self.parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        # New leaves on the same memory, because autograd ties the real ones to the stream of earlier steps.
        self._aliases: dict[str, Tensor] = {
            name: nn.Parameter(weight.detach()) for name, weight in self.parameters.items()
        }

    def run_forward(self) -> tuple[Any, list[Tensor]]:
        """Return the network's output, and the tensors in it that have a gradient."""

        def call_with_aliases(image: Tensor, **inputs: Tensor) -> Any:
            return torch.func.functional_call(self.network, self._aliases, (image,), inputs)

        output, tensors = run_without_weight_cache(call_with_aliases, self.image, **self.inputs), list[Tensor]()
        map_tensors(tensors.append, output)
        return output, [tensor for tensor in tensors if tensor.requires_grad]

    def run_backward(self, tensors: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        """Return the gradient of each trained parameter, given the ``gradients`` of the output's ``tensors``."""
        with torch.autocast(self.image.device.type, enabled=False):
            return torch.autograd.grad(tensors, list(self._aliases.values()), gradients, allow_unused=True)

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the batch statistics and the random generators on exit."""
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        try:
            with torch.random.fork_rng([self.image.device] if self.image.is_cuda else []):
                yield
        finally:
            for buffer, values in saved_buffers:
                buffer.copy_(values)

    def warm_up(self) -> None:
        """Run both passes without lasting effect. Raise `RuntimeError` if one of them waits for the GPU."""
        with self.preserve_state():
            for run_index in range(_WARM_UP_COUNT):
                with forbid_synchronization(run_index > 0):  # the first run may compile and tune
                    _, tensors = self.run_forward()
                    self.run_backward(tensors, [torch.zeros_like(tensor) for tensor in tensors])


@contextmanager
def forbid_synchronization(is_forbidden: bool = True) -> Iterator[None]:
    """Make torch raise `RuntimeError` where it would wait for a GPU, if ``is_forbidden``."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error" if is_forbidden else "default")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class GraphedNetwork:
    """Stands in for a network in training, for inputs shaped like the examples, once between backward passes.

    Unlike ``torch.cuda.make_graphed_callables``, it returns copies, so gradients can be accumulated and outputs kept.

    Args:
        passes: What to capture. `RuntimeError` is raised if it cannot be.
    """

    def __init__(self, passes: TrainingPasses) -> None:
        self._passes = passes
        self._forward_graph, self._backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(passes.image.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            passes.warm_up()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graphs get a memory pool of their own
        with torch.cuda.stream(stream):
            with _capture_graph(self._forward_graph):
                output, tensors = passes.run_forward()
            self._output_gradients = [torch.zeros_like(tensor) for tensor in tensors]
            with _capture_graph(self._backward_graph, self._forward_graph.pool()):
                self._pack(passes.run_backward(tensors, self._output_gradients))
        torch.cuda.current_stream().wait_stream(stream)
        self._output, self._tensors = output, tensors
        self.can_run_backward = False
        self._verify()

    def _verify(self) -> None:
        """Raise `RuntimeError` unless a replay on a new input gives the outputs and gradients of eager passes."""
        passes = self._passes
        with passes.preserve_state():
            passes.image.copy_(passes.image.flip(-1))
            gradients = [torch.randn_like(tensor) * _CHECK_GRADIENT_SCALE for tensor in self._tensors]
            with passes.preserve_state(), torch.no_grad():
                replayed = self.replay_forward(), self.replay_backward(tuple(gradients))
            _, tensors = passes.run_forward()
            expected = tensors, passes.run_backward(tensors, gradients)
        for groups in zip(replayed, expected, strict=True):
            actual, reference = (
                torch.cat([tensor.detach().float().flatten() for tensor in group if tensor is not None])
                for group in groups
            )
            if not (actual - reference).norm() <= _CHECK_TOLERANCE * reference.norm():
                raise RuntimeError("its replay differs from the eager passes")

    def _pack(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Copy the gradients into one buffer, each with its parameter's strides, so that one kernel copies them out."""
        self._layouts: list[Any] = []
        offset, parameters = 0, list(self._passes.parameters.values())
        for parameter, gradient in zip(parameters, gradients, strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            self._layouts.append(None if gradient is None else (parameter.shape, strides, offset))
            offset += parameter.numel() + -parameter.numel() % _ALIGNMENT
        self._gradient_buffer = parameters[0].new_empty(offset)
        for view, gradient in zip(self._unpack(self._gradient_buffer), gradients, strict=True):
            if view is not None and gradient is not None:
                view.copy_(gradient)

    def _unpack(self, buffer: Tensor) -> list[Tensor | None]:
        return [layout and buffer.as_strided(*layout) for layout in self._layouts]

    def __call__(self, image: Tensor, **inputs: Tensor) -> Any:
        """Return the network's output for ``image`` and ``inputs``, connected to its parameters for autograd."""
        self._passes.image.copy_(image)
        for key, values in inputs.items():
            self._passes.inputs[key].copy_(values)
        copies = iter(_Replay.apply(self, *self._passes.parameters.values()))
        return map_tensors(lambda tensor: next(copies) if tensor.requires_grad else tensor.clone(), self._output)

    def replay_forward(self) -> tuple[Tensor, ...]:
        """Return copies of the output's tensors that have a gradient."""
        self._forward_graph.replay()
        self.can_run_backward = True
        return tuple(tensor.clone() for tensor in self._tensors)

    def replay_backward(self, gradients: tuple[Tensor, ...]) -> list[Tensor | None]:
        """Return copies of the parameters' gradients, given the ``gradients`` of those tensors."""
        if not self.can_run_backward or torch.is_grad_enabled():
            raise OptionError(
                "A CUDA graph allows one backward pass through the network in a step, without create_graph=True. "
                "Pass callbacks=[vegseg.training.GpuAcceleration(cuda_graphs=False, compile=False)]."
            )
        self.can_run_backward = False  # the pass overwrites the activations
        for static_gradient, gradient in zip(self._output_gradients, gradients, strict=True):
            static_gradient.copy_(gradient)
        self._backward_graph.replay()
        return self._unpack(self._gradient_buffer.clone())


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may pin memory meanwhile
    try:
        yield
    finally:
        graph.capture_end()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, network: GraphedNetwork, *parameters: Tensor) -> tuple[Tensor, ...]:
        context.network = network
        return network.replay_forward()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.network.replay_backward(gradients)
