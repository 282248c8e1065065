"""An exponential moving average (EMA) of the weights, used in validation, in checkpoints and as the result.

Lightning's `WeightAveraging` copies the whole module, which some networks forbid, and waits for the GPU at each step.
"""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

_LAST_WEIGHTS = "last_weights"


class EmaCallback(Callback):
    """Averages the trained parameters and the batch statistics.

    Args:
        age: The mean age of the averaged steps as a fraction of the run so far, so the run's length is not needed.
    """

    def __init__(self, age: float) -> None:
        self._power, self._step = 1 / age - 1, 0
        self._live: dict[str, Tensor] = {}
        self._average: dict[str, Tensor] = {}

    def _collect_tensors(self, module: LightningModule) -> None:
        self._live = {
            name: tensor.detach()
            for name, tensor in module.state_dict(keep_vars=True).items()
            if name.endswith((".running_mean", ".running_var")) or getattr(tensor, "requires_grad", False)
        }
        initial_values = self._live | self._average
        self._average = {name: torch.empty_like(live).copy_(initial_values[name]) for name, live in self._live.items()}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        """Update the average, so that the first n of m steps together weigh (n / m) ** power."""
        if trainer.global_step > self._step:
            if not self._live:
                self._collect_tensors(module)
            update = get_ema_multi_avg_fn((self._step / trainer.global_step) ** self._power)
            update(list(self._average.values()), list(self._live.values()), None)
            self._step = trainer.global_step

    def _swap(self, *_: Any) -> None:
        for name, live in self._live.items():
            live_copy = live.clone()
            live.copy_(self._average[name])
            self._average[name].copy_(live_copy)

    on_validation_epoch_start = on_validation_epoch_end = _swap  # type: ignore[assignment]

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Copy the average into the module."""
        weights = module.state_dict()
        for name, average in self._average.items():
            weights[name].copy_(average)
        self._live, self._average, self._step = {}, {}, 0

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Store the average as the ``state_dict``, and the live weights under their own key."""
        checkpoint[_LAST_WEIGHTS] = {name: checkpoint["state_dict"][name] for name in self._average}
        checkpoint["state_dict"].update(self._average)

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Restore both when training resumes."""
        if trainer.state.fn == TrainerFn.FITTING:
            last_weights, weights = checkpoint.get(_LAST_WEIGHTS, {}), module.state_dict()
            self._average = {name: checkpoint["state_dict"][name] for name in last_weights}
            self._step = checkpoint["global_step"]
            for name, values in last_weights.items():
                weights[name].copy_(values)
