"""Registry of networks: plain modules that map normalised images of any size to logits of the same size."""

from vegseg.models import zoo as _zoo  # noqa: F401 (the import registers the built-in networks)
from vegseg.models.output import Branch, Output, Points
from vegseg.models.registry import available, create, register

__all__ = ["Branch", "Output", "Points", "available", "create", "register"]
