"""Class maps, coordinate frames, vector input, run-length encoding and zonal statistics."""
