"""An in-process `LLM` with small tiers, for functions that tests.forked runs."""

import contextlib
import time

from kvtier.events import Created, PrefixIndex, Subscriber
from tests import models

SOURCES = ("device", "host", "disk")


def connector(**settings):
    return {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }


class Offline:
    def __init__(self, model, transfer=None, **options):
        from vllm import LLM

        with contextlib.suppress(ImportError):  # The released source has no such module.
            from kvtier.tiering import _build
            from kvtier.tiering._remote import source

            # Tests expect each hit at once, also on a machine that other tests keep busy.
            _build._OPEN_SECONDS = 60
            source.LOOKUP_SECONDS = 30
        defaults = {"num_gpu_blocks_override": 64, "max_model_len": 256, "disable_log_stats": False}
        self.llm = LLM(model, kv_transfer_config=transfer, **defaults | options)
        self._filler = 1000

    def ask(self, tokens, max_tokens=4, lora=None, salt=None, params=None):
        """The answer, and the tokens that each of vLLM's sources served for it."""
        from vllm import SamplingParams

        extra = {"kv_transfer_params": {"kvtier": params}} if params else None
        sampling = SamplingParams(
            temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True, extra_args=extra
        )
        prompt = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
        before = self._served()
        (result,) = self.llm.generate(prompt, sampling, lora_request=lora, use_tqdm=False)
        output = result.outputs[0]
        answer = [
            [t, step[t].logprob] for t, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
        served = {name: n - before[name] for name, n in self._served().items() if n > before[name]}
        return answer, served

    def fill(self, prompts=1):
        for _ in range(prompts):
            self._filler += 1
            self.ask(models.prompt(250, self._filler), max_tokens=1)

    def _served(self):
        samples = [m for m in self.llm.get_metrics() if m.name.endswith("cached_by_source")]
        return {s: sum(m.value for m in samples if m.labels["source"] == s) for s in SOURCES}


class Follower:
    """A `PrefixIndex` on one engine's stream."""

    def __init__(self, endpoint, key_file=None):
        self.subscriber = Subscriber(endpoint, key_file=key_file)
        self.index = PrefixIndex()
        self.heard = []

    def catch_up(self, quiet=0.25):
        deadline = time.monotonic() + 60
        while (messages := self.subscriber.get_events(quiet)) or not self._synced():
            assert time.monotonic() < deadline, "the stream never went quiet"
            for message in messages:
                self.index.apply(message)
                self.heard.append(message.event)
        assert self.index.skipped == 0

    def await_new_epoch(self):
        heard = len(self.heard)
        while not any(isinstance(event, Created) for event in self.heard[heard:]):
            self.catch_up()

    def predict(self, tokens, quiet=0.25, **extras):
        self.catch_up(quiet)
        matches = list(self.index.match(tokens, **extras).values())
        by_tier = zip(SOURCES, matches[0] if matches else (0, 0, 0), strict=True)
        return {source: count for source, count in by_tier if count}

    def _synced(self):
        names = (type(event).__name__ for event in reversed(self.heard))
        return next((n for n in names if n in ("Synced", "Recovering")), None) == "Synced"
