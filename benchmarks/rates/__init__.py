"""kvtier at an H100's rates: vLLM's real scheduler, the real connector and threads, no model."""

import logging
import os

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
logging.disable(logging.WARNING)
