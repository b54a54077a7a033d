"""`kvtier simulate` on logs of OpenAI requests, with a real tokenizer of one token a byte."""

import gzip
import hashlib
import json
import subprocess
import sys
import tracemalloc

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

from kvtier.cli._simulate.reader import read_trace
from tests import models
from tests.engines import Server
from tests.offline import connector
from tests.operations.support import KVTIER

from .test_simulate import refusal, report, run, save

TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}\
{% for m in messages %}{% if m.role == 'pirate' %}{{ raise_exception('no pirates') }}{% endif %}\
<{{ m.role }}>CONTENT\
{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}\
{% endfor %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
AS_TEXT = TEMPLATE.replace("CONTENT", "{{ m.content }}")
AS_PARTS = TEMPLATE.replace("CONTENT", "{% for part in m.content %}({{ part.text }}){% endfor %}")
RULES = {"role": "system", "content": "You sell ferry tickets, and know the tides. " * 2}
TIDE = {"name": "tide", "description": "High water", "parameters": {"type": "object"}}
ROOM = "--capacity-tokens 99999"


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def write_tokenizer(folder, template=AS_TEXT):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["[BOS]"])
    tokenizer.post_processor = processors.TemplateProcessing("[BOS] $A", None, [("[BOS]", 256)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_tokenizer(models.llama(tmp_path / "ferry"))
    return tmp_path


def conversation():
    first = [RULES, {"role": "user", "content": "When is the next boat?"}]
    second = [*first, {"role": "assistant", "content": "At ten."}, user("And the last?")]
    return [{"model": "ferry", "messages": m} for m in (first, second, [RULES, user("Dogs?")])]


# The second request finds all 135 tokens of the first, and the third the 102 before the question.
HITS = 128 + 96


def batch_line(body):
    return {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": body}


@pytest.mark.parametrize(
    "wrap",
    [dict, batch_line, lambda body: {"request": json.dumps(body)}],
    ids=["bare", "batch", "log"],
)
@pytest.mark.parametrize(
    "options", ["", "--model ferry/config.json --bytes-per-token 512", "--tokenizer ferry"]
)
def test_later_requests_hit_the_firsts_prefix(folder, wrap, options):
    name = {"model": "an-alias"} if options else {}
    save(folder, [wrap(body | name) for body in conversation()])
    result = report(f"{ROOM} {options}")
    assert (result["hit_tokens"]["host"], result["block_size"]) == (HITS, 16)


def test_the_block_size_can_be_given_and_is_shown(folder):
    save(folder, conversation())
    assert report(f"{ROOM} --block-size 64")["hit_tokens"]["host"] == 128 + 64
    text = run(ROOM).stdout
    assert "Tokenized as ferry, in blocks of 16" in text and "simulated as full attention" in text


CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"day":3}'}}
CHATS = [
    ({"messages": [user("a", "b")]}, "<user>a\nb<assistant>"),
    ({"messages": [user("é")], "add_generation_prompt": False}, "<user>é"),
    ({"messages": [{"role": "developer", "content": "a"}]}, "<system>a<assistant>"),
    (
        {"messages": [{"role": "system", "content": "x-anthropic-billing-header: 7\na"}]},
        "<system>a<assistant>",
    ),
    ({"messages": [user("a")], "chat_template_kwargs": {"mood": "!"}}, "!<user>a<assistant>"),
    (
        {
            "tools": [{"function": dict(reversed(TIDE.items())), "type": "function"}],
            "tool_choice": "none",
            "messages": [
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "1", "content": "noon"},
            ],
        },
        json.dumps([{"type": "function", "function": TIDE}])
        + '<assistant>tide{"day": 3}<tool>noon<assistant>',
    ),
]


def hashes(folder, *bodies):
    save(folder, bodies)
    return [
        r.hashes.tolist() for r in read_trace(folder / "trace.jsonl", 1, None, "ferry").requests
    ]


@pytest.mark.parametrize(("body", "text"), CHATS)
def test_a_chat_is_the_text_that_the_template_makes_of_it(folder, body, text):
    chat, plain = hashes(folder, body, {"prompt": text, "add_special_tokens": False})
    assert chat == plain and len(chat) == len(text.encode())


def test_a_template_that_loops_over_content_gets_parts(folder):
    write_tokenizer(folder / "ferry", AS_PARTS)
    messages = [{"role": "system", "content": "ab"}, user("c", "d")]
    text = {"prompt": "<system>(ab)<user>(c)(d)<assistant>", "add_special_tokens": False}
    chat, plain = hashes(folder, {"messages": messages}, text)
    assert chat == plain


def test_a_log_cannot_replace_the_template(folder):
    body = {"messages": [user("a")]}
    other = {"chat_template": "b", "chat_template_kwargs": {"chat_template": "b", "tokenize": True}}
    first, second = hashes(folder, body, body | other)
    assert first == second


def test_prompts_are_text_or_ids_alone_or_in_lists(folder):
    ids = write_tokenizer(folder / "ferry").encode("port").ids
    prompts = "port", ids, ["port", "port"], [ids, ids]
    found = hashes(folder, *({"prompt": prompt} for prompt in prompts))
    assert found == [found[0]] * 6 and len(found[0]) == len("port") + 1


def test_only_text_needs_transformers(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    save(folder, [{"prompt": list(range(40))}] * 2)
    assert report(ROOM)["hit_tokens"]["host"] == 32
    save(folder, conversation())
    assert "transformers is not installed; run `pip install" in refusal(ROOM)


def test_salts_and_models_share_no_blocks(folder):
    scopes = [{"model": "a"}, {"cache_salt": "x"}, {"cache_salt": "y"}, {"model": "b"}]
    save(folder, [{"prompt": list(range(17))} | scope for scope in scopes * 2])
    result = run(f"{ROOM} --json")
    assert json.loads(result.stdout)["hit_tokens"]["host"] == 4 * 16
    assert "the log names 2 models" in result.stderr


def test_another_image_ends_the_match_and_images_are_remarked_on(folder, capsys):
    images = [{"type": "image_url", "image_url": {"url": f"data:,{n}"}} for n in (1, 1, 2)]
    first, same, other = hashes(folder, *({"messages": [user("see", each)]} for each in images))
    assert first == same and first[:9] == other[:9] and first[-1] != other[-1]
    assert "other media (3 content parts)" in capsys.readouterr().err


def test_a_log_is_put_in_order_and_its_answers_lengths_are_read(folder):
    usage = {"usage": {"completion_tokens": 7}}
    late = {"created": "2026-06-01T12:01:00Z", "prompt": [1]} | usage
    early = {"body": {"prompt": [2, 3]}, "response": {"body": {"created": 1_780_315_200} | usage}}
    save(folder, [late, early])
    assert [r[:3] for r in read_trace(folder / "trace.jsonl").requests] == [(0, 2, 7), (60, 1, 7)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "it is for '/v1/embeddings'"),
        ({"input": "a"}, "its `input` may be for embeddings"),
        ({"input": "a", "previous_response_id": "r"}, "its history is on the server"),
        ({"system": 7, "messages": []}, "the request is not valid"),
        ({"messages": "hello"}, "Expected `array`, got `str` - at `$.messages`"),
        ({"messages": [{"content": "a"}]}, "missing required field `role`"),
        ({"messages": [{"role": "pirate"}]}, "the chat template refuses it: no pirates"),
        ({"prompt": [1, "a"]}, "prompt must be text, token ids, or a list of either"),
        ({"prompt": "\udce9"}, "save the log as UTF-8"),
        ({"prompt": "a", "cache_salt": 7}, "at `$.cache_salt`"),
        ({"prompt": "a", "usage": {"completion_tokens": -1}}, "completion_tokens must be a count"),
    ],
)
def test_a_bad_record_is_skipped_and_named_and_many_are_refused(folder, body, message):
    save(folder, [*conversation(), body])
    result = run(f"{ROOM} --json")
    assert "skipped 1 record" in result.stderr and "trace.jsonl, line 4: " in result.stderr
    assert message in result.stderr
    found = json.loads(result.stdout)
    assert (found["hit_tokens"]["host"], found["skipped_records"]) == (HITS, 1)
    save(folder, [*conversation(), *[body] * 4])
    assert "trace.jsonl, line 4: " in (error := refusal(ROOM)) and message in error


def test_a_line_that_is_cut_costs_only_itself(folder):
    lines = [json.dumps(body) for body in conversation() * 20]
    for cut in (9, 10, 31, 60):
        text = "\n".join([lines[0][-cut:], *lines[:2], lines[2][:cut], *lines[2:]])
        (folder / "trace.jsonl").write_text(text)
        assert json.loads(run(f"{ROOM} --json").stdout)["requests"] == len(lines)
    (folder / "trace.jsonl").write_text(f"[{', '.join([*lines[:9], '{no', *lines])}]")
    assert "line 1: '{no" in refusal(ROOM)


def test_a_line_past_the_limit_is_refused_before_it_is_all_read(folder):
    with open(folder / "trace.jsonl", "wb") as file:
        file.truncate(3 << 30)
    assert "line 1: it is over 64 MiB" in refusal(ROOM)


def test_several_files_and_standard_input_are_one_log(folder):
    first, *others = (
        body | {"@timestamp": 1_780_000_000 + n} for n, body in enumerate(conversation())
    )
    save(folder, others)
    command = [KVTIER, "simulate", "trace.jsonl", "-", *ROOM.split(), "--json"]
    piped = gzip.compress(json.dumps(first).encode())
    found = json.loads(subprocess.run(command, input=piped, capture_output=True, check=True).stdout)
    assert (found["hit_tokens"]["host"], found["seconds"]) == (HITS, 2)
    assert "given twice" in refusal(f"./trace.jsonl {ROOM}")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body, salt: body | {"extra_body": {"cache_salt": salt}},
        lambda body, salt: {"cache_salt": salt, "body": body},
        lambda body, salt: {"request_body": json.dumps(body | {"cache_salt": salt})},
        lambda body, salt: {"input": body | {"cache_salt": salt}},
    ],
)
def test_a_salt_is_found_wherever_a_gateway_puts_it(folder, wrap):
    save(folder, [wrap({"prompt": list(range(17))}, salt) for salt in ("port", "dock", "port")])
    digest = hashlib.sha256(b"port").hexdigest()[:12]
    first, second = report(ROOM)["tenants"]
    assert first == {"tenant": digest, "requests": 2, "input_tokens": 34, "hit_tokens": 16}
    assert second["hit_tokens"] == 0
    assert f"{digest}  47.06%" in (text := run(ROOM).stdout) and "port" not in text


SAME_TRAFFIC = {
    "/v1/chat/completions": {
        "tools": [{"type": "function", "function": TIDE}],
        "messages": [
            RULES,
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "noon"},
        ],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": RULES["content"]}],
        "tools": [
            {"name": "tide", "description": "High water", "input_schema": {"type": "object"}}
        ],
        "messages": [
            {"role": "user", "content": "When?"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "tide", "input": {"day": 3}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "noon"}],
            },
        ],
    },
    "/v1/responses": {
        "instructions": RULES["content"],
        "tools": [{"type": "function", **TIDE}],
        "input": [
            {"role": "user", "content": "When?"},
            {"type": "function_call", "call_id": "1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "1", "output": "noon"},
        ],
    },
}


@pytest.mark.every_release
def test_messages_and_responses_are_read_as_the_same_chat(folder):
    chat, messages, responses = hashes(folder, *SAME_TRAFFIC.values())
    assert chat == messages and len(chat) > len(RULES["content"])
    # vLLM gives this API the tokenizer's special tokens too.
    special = SAME_TRAFFIC["/v1/chat/completions"] | {"add_special_tokens": True}
    assert [responses] == hashes(folder, special)


def test_a_prompt_can_be_under_input_beside_its_output(folder):
    save(folder, [{"input": "a" * 20, "output": "bcd"}])
    (request,) = read_trace(folder / "trace.jsonl", tokenizer="ferry").requests
    assert (request.input_tokens, request.output_tokens) == (21, 3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "names no model; give --model or --tokenizer"),
        ("./\x1b[2Jgone", "cannot load the tokenizer of ./\\x1b[2Jgone"),
        ("base", "base has no chat template"),
        ("bare", "bare comes with no tokenizer; give its folder"),
        ("qwen", "qwen comes with no tokenizer"),
    ],
)
def test_a_missing_tokenizer_is_named(folder, model, message):
    write_tokenizer(folder / "base", None)
    for name, kind in ("bare", "llama"), ("qwen", "qwen2"):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps({"model_type": kind}))
    save(folder, [{"model": model, "messages": [user("a")]}])
    assert message in refusal(ROOM)


def test_a_file_of_neither_format_is_refused(folder):
    save(folder, [{"question": "a"}])
    assert "expected hash_ids, or a request's messages or prompt" in refusal(ROOM)


@pytest.mark.parametrize("form", ["lines", "array"])
def test_a_log_is_not_held_in_memory(folder, form):
    line = json.dumps({"prompt": list(range(17)), "response": "x" * 40_000})
    text = f"{line}\n" * 500 if form == "lines" else f"[{','.join([line] * 500)}]"
    (path := folder / "log.gz").write_bytes(gzip.compress(text.encode(), 1))
    tracemalloc.start()
    try:
        assert len(read_trace(path).requests) == 500
        assert tracemalloc.get_traced_memory()[1] < len(text) / 5
    finally:
        tracemalloc.stop()


KVTIER_FLAG = "--kv-transfer-config", connector(host_size="4MiB")
TOOLS = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"


@pytest.mark.soak
def test_a_real_engine_makes_the_same_tokens_and_hits(folder):
    bodies = [*conversation(), *(body for body, _ in CHATS), {"prompt": RULES["content"]}]
    with Server(folder / "ferry", "--served-model-name", "ferry", *KVTIER_FLAG, *TOOLS) as server:
        prompts, cached = [], 0
        for body in bodies:
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            reply = server.post(path, body | {"max_tokens": 1, "return_token_ids": True})
            prompts.append(reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"])
            cached += (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        asking = {"model": "ferry", "kv_transfer_params": {"kvtier": {"report": True}}}
        for path, body in SAME_TRAFFIC.items():
            limit = "max_output_tokens" if "input" in body else "max_tokens"
            told = server.post(path, body | asking | {limit: 1})["kv_transfer_params"]["kvtier"]
            (simulated,) = hashes(folder, body)
            assert told["computed"] + sum(told["tokens"].values()) == len(simulated), path
    assert hashes(folder, *bodies) == hashes(folder, *({"prompt": ids} for ids in prompts))
    save(folder, bodies)
    assert report(ROOM)["hit_tokens"]["host"] == cached >= HITS


def test_a_log_can_say_how_long_each_request_ran_and_why_it_ended(tmp_path):
    choices = {"choices": [{"finish_reason": "tool_calls"}]}
    records = [
        {"prompt": [1, 2], "duration_ms": "1500", "finish_reason": " Stop"},
        {"body": {"prompt": [1, 2]}, "response": {"body": choices}},
    ]
    (log := tmp_path / "ended.jsonl").write_text(json.dumps(records))
    found = [(each.duration, each.finish_reason) for each in read_trace(log).requests]
    assert found == [(1.5, "stop"), (None, "tool_calls")]
