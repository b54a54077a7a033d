"""ZeroMQ's CURVE, with both key pairs derived from the key that engines and subscribers share."""

import hmac
from dataclasses import dataclass, field
from typing import Self

import zmq
from zmq.utils import z85

from ._key_file import KeyFile, read_key

_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_ZAP_ADMITTED = b"200"
_ZAP_REFUSED = b"400"


@dataclass(frozen=True, slots=True)
class _Pair:
    """A CURVE key pair. Both keys are in Z85, which is the text form that ZeroMQ takes."""

    public: bytes = field(repr=False)
    secret: bytes = field(repr=False)

    @classmethod
    def derive(cls, key: bytes, label: bytes) -> Self:
        secret = z85.encode(hmac.digest(key, label, "sha256"))
        return cls(zmq.curve_public(secret), secret)


@dataclass(frozen=True, slots=True)
class Curve:
    """The engine's key pair, and the one that all of its subscribers use."""

    server: _Pair
    client: _Pair

    @classmethod
    def read(cls, path: KeyFile | None, option: str) -> Self | None:
        """Derive the pairs from a key file, if given. Raises a `ValueError` that names `option`."""
        if path is None:
            return None
        key = read_key(path, option)
        server = _Pair.derive(key, b"kvtier events server")
        client = _Pair.derive(key, b"kvtier events client")
        return cls(server, client)

    def secure_client(self, sock: zmq.Socket[bytes]) -> None:
        """Make a subscriber's socket encrypt. Call this before the socket connects."""
        sock.curve_serverkey = self.server.public
        sock.curve_publickey = self.client.public
        sock.curve_secretkey = self.client.secret


class Gate:
    """Encrypts an engine's sockets, and admits to them only the clients that hold the key.

    CURVE alone admits any client that knows the server's public key. So ZeroMQ asks `sock` about
    each client, by its protocol ZAP. Make the gate before the guarded sockets are bound, because
    ZeroMQ admits everyone while it has nobody to ask. The publisher's thread owns it.
    """

    def __init__(self, curve: Curve, *guarded: zmq.Socket[bytes]) -> None:
        self._admitted_key = z85.decode(curve.client.public)
        self.sock: zmq.Socket[bytes] = guarded[0].context.socket(zmq.REP)
        self.sock.linger = 0
        self.sock.bind(_ZAP_ADDRESS)
        for sock in guarded:
            sock.curve_server = True
            sock.curve_secretkey = curve.server.secret
            sock.zap_domain = b"kvtier"

    def answer(self) -> None:
        """Admit or refuse the client that has waited longest."""
        version, request_id, *_, client_key = self.sock.recv_multipart(zmq.NOBLOCK)
        is_admitted = hmac.compare_digest(client_key, self._admitted_key)
        status = _ZAP_ADMITTED if is_admitted else _ZAP_REFUSED
        # The empty frames are the status text, the user id and the metadata.
        self.sock.send_multipart([version, request_id, status, b"", b"", b""])
