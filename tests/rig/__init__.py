"""A deterministic simulation of a whole engine: vLLM's scheduler and pool, and the real connector.

Only time, threads, device streams and the model are stand-ins. `scenario.run(seed, ...)` plays one
seeded life, `engine.Rig` can be driven by hand, and `python -m tests.rig.soak` plays many.
"""

import os

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
