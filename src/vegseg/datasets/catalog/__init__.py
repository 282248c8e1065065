"""Loaders of published datasets, of TorchGeo's, and of the demo."""
