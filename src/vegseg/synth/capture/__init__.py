"""Image capture: drone flights and the simulated satellite sensor."""
