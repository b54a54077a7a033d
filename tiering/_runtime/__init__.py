"""Threads, background tasks, calls between processes, and counters."""
