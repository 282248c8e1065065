"""Ray tracing: cameras, the Embree scene, lighting and the renderer."""
