"""One progress bar for a whole run. Lightning's starts again at each epoch, and so never tells when a run will end."""

import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from vegseg.training.optimization import create_progress_function

_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
_REFRESH_S = 0.5  # reading the loss waits for the GPU


class RunProgressBar(ProgressBar):
    """Shows the fraction of the steps or of the time that has elapsed, the loss and the last validation score."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._refreshed = True, 0.0
        self._bar: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bar": None, "_progress": None}

    def disable(self) -> None:
        """Show nothing, as in all processes but the first."""
        self._enabled = False

    def enable(self) -> None:
        """Show the bar."""
        self._enabled = True

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Open the bar at the run's current progress."""
        self._progress = create_progress_function(trainer, is_broadcast=False)
        self._bar = tqdm(
            desc="Training", total=1, initial=self._get_fraction(), bar_format=_FORMAT, disable=not self._enabled
        )

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        """Refresh the bar, a few times a second."""
        if self._enabled and time.monotonic() > self._refreshed + _REFRESH_S:
            self._refresh(self._get_fraction())

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Close the bar with the last metrics."""
        self._refresh(1)
        self._bar.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        """Close the bar."""
        if self._bar is not None:
            self._bar.close()

    def _get_fraction(self) -> float:
        return min(self._progress(self.trainer.global_step), 1)

    def _refresh(self, fraction: float) -> None:
        self._bar.n, self._refreshed = fraction, time.monotonic()
        loss = {name: float(value) for name, value in self.trainer.callback_metrics.items() if name == "loss"}
        self._bar.set_postfix({"step": str(self.trainer.global_step), **self.trainer.progress_bar_metrics, **loss})
