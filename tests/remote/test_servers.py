"""Servers and environments as users have them: each lasting mistake is named, at start-up."""

import datetime
import errno
import ipaddress
import itertools
import os
import ssl
import subprocess
import sys
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvtier.tiering import SetupError
from kvtier.tiering._remote import opening, server_store
from kvtier.tiering._remote.bucket import FOLDER, Bucket
from kvtier.tiering._remote.errors import BucketError, server_errors
from kvtier.tiering._runtime.file_tree import FileTree
from tests import s3
from tests.operations.support import kvtier
from tests.stores import sequence

from .support import Place

TOKENS = sequence(512)


def refusal_of(place, **changes):
    """What both a start and `kvtier check` say."""
    with pytest.raises(SetupError) as refusal:
        place.open(**changes)
    checked = kvtier("check", place.settings(host_size="64MiB", **changes))
    assert checked.exit_code == 1 and s3.SECRET not in checked.output
    return str(refusal.value)


@pytest.mark.parametrize("mode", ["read-write", "read-only"])
def test_a_role_that_cannot_read(on_s3, mode):
    on_s3.gate.fault, on_s3.gate.only = (403, "AccessDenied"), "GET"
    on_s3.gate.spares = lambda _, path: "list-type" in path
    assert "403 (AccessDenied), when kvtier tried to read" in refusal_of(on_s3, remote_mode=mode)


@pytest.mark.parametrize("mode", ["read-write", "read-only"])
def test_a_role_that_cannot_decrypt(on_s3, mode):
    """Only an object that is there needs the provider's key."""
    on_s3.fill(TOKENS)
    on_s3.gate.fault, on_s3.gate.only = (403, "AccessDenied"), "GET"
    on_s3.gate.spares = lambda _, path: "list-type" in path or path.endswith("/missing")
    assert "when kvtier tried to read" in refusal_of(on_s3, remote_mode=mode)


def test_a_server_that_lacks_a_needed_call(on_s3):
    on_s3.gate.fault, on_s3.gate.only = (501, "NotImplemented"), "PUT"
    assert "501 (NotImplemented), when kvtier tried to write" in refusal_of(on_s3)


def test_a_server_without_bulk_deletion_works(on_s3):
    on_s3.gate.fault, on_s3.gate.only = (501, "NotImplemented"), "POST"
    on_s3.fill(TOKENS, salt="gone")
    key = "--key-file", on_s3.key
    assert kvtier("purge", "--salt", "gone", on_s3.url, *key, "--yes").exit_code == 0
    assert not on_s3.objects() and on_s3.gate.requests["DELETE"] >= 2


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"AWS_ALLOW_HTTP": "false"}, "the endpoint is plain HTTP"),
        ({"AWS_CA_BUNDLE": "/no/such/file"}, "AWS_CA_BUNDLE='/no/such/file' cannot be read"),
        ({"AWS_CA_BUNDLE": "/dev/null"}, "has no certificate"),
        (
            {
                "AWS_ACCESS_KEY_ID": None,
                "AWS_SECRET_ACCESS_KEY": None,
                "AWS_WEB_IDENTITY_TOKEN_FILE": "/no/such/token",
                "AWS_ROLE_ARN": "arn:aws:iam::1:role/test",
                "AWS_ENDPOINT_URL_STS": "https://127.0.0.1:1",
                "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
            },
            "the token file",
        ),
    ],
)
def test_a_mistake_in_the_environment(on_s3, monkeypatch, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    assert message in refusal_of(on_s3)


def test_the_proxy_is_used(on_s3, monkeypatch):
    monkeypatch.setenv("AWS_PROXY_URL", on_s3.gate.env["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    Bucket(on_s3.url, 5).write("through", b"the proxy")
    assert on_s3.content(f"{FOLDER}/through") == b"the proxy"


def certify(name, key, issuer, issuers_key, extension):
    now = datetime.datetime.now(datetime.UTC)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, issuer))
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(extension, False).sign(issuers_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)


def test_a_private_authority_is_named_and_can_be_trusted(minio, tmp_path, monkeypatch):
    root_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    root = certify("root", root_key, "root", root_key, x509.BasicConstraints(True, None))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(*form, serialization.NoEncryption())
    (tmp_path / "server.pem").write_bytes(certify("s3", key, "root", root_key, address) + private)
    (tmp_path / "root.pem").write_bytes(root)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    with s3.Gate(minio, tls) as gate:
        for name, value in gate.env.items():
            monkeypatch.setenv(name, value)
        place = Place("s3://bucket/private", tmp_path, gate)
        assert "certificate is not trusted" in refusal_of(place)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "root.pem"))
        place.fill(TOKENS)
        assert place.served(TOKENS) == 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Generic MicrosoftAzure error: Bulk delete failed for a: Forbidden (code: 403)", "403"),
        ("something new, with a secret", "does not know (ValueError)"),
    ],
)
def test_only_a_known_outage_is_taken_for_one(text, message):
    with pytest.raises(BucketError) as failure, server_errors():
        raise ValueError(text)
    assert failure.value.is_refusal and message in str(failure.value)
    assert "secret" not in str(failure.value)


def test_a_listing_goes_on_after_a_short_outage(on_s3, monkeypatch):
    monkeypatch.setattr(server_store, "_FIRST_LISTING_PAUSE", 0.0)
    monkeypatch.setattr(server_store, "_LISTED_AT_ONCE", 1)
    real = server_store.ServerStore._list
    starts = []

    def list_three(store, folder, after):
        starts.append(after)
        yield from itertools.islice(real(store, folder, after), 3)
        if len(starts) < 3:
            raise BucketError("the server answered 503")

    bucket = Bucket(on_s3.url, 5)
    for name in "abcdefgh":
        bucket.write(f"some/{name}", b"")
    monkeypatch.setattr(server_store.ServerStore, "_list", list_three)
    assert "".join(entry.path[-1] for entry in bucket.list("some")) == "abcdefgh"
    assert starts == ["", "some/c", "some/f"]


_AFTER_A_FORK = """
import os, sys
from kvtier.tiering import SetupError
from kvtier.tiering._remote import opening
from kvtier.tiering._remote.settings import RemoteSettings
settings = RemoteSettings(remote_url=sys.argv[1], remote_mode="read-only")
opening.try_bucket(settings)
if not os.fork():
    opening.Bucket.folders = None  # A request could crash the parent.
    try:
        opening.try_bucket(settings)
    except SetupError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_start_after_a_fork_stops_and_names_the_fix(on_s3):
    command = [sys.executable, "-c", _AFTER_A_FORK, on_s3.url]
    said = subprocess.check_output(command, text=True, timeout=120)
    assert "VLLM_WORKER_MULTIPROC_METHOD=spawn" in said


def test_a_share_that_is_mounted_read_only(in_folder, monkeypatch):
    in_folder.fill(TOKENS)

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(FileTree, "write", refuse)
    assert "Read-only file system, when kvtier tried to write" in refusal_of(in_folder)
    assert in_folder.served(TOKENS) == 512


def test_a_first_request_that_outlasts_its_timeout_names_the_same_fix(on_s3, monkeypatch):
    """So it goes after a fork, if it was other code that had used obstore."""
    is_over = threading.Event()
    monkeypatch.setattr(opening, "REQUEST_SECONDS", 0.05)
    monkeypatch.setattr(Bucket, "folders", lambda *_: is_over.wait(60))
    assert "VLLM_WORKER_MULTIPROC_METHOD=spawn" in refusal_of(on_s3)
    is_over.set()
