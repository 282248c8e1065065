"""Networks for a single image."""
