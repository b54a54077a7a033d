"""Seeded traffic unlike the chat trace, to show that the policy is not fitted to it.

Texts are made of pieces with lengths in tokens, so one workload can be cut at any block size.
"""

import random
from itertools import count

from kvtier.cli._simulate.trace import Request, Trace, chain

CAPACITIES = (1 << 17, 1 << 19, 1 << 21)
"""In tokens: from where LRU has few of the hits to where it has most."""


class Traffic:
    """A text is a tuple of pieces, and a piece is a name and a length."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sent = []
        self._names = count()

    def length(self, median):
        return max(int(median * self.random.lognormvariate(0, 0.7)), 1)

    def text(self, median):
        return ((next(self._names), self.length(median)),)

    def send(self, time, prompt, answer):
        self.sent.append((time, prompt, answer[0][1]))

    def sessions(self, start, end, *, every, system, first, turn, answer, goes_on, pause):
        while (start := start + self.random.expovariate(1 / every)) < end:
            time, prompt = start, self.random.choice(system) + self.text(first)
            while time < end:
                self.send(time, prompt, reply := self.text(answer))
                if self.random.random() > goes_on or sum(n for _, n in prompt) > 40_000:
                    break
                time += pause * self.random.lognormvariate(0, 0.8)
                prompt += reply + self.text(turn)


def agent_loops(traffic, start, end):
    """Tool calls seconds apart on a growing context, which is then dropped for good."""
    system = [traffic.text(3000) for _ in range(4)]
    shape = {"first": 1000, "turn": 500, "answer": 120, "goes_on": 0.93, "pause": 25}
    traffic.sessions(start, end, every=12, system=system, **shape)


def chat(traffic, start, end):
    shape = {"first": 1500, "turn": 150, "answer": 350, "goes_on": 0.65, "pause": 150}
    traffic.sessions(start, end, every=3, system=[traffic.text(600)], **shape)


def shared_documents(traffic, start, end):
    """One-off questions about documents of very unequal popularity."""
    documents = [traffic.text(5000) for _ in range(600)]
    weights = [1 / rank**0.9 for rank in range(1, len(documents) + 1)]
    for time, document in enumerate(traffic.random.choices(documents, weights, k=end - start)):
        traffic.send(start + time, document + traffic.text(200), traffic.text(150))


def fresh_documents(traffic, start, end):
    """Each document gets a few questions and is never read again: recency is all that matters."""
    for time in range(start, end, 3):
        document = traffic.text(4000)
        for _ in range(traffic.random.randint(1, 5)):
            traffic.send(time, document + traffic.text(200), traffic.text(150))
            if (time := time + traffic.random.expovariate(1 / 40)) > end:
                break


def scans(traffic, start, end):
    """Chat, with bursts of prompts that look the same and never return."""
    chat(traffic, start, end)
    for burst in range(start + 200, end, 600):
        for step in range(200):
            traffic.send(burst + step / 4, traffic.text(3000), traffic.text(350))


def repeated_scan(traffic, start, end):
    """The same documents in the same order, again and again."""
    documents = [traffic.text(3000) for _ in range(300)]
    for time in range(start, end):
        traffic.send(time, documents[time % 300] + traffic.text(100), traffic.text(50))


def sudden_change(traffic, start, end):
    """Popular documents give way to passing ones, so that past use turns from good to bad."""
    middle = (start + end) // 2
    shared_documents(traffic, start, middle)
    fresh_documents(traffic, middle, end)


def change_of_pace(traffic, start, end):
    """Quick agents give way to slow people."""
    middle = (start + end) // 2
    agent_loops(traffic, start, middle)
    chat(traffic, middle, end)


WORKLOADS = {
    workload.__name__.replace("_", " "): workload
    for workload in (
        agent_loops,
        chat,
        shared_documents,
        fresh_documents,
        scans,
        repeated_scan,
        sudden_change,
        change_of_pace,
    )
}


def generate(name, seconds, block_size, seed=0, speed=1):
    """A trace of about one request a second, or `speed` times that in less time."""
    traffic = Traffic(seed)
    WORKLOADS[name](traffic, 0, seconds)
    requests = []
    for time, prompt, output_tokens in sorted(traffic.sent):
        ids, tokens = [], 0
        for piece, length in prompt:
            # A block is named after the piece that it ends in, which implies all pieces before.
            tokens += length
            ids += [piece] * (tokens // block_size - len(ids))
        requests.append(Request(time / speed, tokens, output_tokens, chain(ids)))
    return Trace(requests, block_size)
