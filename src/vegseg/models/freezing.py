"""Freezing the parameters and batch normalisation statistics of a network."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from vegseg.errors import OptionError

_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm2d)


def find_encoder(network: nn.Module) -> nn.Module | None:
    """Return the submodules of ``network`` named ``encoder``, which hold the pretrained weights, without any neck.

    Several encoders are returned as one `torch.nn.ModuleList`. The result is None if there is no encoder.
    """
    matches = {name: module for name, module in network.named_modules() if name.split(".")[-1] == "encoder"}
    encoders = [
        getattr(module, "encoder", module)
        for name, module in matches.items()
        if not any(name.startswith(f"{parent_name}.") for parent_name in matches)
    ]
    return nn.ModuleList(encoders) if len(encoders) > 1 else next(iter(encoders), None)


def freeze_network_encoder(network: nn.Module) -> None:
    """Freeze the weights and batch normalisation statistics of the encoder of ``network``, and disable its dropout."""
    if (encoder := find_encoder(network)) is None:
        raise OptionError("freeze_encoder=True requires a network with a submodule named encoder.")
    encoder.requires_grad_(False)
    for module in encoder.modules():
        if isinstance(module, _BATCH_NORM_TYPES) or "Drop" in type(module).__name__:
            module.register_forward_pre_hook(_force_eval_mode)


def _force_eval_mode(module: nn.Module, _: Any) -> None:
    module.training = False


def freeze_unused_parameters(network: nn.Module, outputs: Iterable[Tensor]) -> None:
    """Freeze the parameters of ``network`` that are not in the autograd graph of ``outputs``.

    Distributed training would otherwise wait for their gradients.
    """
    pending_nodes = [output.grad_fn for output in outputs if output.grad_fn]
    if not pending_nodes:  # inference mode records no graph
        return
    visited_nodes = set(pending_nodes)
    while pending_nodes:
        new_nodes = {node for node, _ in pending_nodes.pop().next_functions if node} - visited_nodes
        visited_nodes |= new_nodes
        pending_nodes += new_nodes
    used_ids = {id(node.variable) for node in visited_nodes if hasattr(node, "variable")}
    for parameter in network.parameters():
        parameter.requires_grad_(id(parameter) in used_ids)


def freeze_batch_norm_statistics(network: nn.Module) -> None:
    """Make the batch normalisation layers of ``network`` use their running statistics until the next ``train()``."""
    for layer in network.modules():
        if isinstance(layer, _BATCH_NORM_TYPES):
            layer.eval()
