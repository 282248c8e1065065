"""Metrics of street-level photos: the Green View Index, and the regression of ratings on class fractions."""
