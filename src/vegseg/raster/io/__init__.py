"""Readers of stored pixels, and the GeoTIFF writer."""
