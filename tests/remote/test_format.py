"""Objects of format 1, as they were first written, and as the manual describes them."""

import hashlib
import struct
import tarfile

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_128_digest

from kvtier.tiering._remote.bucket import local_folder
from tests.operations.support import ROOT, reported
from tests.stores import kv, sequence

from .support import KEYLESS

TOKENS = sequence(256)
SALT = "a tenant"


@pytest.fixture
def first(in_folder):
    with tarfile.open(ROOT / "tests/data/remote-1.tar.xz") as source:
        source.extractall(local_folder(in_folder.url), filter="data")
    return in_folder


def test_they_still_hit(first):
    assert first.served(TOKENS, SALT) == first.served(TOKENS, SALT, **KEYLESS) == 256
    assert reported("store", "verify", first.url, "--key-file", first.key)["ok"]
    assert reported("store", "gc", first.url)["objects"] == 0  # Its notes give the size.


def test_the_same_names_are_written_today(first):
    names = sorted(first.objects())
    first.raw.delete(names)
    first.fill(TOKENS, salt=SALT)
    first.fill(TOKENS, salt=SALT, **KEYLESS)
    assert sorted(first.objects()) == names


def test_the_manual_is_enough_to_read_one(first):
    for path in first.objects():
        content = first.content(path)
        name = path.removeprefix("kvtier-1/").encode()
        terms = {"key": bytes.fromhex("5e" * 32), "person": b"object", "digest_size": 32}
        cipher = None if b"/plain/" in name else AESGCM(hashlib.blake2b(name, **terms).digest())

        def opened(number, record, cipher=cipher, bound=(content[:8], name)):
            context = bound[0] + struct.pack("<i", number) + record[:16] + bound[1]
            if cipher:
                return cipher.decrypt(record[4:16], record[16:], context)
            assert xxh3_128_digest(context + record[16:-16]) == record[-16:]
            return record[16:-16]

        assert content[:8] == b"kvtier\1\0"
        assert struct.unpack("<QI116s", opened(-1, content[8:168]))[:2] == (8192, 16)
        assert kv(TOKENS)[0, 0, -16:].tobytes() in opened(15, content[-8224:])
