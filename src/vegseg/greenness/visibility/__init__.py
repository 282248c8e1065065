"""Line-of-sight analysis on a digital surface model: viewsheds, visible greenness and the 3-30-300 rule."""
