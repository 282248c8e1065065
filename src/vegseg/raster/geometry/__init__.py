"""Pixel grids, resampling between them, and rasterisation onto them."""
