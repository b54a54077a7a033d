"""Copies between the GPU and the arena. Only this folder imports torch."""
