"""The other process. It reads a `Question` from its input, and writes the `Answer` to a file."""

import os
import sys
from pathlib import Path

import msgspec

from ...kv_connector._plugin import _find
from ._vllm.stand_in import choose_platform
from .messages import Question


def main() -> None:
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
    stood_in = choose_platform(question.elsewhere)
    # vLLM's modules bind the platform as they are imported.
    from ._vllm.steps import answer

    Path(sys.argv[1]).write_bytes(msgspec.json.encode(answer(question, stood_in, _find)))
    os._exit(0)  # Unloading vLLM takes seconds.


if __name__ == "__main__":
    main()
