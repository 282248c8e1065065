"""Procedural worlds, and ray-traced images of them with exact labels."""

from vegseg.synth.assets.catalog import ASSETS, Asset
from vegseg.synth.capture.flight import fly
from vegseg.synth.capture.surveying import Survey, survey
from vegseg.synth.generation.biomes import BIOMES, Biome, Layer
from vegseg.synth.generation.world import World
from vegseg.synth.rendering.cameras import Camera
from vegseg.synth.rendering.renderer import View, render

__all__ = [
    "ASSETS",
    "BIOMES",
    "Asset",
    "Biome",
    "Camera",
    "Layer",
    "Survey",
    "View",
    "World",
    "fly",
    "render",
    "survey",
]
