"""Takes vLLM through its start-up as far as the cache's plan, with no weights and no device.

A dry run patches vLLM and torch for good, so it runs in a process of its own. Other packages
import only `ask` and `messages`.
"""
