"""The LightningModule, its losses and its file; training and evaluating it."""

from vegseg.training.adaptation.adapter import Adapter
from vegseg.training.adaptation.adversarial import Adversarial
from vegseg.training.adaptation.methods import adapt
from vegseg.training.adaptation.self_training import ClassBalanced, Distillation, MeanTeacher
from vegseg.training.calibration import calibrate
from vegseg.training.callbacks.acceleration import GpuAcceleration
from vegseg.training.evaluation import evaluate
from vegseg.training.fit import train
from vegseg.training.green_view import GreenViewModule, load_ade20k_model, train_green_view
from vegseg.training.module import SegmentationModule, load_model
from vegseg.training.trainer import Trainer

__all__ = [
    "Adapter",
    "Adversarial",
    "ClassBalanced",
    "Distillation",
    "GpuAcceleration",
    "GreenViewModule",
    "MeanTeacher",
    "SegmentationModule",
    "Trainer",
    "adapt",
    "calibrate",
    "evaluate",
    "load_ade20k_model",
    "load_model",
    "train",
    "train_green_view",
]
