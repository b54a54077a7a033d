"""A bucket for small stores, and a look at it that does not go through kvtier."""

import obstore.store

from kvtier.tiering._board.place import _Direct
from kvtier.tiering._remote.bucket import local_folder
from kvtier.tiering._runtime.rpc import Handlers
from tests.stores import kv, open_store, read_back

SPAN_BYTES = 168 + 16 * (8192 + 32)
KEYLESS = {"remote_key_file": None, "allow_unencrypted": ["remote"]}


def in_this_process(runtime, serve, *arguments):
    """In place of `Runtime.start_process`, so that a test's patches reach the collector."""
    serve(runtime, handlers := Handlers(), *arguments)
    return _Direct(handlers.answer)


class Place:
    def __init__(self, url, folder, gate=None):
        self.url = url
        self.gate = gate
        self.key = folder / "key"
        self.other_key = folder / "other key"
        self.key.write_text("5e" * 32 + "\n")
        self.other_key.write_text("77" * 32)
        if not local_folder(url):
            self.raw = obstore.store.from_url(url, client_options={"allow_http": True})
        else:
            self.raw = obstore.store.LocalStore(local_folder(url))

    def settings(self, **changes):
        given = {"remote_url": self.url, "remote_size": "64MiB", "remote_key_file": str(self.key)}
        return given | changes

    def open(self, host_blocks=160, **changes):
        return open_store(host_blocks=host_blocks, **self.settings(**changes))

    def fill(self, *sequences, salt=None, **changes):
        with self.open(**changes) as store:
            for tokens in sequences:
                store.insert(tokens, *kv(tokens), salt=salt)
            assert store.flush()
            return store.counts()

    def served(self, tokens, salt=None, **changes):
        """What a new store reads, all of which must be right and from the bucket."""
        with self.open(**{"remote_mode": "read-only"} | changes) as store:
            count = read_back(store, tokens, salt)
            self.counts = store.counts()
        assert self.counts.get("hit_tokens:remote", 0) >= count
        return count

    def sizes(self):
        return {each["path"]: each["size"] for each in self.raw.list().collect()}

    def objects(self):
        """In the order of their places in a chain."""
        paths = [path for path in self.sizes() if "-span-" in path]
        return sorted(paths, key=lambda path: int(path.rpartition("/")[2].split("-")[0]))

    def content(self, path):
        return bytes(self.raw.get(path).bytes())
