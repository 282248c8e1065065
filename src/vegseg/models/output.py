"""Structured outputs that a network may return instead of a tensor of logits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Points(NamedTuple):
    """The logits of an auxiliary head at a sparse set of pixels.

    Attributes:
        logits: The logits, of shape (batch, classes, points).
        pixels: The row and column of each point, of shape (batch, points, 2).
    """

    logits: Tensor
    pixels: Tensor


class Branch(NamedTuple):
    """The logits that are predicted from a single input.

    Attributes:
        logits: The logits, of shape (batch, classes, height, width).
        key: The key of that input.
    """

    logits: Tensor
    key: str


class Output(NamedTuple):
    """The outputs of the main head and of the auxiliary heads.

    Attributes:
        logits: The logits of the main head, of shape (batch, classes, height, width).
        aux: The output of each auxiliary head. Only training uses them.
    """

    logits: Tensor
    aux: Sequence[Tensor | Points | Branch] = ()
