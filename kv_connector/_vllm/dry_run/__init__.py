"""Takes vLLM through its start-up as far as the cache's plan, with no weights and no device.

It patches vLLM and torch for good, so it runs in a process of its own. `messages` is the one
module that others import.
"""
