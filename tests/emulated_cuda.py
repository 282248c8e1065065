"""CUDA graphs emulated on the CPU, with the properties that make real ones hazardous.

Capturing has no effect on existing tensors and fails on a read of a value. Replaying runs no Python code:
it repeats the recorded operators on the recorded memory.
"""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vegseg.training.callbacks import acceleration


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.saved_inputs, self.seen_storages = [], [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in list_tensors((args, kwargs)):
            if tensor.untyped_storage().data_ptr() not in self.seen_storages:
                self.saved_inputs.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
                self.seen_storages.add(tensor.untyped_storage().data_ptr())
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}))
        output = operator(*args, **kwargs or {})
        self.seen_storages |= {tensor.untyped_storage().data_ptr() for tensor in list_tensors(output)}
        self.calls.append((operator, *inputs, [tensor.data for tensor in list_tensors(output)]))
        return output

    def capture_begin(self, pool, capture_error_mode):
        self.random_state = torch.get_rng_state()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        for storage, saved in self.saved_inputs:
            storage.copy_(saved)

    def pool(self):
        return None

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                for static, result in zip(outputs, list_tensors(operator(*args, **kwargs)), strict=True):
                    if static.data_ptr() != result.data_ptr():
                        static.copy_(result)


def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(acceleration, "_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    for name in (
        "Stream",
        "current_stream",
        "synchronize",
        "empty_cache",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        monkeypatch.setattr(torch.cuda, name, Mock())
