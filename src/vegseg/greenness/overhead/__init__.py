"""Metrics of a class map: cover, accessibility, landscape metrics, area estimation and change detection."""
