"""A request, with all that it will ever say decided beforehand."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import Request
from xxhash import xxh3_64_intdigest

from kvtier.events import Media

# Steps under way, and their drafts, run on past a request's last token.
_SLACK = 24
# Images as vLLM names them by their content. Any other name is a client's UUID.
CAT, DOG = (f"content:{digit * 64}" for digit in "cd")


def number_for(*facts):
    return np.uint64(xxh3_64_intdigest(repr(facts).encode()))


def scramble(numbers):
    numbers = (numbers ^ numbers >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return numbers ^ numbers >> np.uint64(29)


def hint(kind, lease, ttl_s=None, message="m", **payload):
    payload = payload or {"lease_id": lease, "ttl_s": ttl_s}
    action = KvHintAction("a", f"cpu.{kind}", "1", payload)
    return KvHintsEnvelope("0.1", message, [action])


@dataclass(eq=False)
class Job:
    prompt: list[int]
    outputs: int = 1
    sampling: int = 0  # Jobs with the same prompt and sampling give the same answer.
    priority: int = 0
    salt: str | None = None
    adapter: str | None = None
    image: Media | None = None
    picture: str | None = None  # What the image shows, if its name does not say.
    embedded: int | None = None  # The prompt is given as embeddings, made from this number.
    retention: object = None
    hints: object = None
    session: str | None = None

    name: str = ""
    era: int = 0  # Its salt's purges so far. KV from before one then reads as wrong.
    cached: int | None = None  # The tokens that it did not have to compute when it first ran.
    answer: list[int] = field(default_factory=list)
    done: bool = False
    transfer_params: dict | None = None  # Of its response.

    def __post_init__(self):
        start = self.prompt[-1] + len(self.prompt) + self.sampling
        future = itertools.islice(itertools.count(start, 7), self.outputs + _SLACK)
        self.tokens = [*self.prompt, *(token % 500 for token in future)]
        inputs = np.array(self.tokens, np.uint64)
        if self.embedded is not None:
            inputs[: len(self.prompt)] += number_for("embedded", self.embedded)
        if self.image:
            name, offset, length = self.image
            inputs[offset : offset + length] += number_for(self.picture or name, offset)
        places = scramble(np.arange(1, len(inputs) + 1, dtype=np.uint64))
        # For each position, a number that depends on all up to it. The KV is made from these.
        self.states = scramble(np.cumsum(scramble(inputs + places)) + number_for(self.salt))

    def request(self, hasher, arrival):
        extra = self.retention and {"kv_transfer_params": {"kvtier": self.retention}}
        params = SamplingParams(max_tokens=self.outputs, ignore_eos=True, extra_args=extra)
        embeds = images = adapter = None
        if self.embedded is not None:
            embeds = torch.tensor([[token, self.embedded] for token in self.prompt]).float()
        if self.image:
            name, offset, length = self.image
            images = [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length))]
        if self.adapter:
            adapter = LoRARequest(self.adapter, 1, f"adapters/{self.adapter}")
        return Request(
            self.name,
            self.prompt if embeds is None else None,
            params,
            None,
            arrival_time=arrival,
            prompt_embeds=embeds,
            mm_features=images,
            lora_request=adapter,
            cache_salt=self.salt,
            priority=self.priority,
            block_hasher=hasher,
            kv_hints=self.hints,
            session_id=self.session,
        )
