"""A real S3 server, MinIO, behind a gate on loopback that can delay or break its answers."""

import contextlib
import http.client
import os
import re
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.cluster.nodes import Node, eventually, isolation_works

MINIO = Path(__file__).parents[1] / "build" / "minio" / "bin" / "minio"
ACCESS_KEY, SECRET = "kvtiertestkey", "kvtiertestsecret"
_PORT = 9000


def missing():
    """Why it cannot run here, or None."""
    if not MINIO.exists():
        return "MinIO is not installed: `make test` does that if it finds micromamba"
    return None if isolation_works() else "MinIO needs a network namespace, to keep it offline"


def environment(endpoint):
    """Without keys, obstore would ask the cloud's metadata address for some."""
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}


@contextlib.contextmanager
def minio(folder):
    """Yields the node on whose loopback it listens. It has one bucket, `bucket`."""
    (folder / "data" / "bucket").mkdir(parents=True)
    node = Node("127.0.0.1", isolated=True)
    env = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    options = f"--address=127.0.0.1:{_PORT}", f"--certs-dir={folder}/certs", folder / "data"
    with node.inside(), open(log := folder / "log", "w") as out:
        env["PATH"] = os.environ["PATH"]
        server = subprocess.Popen([MINIO, "server", *options], env=env, stdout=out, stderr=out)

    def is_ready():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError), contextlib.closing(_connect(node)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    try:
        eventually(is_ready)
        node.endpoint = f"http://127.0.0.1:{_PORT}"
        yield node
    finally:
        server.kill()
        server.wait()
        node.close()


def make_versioned_bucket(node, name):
    """MinIO turns versioning on for a bucket that is made with object locks."""
    host = f"127.0.0.1:{_PORT}"
    command = ["curl", "--fail", "--silent", "--noproxy", "*", "-X", "PUT", f"http://{host}/{name}"]
    signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{ACCESS_KEY}:{SECRET}"]
    headers = ["x-amz-bucket-object-lock-enabled: true", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    with node.inside():
        subprocess.run([*command, *signing, *(f"-H{header}" for header in headers)], check=True)


def _connect(node):
    connection = http.client.HTTPConnection("127.0.0.1", _PORT, timeout=60)
    with node.inside():
        connection.connect()
    return connection


class Gate(ThreadingHTTPServer):
    """`fault` is "frozen", "gone", or a status and an error's code. `only` names a method.

    `spares` is told each request's method and path, and gives whether the fault leaves it alone.
    """

    request_queue_size = 256

    def __init__(self, node, tls=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        scheme = "https" if tls else "http"
        self.node, self.env = node, environment(f"{scheme}://127.0.0.1:{self.server_port}")
        self.spares = lambda method, path: False
        self.straggling = 0.0  # If set, the latency of one request in twenty.
        self.fault, self.only, self.latency, self.requests = None, None, 0.0, Counter()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail_uploads(self, fault):
        """Claims still succeed, so the uploads themselves are sent."""
        self.fault, self.only = fault, "PUT"
        self.spares = lambda _, path: "-span-" not in path

    def __exit__(self, *_):
        self.fault = "gone"
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has given up is no news."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with contextlib.closing(_connect(self.server.node)) as self.upstream:
            super().handle()

    def relay(self):
        gate, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        gate.requests["LIST" if "list-type" in self.path else self.command] += 1
        is_straggler = gate.straggling and not gate.requests.total() % 20
        time.sleep(gate.straggling if is_straggler else gate.latency)
        is_spared = gate.only not in (None, self.command) or gate.spares(self.command, self.path)
        while gate.fault == "frozen" and not is_spared:
            time.sleep(0.01)
        if (fault := None if is_spared else gate.fault) == "gone":
            self.close_connection = True
        elif fault:  # Real servers echo credentials too.
            echo = f"<Message>{self.headers['Authorization']} {SECRET}</Message>"
            key = re.search(r"<Key>.*?</Key>|$", body.decode(errors="ignore"))[0]
            error = f"<Error>{key}<Code>{fault[1]}</Code>{echo}</Error>"
            error = f"<DeleteResult>{error}</DeleteResult>" if fault[0] == 200 else error
            self.reply(fault[0], [("Content-Length", len(error))], error.encode())
        else:
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            answer = self.upstream.getresponse()
            content = answer.read()
            headers = [h for h in answer.getheaders() if h[0] != "Transfer-Encoding"]
            headers += [("Content-Length", len(content))] * answer.chunked
            self.reply(answer.status, headers, content)

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def log_message(self, *_):
        pass
