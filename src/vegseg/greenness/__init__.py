"""Urban greenness metrics from class maps and street photos. Lengths and areas are in ground metres."""

from vegseg import _lazy

__getattr__, __dir__, __all__ = _lazy.attach_lazy_imports(__name__, __file__)
