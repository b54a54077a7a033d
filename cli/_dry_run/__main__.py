"""The dry run's process. It reads a `Question` from its input, and saves the `Answer` in a file."""

import os
import sys
from pathlib import Path

import msgspec

from ._vllm.stand_in import choose_platform
from .messages import Question


def main() -> None:
    answer_file = Path(sys.argv[1])
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
    stood_in = choose_platform(question.elsewhere)
    # vLLM's modules bind the platform as they are imported, so this import comes second.
    from ._vllm.steps import answer

    answer_file.write_bytes(msgspec.json.encode(answer(question, stood_in)))
    os._exit(0)  # An orderly exit would spend seconds on unloading vLLM.


if __name__ == "__main__":
    main()
