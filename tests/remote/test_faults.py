"""Objects that are wrong, and a real server that fails."""

import logging

import pytest

from kvtier.tiering import SetupError
from kvtier.tiering._remote import finder, health, worker
from kvtier.tiering._remote.bucket import FOLDER
from tests import s3
from tests.operations.support import reported
from tests.stores import eventually, kv, read_back, sequence

from .support import KEYLESS

TOKENS = sequence(1024)
DAMAGE = {
    "short": lambda content, other: content[:-1000],
    "empty": lambda content, other: b"",
    "a bit of the header": lambda content, other: _flipped(content, 40),
    "a bit of a block": lambda content, other: _flipped(content, 70_000),
    "swapped": lambda content, other: other,
    "blocks swapped": lambda c, other: c[:168] + c[8392:16616] + c[168:8392] + c[16616:],
    "a newer format": lambda content, other: content[:6] + b"\2\0" + content[8:],
    "missing": None,
}
OUTAGES = {
    "throttled": (503, "SlowDown"),
    "failing": (500, "InternalError"),
    "expired": (400, "ExpiredToken"),
    "frozen": "frozen",
    "gone": "gone",
}


def _flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog, capfd):
    caplog.set_level(logging.DEBUG, "vllm.kvtier")
    yield
    said = "".join([*(r.getMessage() for r in caplog.get_records("call")), *capfd.readouterr()])
    assert s3.SECRET not in said and s3.ACCESS_KEY not in said


@pytest.mark.parametrize("encrypted", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_object_is_a_miss_and_is_written_anew(place, damage, encrypted):
    key = {} if encrypted else KEYLESS
    place.fill(TOKENS, **key)
    _, second, third, _ = place.objects()
    if change := DAMAGE[damage]:
        place.raw.put(third, change(place.content(third), place.content(second)))
    else:
        place.raw.delete(third)
    with place.open(**key) as store:
        assert read_back(store, TOKENS) == 512
        assert bool(store.counts().get("faults:checksum")) == bool(change)
        store.insert(TOKENS, *kv(TOKENS))
    assert place.served(TOKENS, **key) == 1024


def test_an_object_that_goes_between_lookup_and_read(place):
    place.fill(TOKENS)
    with place.open() as store, store.hold(TOKENS) as held:
        assert held.tokens == 1024
        place.raw.delete(place.objects()[1])
        assert held.read(*(buffers := kv(sequence(1024, 1)))) == 256
        assert (buffers[:, :, :256] == kv(TOKENS)[:, :, :256]).all()
        assert not any(name.startswith("faults") for name in store.counts())


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_failing_server_is_set_aside_and_tried_again(on_s3, outage, monkeypatch, tmp_path):
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.3)
    monkeypatch.setattr(finder, "ASK_SECONDS", 1.0)
    on_s3.fill(TOKENS)
    with on_s3.open(path=tmp_path / "disk") as store:
        on_s3.gate.fault = OUTAGES[outage]
        eventually(lambda: not read_back(store, TOKENS) and "faults:remote_aside" in store.counts())
        store.insert(local := sequence(200, 1), *kv(local))
        assert read_back(store, local) == 192
        eventually(lambda: store.counts().get("flushed_blocks:thread") == 12)
        assert not store.flush(0.1)
        on_s3.gate.fault = None
        eventually(lambda: read_back(store, TOKENS) == 1024)
        faults = {name for name in store.counts() if name.startswith("faults")}
        # The board's fault depends on whether one of its looks fell into the outage.
        assert faults - {"faults:board"} == {"faults:remote", "faults:remote_aside"}


def test_a_slow_server_makes_lookups_late(on_s3):
    on_s3.fill(TOKENS)
    with on_s3.open(remote_mode="read-only") as store:
        on_s3.gate.latency = 0.8
        assert store.lookup(TOKENS) == 0 and store.counts()["late_lookups"] == 1
        eventually(lambda: not store.lookup(TOKENS) and "faults:remote_aside" in store.counts())


@pytest.mark.parametrize("outage", ["throttled", "frozen"])
def test_a_server_that_fails_during_a_read(on_s3, outage, monkeypatch):
    monkeypatch.setattr(worker, "READ_SECONDS", 0.5)
    on_s3.fill(TOKENS)
    with on_s3.open(remote_mode="read-only") as store, store.hold(TOKENS) as held:
        on_s3.gate.fault = OUTAGES[outage]
        assert (held.tokens, held.read(*kv(TOKENS))) == (1024, 0)
        assert store.counts()["faults:remote"]


def test_writes_that_fail_are_counted(on_s3, monkeypatch):
    monkeypatch.setattr("kvtier.tiering._standalone.api._CLOSE_SECONDS", 0.5)
    lost = pytest.raises(RuntimeError, match="up to 32 blocks are not in the remote tier")
    with lost, on_s3.open() as store:
        on_s3.gate.fail_uploads(OUTAGES["failing"])
        store.insert(TOKENS[:512], *kv(TOKENS[:512]))
        assert not store.flush(20)
        assert store.counts()["dropped_blocks:not_uploaded"] >= 32
        assert read_back(store, TOKENS) == 512


@pytest.mark.parametrize(
    ("url", "env", "refused", "message"),
    [
        ("s3://no-such-bucket", {}, None, "404 (NoSuchBucket)"),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "403 (SignatureDoesNotMatch)"),
        (None, {"AWS_ACCESS_KEY_ID": "wrong"}, None, "403 (InvalidAccessKeyId)"),
        (None, {}, ("PUT", 403), "403 (AccessDenied)"),
        (None, {}, ("POST", 200), "refused to delete (AccessDenied)"),
    ],
)
def test_a_refusal_stops_the_start(on_s3, monkeypatch, url, env, refused, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    if refused:
        on_s3.gate.only = refused[0]
        on_s3.gate.fault = (refused[1], "AccessDenied")
    with pytest.raises(SetupError) as refusal:
        on_s3.open(remote_url=url or on_s3.url)
    assert message in str(refusal.value) and s3.SECRET not in str(refusal.getrepr(chain=True))


@pytest.mark.parametrize("outage", ["throttled", "gone", "frozen"])
def test_an_outage_does_not_stop_the_start(on_s3, monkeypatch, outage):
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.3)
    on_s3.fill(TOKENS)
    on_s3.gate.fault = OUTAGES[outage]
    with on_s3.open() as store:
        assert store.counts()["faults:remote_aside"] == 1 and store.lookup(TOKENS) == 0
        on_s3.gate.fault = None
        eventually(lambda: read_back(store, TOKENS) == 1024)


def test_a_listing_of_several_pages(on_s3):
    folder = f"{FOLDER}/{'a' * 24}/plain/{'b' * 16}"
    for number in range(1100):
        on_s3.raw.put(f"{folder}/256-span-{number:032x}.0.0", bytes(100))
    assert reported("store", "list", on_s3.url)["remote"][0]["objects"] == 1100
    assert on_s3.gate.requests["LIST"] == 2
    assert reported("store", "gc", on_s3.url, "--size", "0")["objects"] == 1100
    assert not on_s3.objects()
