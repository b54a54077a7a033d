import hashlib
import pickle

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple, replace

from kvtier.events import Cleared, Created, Group, Message, Removed, Stored, Updated, _encode, _wire
from kvtier.events._decode import decode
from kvtier.events._encode import encode
from kvtier.events._wire import WireError

from .support import HEADER, batch, chain, events_of, fold, prompt

GROUPS = [Group("window", 4, window=8), Group("chunked", 4, chunk=8), Group("recurrent", 8)]
EXTRA = [[("adapter", "a"), ("media", "m", -3)], []]
EVENTS = [
    Created("m", "f", {"gpu": 1, "disk": 2}, 4, 8, 1, GROUPS),
    Stored([2**64 - 1, 5], None, list(range(8)), 4, 0, ("gpu", "disk"), 80, [[4], [8]], EXTRA),
    Stored([6], 5, [1, 2, 3, 4], 4, 0, (), 35, [[9]]),
    Updated([5], 0, ("gpu",), ("cpu",), 35, 50),
    Removed([5], 0),
    Cleared(("gpu",)),
]
BATCH_DIGEST = "471d92b8595640e0e5a82364a22817bbf7c1204116df29bdd6e179249401e7ba"


def maps():
    return msgpack.unpackb(batch(0, EVENTS)[2])["events"]


def payload_of(event_maps):
    return msgpack.packb(msgpack.unpackb(batch(0)[2]) | {"events": event_maps})


def test_every_event_survives_the_wire():
    (payload,), next_id = encode(HEADER, EVENTS, 7)
    assert astuple(decode(payload)) == (HEADER, EVENTS, list(range(7, next_id)), False)
    assert next_id == 7 + len(EVENTS)


def test_sources_may_use_arrays_and_ranges():
    event = Stored(np.array([2**63], np.uint64), np.uint64(3), range(4), 4, 0, ("cpu",))
    assert events_of(batch(0, [event])[2]) == [
        (0, Stored([2**63], 3, [0, 1, 2, 3], 4, 0, ("cpu",)))
    ]


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_long_token_lists_are_plain_arrays_on_the_wire_and_act_as_lists(kind):
    tokens = [0, 2**32 - 1, 0xCECECECE, *b"\xa9token_ids\xc4\0\xa9token_ids\xdd\0", *range(301)]
    lists = [tokens, tokens[:28], tokens[4:]]
    events = [replace(chain(own), token_ids=kind(own)) for own in lists]
    payload = batch(0, events, HEADER._replace(engine_id="étoken_idsĀ"))[2]
    plain = msgpack.unpackb(payload)
    assert [event["token_ids"] for event in plain["events"]] == lists
    for form in payload, msgpack.packb(plain):
        decoded = [event.token_ids for _, event in events_of(form)]
        assert decoded == lists
        assert (decoded[0][1], decoded[0][:5], list(decoded[0])) == (tokens[1], tokens[:5], tokens)


@pytest.mark.parametrize("blocks", [1, 64])
def test_decoded_events_are_ordinary_frozen_structs(blocks):
    sent = [*EVENTS, chain(prompt(1, blocks))]
    for original, (_, event) in zip(sent, events_of(batch(0, sent)[2]), strict=True):
        values = astuple(event)
        assert type(event) is type(original)
        assert event == replace(event) == type(event)(*values) == pickle.loads(pickle.dumps(event))
        assert (asdict(event), repr(event)) == (asdict(original), repr(original))
        with pytest.raises(AttributeError, match="immutable"):
            setattr(event, event.__struct_fields__[0], None)
        match event:
            case Cleared(tiers):
                assert hash(event) == hash(Cleared(tiers))
            case Stored(_, _, tokens):
                assert (tokens[-1], type(tokens[0])) == (original.token_ids[-1], int)
                assert [*reversed(tokens)] == original.token_ids[::-1]


def test_long_arrays_from_other_writers_are_read():
    event = chain(list(range(70_000)), size=70_000)
    assert events_of(batch(0, [event], repacked=True)[2]) == [(0, event)]


def test_unknown_fields_types_and_tiers_are_skipped():
    events = [{"type": "moved"}, maps()[-1] | {"tiers": ["tape", "gpu"], "new": {1: 2}}]
    payload = msgpack.packb(msgpack.unpackb(batch(0)[2]) | {"events": events, "later": 1})
    assert events_of(payload) == [(5, Cleared(("gpu",)))]


def test_unknown_tiers_have_no_capacity_and_nil_fields_may_be_missing():
    created = maps()[0] | {"blocks_per_tier": {"tape": "long", "gpu": 1, "disk": 2}}
    stored = {name: value for name, value in maps()[1].items() if value is not None}
    payload = msgpack.packb(msgpack.unpackb(batch(0)[2]) | {"events": [created, stored]})
    assert events_of(payload) == list(enumerate(EVENTS[:2]))


def test_a_newer_version_is_named_whatever_its_shape():
    with pytest.raises(WireError) as caught:
        decode(msgpack.packb({"events": "elsewhere", "version": 2}))
    assert caught.value.reason == "newer_version"


@pytest.mark.parametrize("secret", ["secret", "a - at `secret`", -123456789, {"secret": "secret"}])
def test_errors_quote_no_values(secret):
    whole = msgpack.unpackb(batch(0, EVENTS)[2])
    request = {"version": 1, "type": "replay", "epoch": "e", "seq": 0}
    reply = {"version": 1, "status": "ok", "seq": 0}
    cases = [
        (decode, whole, [whole, *whole["events"], *whole["events"][0]["groups"]]),
        (lambda payload: _wire.unpack(payload, _wire.Request), request, [request]),
        (lambda payload: _wire.unpack(payload, _wire.Reply), reply, [reply]),
    ]
    for read, message, targets in cases:
        errors = []
        for target in targets:
            for name, original in target.items():
                for target[name] in secret, [secret]:
                    try:
                        read(msgpack.packb(message))
                    except WireError as error:
                        errors.append(str(error))
                target[name] = original
        assert errors
        assert not [text for text in errors if "secret" in text or "123456789" in text]


def test_large_batches_are_split_into_equivalent_ones(monkeypatch):
    monkeypatch.setattr(_encode, "BATCH_BYTES", 600)
    tokens = prompt(1, 101)
    stored = chain(tokens, extra_keys=[[("adapter", "a")]] * 101)
    events = [stored, Removed(stored.block_hashes[20:], 0)]
    payloads, next_id = encode(HEADER, events, 0)
    ids, parts = zip(*(pair for p in payloads for pair in events_of(p)), strict=True)
    assert max(map(len, payloads)) <= 600
    assert ids == tuple(range(next_id))
    assert fold(*parts).match(tokens, adapter="a")["a"].gpu == 80


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [1]},
        {"token_ids": [1.0] * 8},
        {"token_ids": [-1] * 8},
        {"token_ids": [2**32] * 8},
        {"token_ids": b"", "block_hashes": []},
        {"token_ids": "12345678"},
        {"block_hashes": [[], []]},
        {"block_size": 0},
        {"group": -1},
        {"extra_keys": [[]]},
        {"extra_keys": [[["media", []]], []]},
        {"lookahead_token_ids": [[None], [1]]},
        {"id": None},
    ],
)
def test_bad_events_are_refused(change):
    payload = msgpack.packb(msgpack.unpackb(batch(0)[2]) | {"events": [maps()[1] | change]})
    with pytest.raises(WireError) as caught:
        decode(payload)
    assert caught.value.reason == "malformed"


@pytest.mark.parametrize("index", range(len(EVENTS)))
def test_only_fields_that_can_be_nil_may_be_missing(index):
    whole = maps()[index]
    for name in whole:
        payload = payload_of([{key: value for key, value in whole.items() if key != name}])
        if name in ("parent_block_hash", "lookahead_token_ids", "extra_keys"):
            assert events_of(payload) == [(index, replace(EVENTS[index], **{name: None}))]
        else:
            with pytest.raises(WireError, match=name):
                decode(payload)


def test_a_capacity_cannot_be_negative():
    with pytest.raises(WireError):
        decode(payload_of([maps()[0] | {"blocks_per_tier": {"gpu": -1}}]))


@pytest.mark.parametrize("names", [["disk", "gpu"], ["gpu", "gpu", "disk"], ["disk", "x", "gpu"]])
def test_tiers_come_once_each_and_fastest_first(names):
    sent = [event | {"tiers": names, "old_tiers": names} for event in maps()]
    events = decode(payload_of(sent)).events
    _, stored, _, updated, _, cleared = events
    assert {stored.tiers, updated.tiers, updated.old_tiers, cleared.tiers} == {("gpu", "disk")}


def test_a_batch_keeps_its_bytes():
    (payload,), _ = encode(HEADER, [*EVENTS, chain(prompt(1, 32))], 125)
    assert hashlib.sha256(payload).hexdigest() == BATCH_DIGEST


VALUES = st.recursive(
    st.none() | st.integers(-2, 9) | st.sampled_from([2**64 - 1, "gpu", "full", b"", 0.5, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("gpu"), inner),
    max_leaves=5,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_what_decodes_cannot_break_an_index(data):
    events = maps()
    target = data.draw(st.sampled_from([*events, *events[0]["groups"]]))
    target[data.draw(st.sampled_from(sorted(target)))] = data.draw(VALUES)
    try:
        decoded = events_of(msgpack.packb(msgpack.unpackb(batch(0)[2]) | {"events": events}))
    except WireError:
        return
    index = fold()
    for _, event in decoded:
        index.apply(Message("a", event))
        assert 0 <= index.match(list(range(13)))["a"].tokens < 13


def test_damaged_bytes_decode_or_raise_wire_errors():
    payload, refused = batch(0, [*EVENTS, chain(prompt(1, 32))])[2], 0
    for position in range(len(payload)):
        for byte in b"\x00\x81\xc1\xd6\xdd\xff":
            try:
                decode(payload[:position] + bytes([byte]) + payload[position + 1 :])
            except WireError:
                refused += 1
    assert refused > len(payload)
