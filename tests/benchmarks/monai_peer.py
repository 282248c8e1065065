"""MONAI's sliding window. MONAI 1.6.2 imports two decorators that torch 2.16 has removed, and this uses neither."""

import torch

for name in ("interface", "export"):
    vars(torch.jit).setdefault(name, lambda target: target)

from monai.inferers import sliding_window_inference  # noqa: E402

__all__ = ["sliding_window_inference"]
