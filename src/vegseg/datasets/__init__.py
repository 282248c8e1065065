"""Dataset loaders, the data module and augmentation transforms."""

from vegseg import _lazy

__getattr__, __dir__, __all__ = _lazy.attach_lazy_imports(__name__, __file__)
