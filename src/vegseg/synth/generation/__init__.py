"""World generation: terrain, biomes, ground cover and asset placement."""
