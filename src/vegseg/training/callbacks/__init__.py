"""Lightning callbacks: EMA of the weights, the best weights, the progress bar and GPU acceleration."""
