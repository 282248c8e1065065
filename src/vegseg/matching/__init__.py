"""Matches scenes to a model's schema: bands, radiometry, pixel size and auxiliary inputs."""
