"""Engines on one Ray cluster serve each other's blocks. docs/ray.md shows how the parts meet."""
