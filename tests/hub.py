"""A model hub on loopback with one repository, `some/model`."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

_ROUTE = re.compile(r"/(?:api/models/)?some/model(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?")


@contextlib.contextmanager
def serving(commits):
    """`commits` maps each to a folder. Set the result's `main`, and `pushed` to move it midway."""
    hub = SimpleNamespace(main=None, pushed=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, revision, name = _ROUTE.match(self.path).groups()
            commit = revision if revision in commits else hub.main
            files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
            if kind == "resolve":
                body = files.get(name)
            elif kind == "tree":
                listing = [(n, len(data), _tag(data)) for n, data in files.items()]
                body = [{"type": "file", "path": n, "size": s, "oid": t} for n, s, t in listing]
            else:
                siblings = [{"rfilename": each} for each in files]
                body = {"id": "some/model", "sha": commit, "siblings": siblings}
            if name == "tokenizer.json":  # vLLM fetches it between the config and the weights.
                hub.main = hub.pushed or hub.main
            self.send_response(404 if body is None else 200)
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"X-Repo-Commit": commit, "ETag": _tag(data), "Content-Length": len(data)}
            for header in (
                headers | {"X-Error-Code": "EntryNotFound"} if body is None else headers
            ).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


def _tag(data):
    return hashlib.sha1(data).hexdigest()
