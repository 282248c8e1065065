"""Networks that fuse an image with auxiliary inputs."""
