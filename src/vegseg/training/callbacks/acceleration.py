"""The callback that runs a network through ``torch.compile`` and CUDA graphs, where a run repays them."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback, Timer
from torch import Tensor, nn

from vegseg._utils.devices import get_free_memory
from vegseg.models.inspection import get_hook_tables, is_library_code, runs_only_library_code
from vegseg.training.cuda_graphs import GraphedNetwork, TrainingPasses, run_without_weight_cache

_DEVICE_TYPES = ("cuda",)
_EAGER_STEP_COUNT = 3  # in a row, with the same shapes and an unchanged network
_MIN_STEPS_TO_CAPTURE = 50
_MIN_SECONDS_TO_COMPILE, _MIN_PIXELS_TO_COMPILE = 600, 10**11
_MEMORY_MARGIN = 3  # the graphs keep their activations while validation and odd batches allocate their own

_log = logging.getLogger("vegseg")


class _NetworkState:
    """All that a captured or compiled network takes as fixed: layers, attributes, hooks and the weights' memory."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._tensors = network, [*network.parameters(), *network.buffers()]
        self._tables: list[Mapping[Any, Any]] = []
        for layer in network.modules():
            self._tables += [vars(layer), layer._modules, layer._parameters, layer._buffers, *get_hook_tables(layer)]
        self._copies, self._storage = [dict(table) for table in self._tables], self._describe_storage()

    def _describe_storage(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def matches(self, network: nn.Module) -> bool:
        try:
            is_unchanged = network is self._network and self._tables == self._copies
        except (RuntimeError, ValueError):  # a tensor was replaced, and its comparison has no truth value
            return False
        return is_unchanged and self._storage == self._describe_storage()


class GpuAcceleration(Callback):
    """Speeds up the training steps of a `SegmentationModule` on one CUDA GPU. The module adds one by default.

    It leaves alone a network with a user's code or hooks, one that the user has compiled, and a module with its own
    ``training_step``. When a callback freezes a layer or changes an attribute, the network is captured again. Each
    capture is checked against eager passes. Whatever fails that check, compilation or capture runs eagerly.

    Args:
        cuda_graphs: Whether to replay the network's passes as CUDA graphs. By default in runs of 50 steps or more.
        compile: Whether to use ``torch.compile``. By default in runs of ten minutes, or of 100 billion pixels.

    Attributes:
        mode: What the last step ran: ``"eager"``, ``"compiled"``, ``"graphs"`` or ``"compiled graphs"``.
    """

    def __init__(self, *, cuda_graphs: bool | None = None, compile: bool | None = None) -> None:
        self.cuda_graphs, self.compile, self.mode = cuda_graphs, compile, "eager"
        self._reset()

    def _reset(self) -> None:
        self._state: _NetworkState | None = None
        self._function: Callable[..., Any] | None = None
        self._signature: object = None
        self._function_mode, self._repeat_count, self._activation_bytes = "eager", 0, 0

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Take over the next call of the network. Any further call in the step is eager."""
        is_standard_step = module.automatic_optimization and is_library_code(module.training_step)
        if module.device.type in _DEVICE_TYPES and trainer.world_size == 1 and is_standard_step:
            module.next_network_call = partial(self._run_network, trainer, module.network)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Withdraw from a step that did not call the network."""
        module.next_network_call = None

    def on_train_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Free the graphs and their memory."""
        module.next_network_call = None
        self._reset()

    on_exception = on_train_end  # type: ignore[assignment]

    def _run_network(self, trainer: Trainer, network: nn.Module, image: Tensor, **inputs: Tensor) -> Any:
        self.mode, tensors = "eager", {"image": image, **inputs}
        if not torch.is_grad_enabled() or any(tensor.requires_grad for tensor in tensors.values()):
            return network(image, **inputs)
        signature = [(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
        if self._state is None or not self._state.matches(network):
            self._reset()
            self._state = _NetworkState(network)
        if self._function is None:
            self._repeat_count = self._repeat_count + 1 if signature == self._signature else 1
            self._signature = signature
            if self._repeat_count > _EAGER_STEP_COUNT:
                self._function_mode, self._function = self._prepare(trainer, network, image, inputs)
                self._state = _NetworkState(network)
        if self._function is not None:
            self.mode = self._function_mode if signature == self._signature else "eager"
            return (self._function if signature == self._signature else network)(image, **inputs)
        allocated_bytes = torch.cuda.memory_allocated(image.device)
        output = network(image, **inputs)
        self._activation_bytes = torch.cuda.memory_allocated(image.device) - allocated_bytes
        return output

    def _prepare(
        self, trainer: Trainer, network: nn.Module, image: Tensor, inputs: Mapping[str, Tensor]
    ) -> tuple[str, Callable[..., Any]]:
        """Return the name of the fastest way to run the network that works, and its function."""
        if not runs_only_library_code(network) or any(layer._compiled_call_impl for layer in network.modules()):
            return "eager", network
        step_count, seconds = _get_remaining_run(trainer)
        pixel_count = step_count * len(image) * math.prod(image.shape[-2:])
        is_long = seconds >= _MIN_SECONDS_TO_COMPILE and pixel_count >= _MIN_PIXELS_TO_COMPILE
        has_memory = _MEMORY_MARGIN * self._activation_bytes < get_free_memory(image.device)
        should_compile = is_long if self.compile is None else self.compile
        should_capture = step_count >= _MIN_STEPS_TO_CAPTURE if self.cuda_graphs is None else self.cuda_graphs
        should_capture = should_capture and has_memory
        for is_compiled in [True] * should_compile + [False] * should_capture:
            try:
                with warnings.catch_warnings(action="ignore"):  # the compiler's advice is not for vegseg's users
                    candidate: Any = torch.compile(network, dynamic=False) if is_compiled else network
                    passes = TrainingPasses(candidate, image, inputs)
                    if should_capture:
                        return "compiled graphs" if is_compiled else "graphs", GraphedNetwork(passes)
                    passes.warm_up()
                    return "compiled", partial(run_without_weight_cache, candidate)
            except Exception as error:  # the compiler raises many kinds
                _log.info("The network cannot be %s: %s", "compiled" if is_compiled else "captured", error)
        return "eager", network


def _get_remaining_run(trainer: Trainer) -> tuple[float, float]:
    """Return the batches and the seconds that the run has left. Either is infinite without such a limit."""
    step_count = trainer.estimated_stepping_batches
    batch_count = (step_count - trainer.global_step) * trainer.accumulate_grad_batches if step_count > 0 else math.inf
    limits = [callback.time_remaining() for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    return batch_count, min((seconds for seconds in limits if seconds is not None), default=math.inf)
