"""Assets: procedural meshes, their materials and the built-in catalog."""
