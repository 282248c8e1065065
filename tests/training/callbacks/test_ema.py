import pytest
import torch
from helpers import BARE, QUIET, TINY
from lightning import Trainer
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging, ModelCheckpoint

import vegseg
from vegseg.datasets import load_folder, select

STATE_KEYS = ("network.0.weight", "network.1.running_var")


class WeightRecorder(Callback):
    def __init__(self):
        self.weights = []

    def on_train_batch_end(self, trainer, module, *_):
        self.weights.append({key: module.state_dict()[key].clone() for key in STATE_KEYS})


def assert_weighted_average(weights, step_states, exponent):
    coefficients = (torch.arange(len(step_states) + 1.0) / len(step_states)).pow(exponent).diff()
    for key in STATE_KEYS:
        torch.testing.assert_close(
            weights[key],
            sum(coefficient * state[key] for coefficient, state in zip(coefficients, step_states, strict=True)),
        )


@pytest.mark.parametrize("averaging", [0.5, 0.12])
def test_lightning_trainer_stores_ema_in_module_and_checkpoint(patches, averaging):
    data = load_folder(patches, recipe=TINY.replace(averaging=averaging))
    module = vegseg.SegmentationModule(data.schema, recipe=data.recipe)
    options = BARE | {"enable_checkpointing": True}
    trainer = Trainer(
        max_epochs=6, callbacks=[recorder := WeightRecorder(), checkpoint := ModelCheckpoint("kept")], **options
    )
    trainer.fit(module, data)
    for model in (module, vegseg.SegmentationModule.load_from_checkpoint(checkpoint.best_model_path)):
        assert_weighted_average(model.state_dict(), recorder.weights, 1 / averaging - 1)
    untrained = vegseg.SegmentationModule(data.schema, recipe=data.recipe)
    assert trainer.validate(untrained, data, verbose=False) == Trainer(**BARE).validate(untrained, data, verbose=False)


def test_ema_validation_does_not_change_training_weights(patches):
    data, recorders = load_folder(patches, recipe=TINY), [WeightRecorder(), WeightRecorder()]
    vegseg.train(data, callbacks=[recorders[0]], **QUIET)
    vegseg.train(data, recipe=TINY.replace(averaging=0), callbacks=[recorders[1]], **QUIET)
    torch.testing.assert_close(recorders[0].weights, recorders[1].weights, atol=0, rtol=0)


@pytest.mark.parametrize("callbacks", [[], [EMAWeightAveraging(decay=0.9)]])
def test_best_weights_are_validated_weights(patches, callbacks):
    class ValidationRecorder(Callback):
        def on_validation_batch_end(self, trainer, module, *_):
            validated_weights.append(module.network[0].weight.clone())

    validated_weights, data = [], load_folder(patches, recipe=TINY)
    model = vegseg.train(data, callbacks=[ValidationRecorder(), *callbacks], max_epochs=3, **QUIET)
    assert any(torch.equal(model.network[0].weight, weight) for weight in validated_weights)


def test_resuming_finished_run_without_validation_returns_same_ema(patches):
    data = load_folder(patches, recipe=TINY)
    data = select(data, data.table.split == "train")
    initial, resumed = (vegseg.train(data, run_dir="run", **QUIET) for _ in range(2))
    torch.testing.assert_close(initial.state_dict(), resumed.state_dict(), atol=0, rtol=0)
