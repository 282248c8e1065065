"""Augmentation of single samples in albumentations, and of whole batches in torch."""
