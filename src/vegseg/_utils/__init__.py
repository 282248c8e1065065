"""Plumbing: files, text formats, CSV, parallel execution and torch devices."""
