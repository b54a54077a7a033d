"""Whether the policy tells a real model's tool calls from its other answers, unaided.

    python -m benchmarks.tool_calls

SmolLM2-135M serves conversations of three tool calls and a last answer. It is too small to decide
on a call, so each is begun for it, and it writes the rest. It uses the CPU host unless
KVTIER_CPU_HOST=0.
"""

import os
from collections import Counter

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.setdefault("KVTIER_CPU_HOST", "1")

from vllm import SamplingParams

from kvtier.tiering._policy import kinds
from tests.inside import Inside
from tests.offline import Offline, connector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAVES = 5
CALLS = 3  # In each conversation.
CALL = '<tool_call>{"name": "read", "path": "'
SUBJECTS = ("France", "Japan", "Peru", "Egypt", "Italy", "Kenya", "Spain", "India")


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def opening(number):
    """It has one whole call, as an example for the model."""
    example = turn("assistant", CALL + 'a.txt"}</tool_call>')
    return turn("user", f"Task {number}. Read a.txt") + example


def next_prompt(subject, calls_made):
    """What is added to a conversation for its next turn."""
    if calls_made < CALLS:
        file = f"{'bcd'[calls_made]}.txt"
        return turn("user", f"Read {file}") + f"<|im_start|>assistant\n{CALL}{file}"
    question = turn("user", f"What is the capital of {subject}?")
    return f"{question}<|im_start|>assistant\nThe capital of {subject} is"


def watch_roles(policy):
    """A list that gets the role of each finished request's first block."""
    seen = []
    classify = policy.classify

    def watched(outcome):
        found = classify(outcome)
        if found is not None:
            seen.append(kinds._KINDS[found[0] - 1].role)
        return found

    policy.classify = watched
    return seen


def converse(engine, wave):
    """Serve one conversation for each subject, side by side. Yields each turn's answers."""
    tokenizer = engine.llm.get_tokenizer()
    sampling = SamplingParams(temperature=0, max_tokens=8)
    histories = [tokenizer.encode(opening(f"{wave}.{n}")) for n in range(len(SUBJECTS))]
    for calls_made in range(CALLS + 1):
        for history, subject in zip(histories, SUBJECTS, strict=True):
            history += tokenizer.encode(next_prompt(subject, calls_made))
        batch = [{"prompt_token_ids": list(history)} for history in histories]
        outputs = engine.llm.generate(batch, sampling, use_tqdm=False)
        answers = [list(output.outputs[0].token_ids) for output in outputs]
        for history, answer in zip(histories, answers, strict=True):
            history += answer
        # A request is closed when the step after its last has returned.
        engine.ask([1], max_tokens=1)
        yield [tokenizer.decode(answer[-2:]) for answer in answers]


def main():
    options = {"dtype": "float32", "block_size": 16, "max_model_len": 512}
    engine = Offline(MODEL, connector(host_size="64MiB"), num_gpu_blocks_override=800, **options)
    roles = watch_roles(Inside.of(engine.llm).ledger.states.policy)
    for wave in range(WAVES):
        for number, endings in enumerate(converse(engine, wave)):
            assert len(roles) == len(endings)
            name = "tool calls" if number < CALLS else "other answers"
            taken = f"{roles.count(kinds.Role.TOOL_TURN)} of {len(roles)} {name}"
            print(f"wave {wave}, turn {number}: {taken} taken for calls;", ascii(Counter(endings)))
            roles.clear()


if __name__ == "__main__":
    main()
