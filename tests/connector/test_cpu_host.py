import os
import subprocess
import sys

import pytest
import torch

from kvtier.cli._cpu_host import _paged
from tests import models
from tests.offline import Offline

BLOCK, HEADS, KV_HEADS, HEAD = 16, 4, 2, 8


@pytest.mark.parametrize("switch", [None, "0"])
def test_without_the_switch_nothing_happens(switch):
    script = """
import os, sys
before = dict(os.environ)
from kvtier.cli._cpu_host import platform_plugin
assert platform_plugin() is None
assert dict(os.environ) == before
assert not {"torch", "triton", "vllm"} & set(sys.modules)
"""
    env = {key: value for key, value in os.environ.items() if key != "KVTIER_CPU_HOST"}
    if switch is not None:
        env["KVTIER_CPU_HOST"] = switch
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def plain_attention(query, key, value, window):
    output = torch.empty_like(query)
    for token in range(len(query)):
        seen = slice(max(0, token + 1 - window) if window else 0, token + 1)
        for head in range(HEADS):
            shared = head // (HEADS // KV_HEADS)
            weights = (key[seen, shared] @ query[token, head] * 0.3).softmax(dim=0)
            output[token, head] = weights @ value[seen, shared]
    return output


@pytest.mark.parametrize("window", [None, 1, 20, 32])
@pytest.mark.parametrize(("cached", "new"), [(0, 5), (48, 1), (37, 300)])
def test_paged_attention_equals_plain_attention(window, cached, new):
    torch.manual_seed(0)
    length = cached + new
    query = torch.randn(length, HEADS, HEAD)
    key, value = torch.randn(2, length, KV_HEADS, HEAD)
    # Token-major, as vLLM lays it out. Reading any slot that is not needed spoils the output.
    cache = torch.full((32, BLOCK, KV_HEADS, 2 * HEAD), torch.nan).transpose(1, 2)
    blocks = torch.randperm(32, dtype=torch.int32)
    positions = torch.arange(length)
    slots = blocks[positions // BLOCK] * BLOCK + positions % BLOCK
    if window:
        slots[: max(0, cached + 1 - window)] = -1
    _paged.write(cache, slots, torch.cat([key, value], dim=-1))

    # Another request has the first two rows of the batch.
    batch = torch.cat([torch.zeros(2, HEADS, HEAD), query[cached:]])
    output = torch.zeros_like(batch)
    sequence = _paged.Sequence(range(2, 2 + new), length, blocks)
    _paged.attend(
        batch, cache, sequence, output, value_columns=slice(HEAD, None), scale=0.3, window=window
    )

    torch.testing.assert_close(output[2:], plain_attention(query, key, value, window)[cached:])
    assert not output[:2].any()


def test_padding_is_not_written():
    cache = torch.zeros(2, KV_HEADS, BLOCK, 2 * HEAD)
    _paged.write(cache, torch.tensor([-1]), torch.ones(1, KV_HEADS, 2 * HEAD))
    assert not cache.any()


def _ask_three_times(model, prompt):
    engine = Offline(model, max_num_batched_tokens=64, max_num_seqs=4)
    return [engine.ask(prompt) for _ in range(3)]


@pytest.mark.slow
def test_a_real_engine_agrees_with_transformers(forked, tmp_path):
    model = models.gemma3(tmp_path)
    prompt = models.prompt(150)
    answers, served = zip(*forked(_ask_three_times, model, prompt), strict=True)
    cold, hit, again = answers
    assert served[:2] == ({}, {"device": 144})
    assert (again, served[2]) == (hit, served[1])

    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model)
    text = prompt + [token for token, _ in cold[:-1]]
    with torch.no_grad():
        logits = reference(torch.tensor([text])).logits[0, len(prompt) - 1 :]
    logprobs, tokens = logits.log_softmax(dim=-1).max(dim=-1)
    for answer in (cold, hit):
        assert [token for token, _ in answer] == tokens.tolist()
        assert [logprob for _, logprob in answer] == pytest.approx(logprobs.tolist(), abs=1e-4)
