"""Sliding-window inference over scenes, its backends, and ONNX export. It does not import the training code."""

from vegseg.inference.exporting import export
from vegseg.inference.prediction import predict

__all__ = ["export", "predict"]
