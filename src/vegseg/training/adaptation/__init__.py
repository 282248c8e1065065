"""Unsupervised domain adaptation: `adapt`, and its self-training and adversarial methods."""
