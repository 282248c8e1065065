"""From very-high-resolution imagery to trained models and maps of trees and low vegetation.

The public names are listed in ``__init__.pyi`` and imported on first use.
"""

import os
import warnings

from vegseg import _lazy

# Unless these are set before their import, albumentations asks the network for its newest version, and the
# client that downloads pretrained weights reports the environment.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# In a notebook without widgets, tqdm warns on import and then shows a plain bar, which is all that is needed.
warnings.filterwarnings("ignore", "IProgress not found")

__getattr__, __dir__, __all__ = _lazy.attach_lazy_imports(__name__, __file__)
