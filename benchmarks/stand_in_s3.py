"""An S3 server for `benchmarks/fleet.py`, whose bucket starts with millions of made-up objects.

It checks no signature. Of an uploaded span it keeps only the header and the size.
"""

import asyncio
import bisect
import heapq
import itertools
import json
import os
import re
import sys
import time
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from kvtier.tiering._remote.format import HEADER_BYTES, Codec, ObjectHeader, record_start
from kvtier.tiering._remote.names import Key

ROOT = "kv/kvtier-1/"
REQUEST_SECONDS, STRAGGLING_SECONDS, PAGE_SECONDS = 0.03, 0.2, 0.15
PAGE = 1000
BLOCK_BYTES = 3072
OBJECT_BYTES = record_start(1, BLOCK_BYTES)
READABLE = 10_000  # So many objects have no key. The others' is one that no command is given.
_CHAIN = 32
_NUMBER = re.compile(r"-span-0{24}([0-9a-f]{8})\.0\.0$")


class MadeUp(NamedTuple):
    """The objects that the bucket starts with. Their paths sort as their numbers do."""

    count: int
    fingerprint: str
    written: int

    def stem(self, number):
        key = "plain" if number >= self.count - READABLE else "0" * 16
        chain, place = divmod(number, _CHAIN)
        return f"{self.fingerprint}/{key}/{chain:016x}/{1024 + 256 * place}-span-{number:032x}"

    def path(self, number):
        return f"{ROOT}{self.stem(number)}.0.0"

    def content(self, path):
        header = ObjectHeader(BLOCK_BYTES, 1, "made up", self.written)
        codec = Codec(Key(), path.removeprefix(ROOT))
        return bytes(codec.pack(header, [np.zeros(BLOCK_BYTES, np.uint8)]))


class Server:
    def __init__(self, made_up, is_slow):
        self.made_up, self.is_slow = made_up, is_slow
        self.is_there = bytearray(b"\1" * made_up.count)
        self.uploads, self.paths = {}, []  # Each upload's content, size and time; and in order.
        self.held = made_up.count * OBJECT_BYTES
        self.figures = {"peak": self.held, "listed": 0, "uploaded": 0}
        self.requests = itertools.count(1)

    async def serve(self, reader, writer):
        try:
            while head := (await reader.readuntil(b"\r\n\r\n")).decode():
                method, target, _ = head.split(" ", 2)
                length = re.search(r"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1])) if length else b""
                status, headers, content = await self.answer(method, urlsplit(target), head, body)
                writer.write(
                    f'HTTP/1.1 {status} -\r\nETag: "0"\r\nLast-Modified: {formatdate(usegmt=True)}'
                    f"\r\nContent-Length: {len(content)}\r\n{headers}\r\n".encode()
                    + content
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def answer(self, method, url, head, body):
        if url.path == "/figures":
            return 200, "", json.dumps(self.figures | {"held": self.held}).encode()
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        seconds = REQUEST_SECONDS if next(self.requests) % 20 else STRAGGLING_SECONDS
        if self.is_slow:
            await asyncio.sleep(PAGE_SECONDS if "list-type" in query else seconds)
        path = unquote(url.path).removeprefix("/bucket/")
        if "list-type" in query:
            return 200, "", self.page(query).encode()
        if method == "POST":
            paths = re.findall(r"<Key>(.*?)</Key>", body.decode())
            deleted = "".join(f"<Deleted><Key>{self.delete(p)}</Key></Deleted>" for p in paths)
            return 200, "", f"<DeleteResult>{deleted}</DeleteResult>".encode()
        if method == "PUT":
            self.put(path, body)
            return 200, "", b""
        return self.get(path, *map(int, re.search(r"bytes=(\d+)-(\d+)", head).groups()))

    def number_of(self, path):
        """That of a made-up object which is still there, or None."""
        name = _NUMBER.search(path)
        return int(name[1], 16) if name and self.is_there[int(name[1], 16)] else None

    def put(self, path, body):
        is_span = "-span-" in path
        self.delete(path)
        bisect.insort(self.paths, path)
        self.uploads[path] = body[:HEADER_BYTES] if is_span else body, len(body), int(time.time())
        self.held += len(body)
        self.figures["uploaded"] += len(body) * is_span
        self.figures["peak"] = max(self.figures["peak"], self.held)

    def get(self, path, first, last):
        if path in self.uploads:
            content, size, _ = self.uploads[path]
        elif self.number_of(path) is not None:
            content, size = self.made_up.content(path), OBJECT_BYTES
        else:
            return 404, "", b""
        if first >= size:
            return 416, "", b""
        last = min(last, size - 1)
        return 206, f"Content-Range: bytes {first}-{last}/{size}\r\n", content[first : last + 1]

    def delete(self, path):
        if path in self.uploads:
            self.held -= self.uploads.pop(path)[1]
            del self.paths[bisect.bisect_left(self.paths, path)]
        elif (number := self.number_of(path)) is not None:
            self.is_there[number] = False
            self.held -= OBJECT_BYTES
        return path

    def entries(self, prefix, after):
        """Each path, size and time under the prefix, in order."""
        made_up, after = self.made_up, max(after, prefix)
        first = bisect.bisect_right(range(made_up.count), after, key=made_up.path)

        def old():
            number = first - 1
            while (number := self.is_there.find(1, number + 1)) >= 0:
                yield made_up.path(number), OBJECT_BYTES, made_up.written

        later = range(bisect.bisect_right(self.paths, after), len(self.paths))
        new = ((self.paths[at], *self.uploads[self.paths[at]][1:]) for at in later)
        return itertools.takewhile(lambda e: e[0].startswith(prefix), heapq.merge(old(), new))

    def page(self, query):
        prefix = query.get("prefix", "")
        after = query.get("continuation-token") or query.get("start-after", "")
        lines = []
        if "delimiter" in query:
            while entry := next(self.entries(prefix, after), None):
                name, slash, _ = entry[0].removeprefix(prefix).partition("/")
                after = f"{prefix}{name}/~" if slash else entry[0]
                if slash:
                    lines.append(f"<CommonPrefixes><Prefix>{after[:-1]}</Prefix></CommonPrefixes>")
        else:
            entries = list(itertools.islice(self.entries(prefix, after), PAGE))
            dates = {t: time.strftime("%FT%TZ", time.gmtime(t)) for t in {e[2] for e in entries}}
            for path, size, written in entries:
                facts = f"<Size>{size}</Size><LastModified>{dates[written]}</LastModified>"
                lines.append(f"<Contents><Key>{path}</Key>{facts}</Contents>")
            self.figures["listed"] += sum("-span-" in path for path, _, _ in entries)
            if len(entries) == PAGE:
                lines.append(f"<NextContinuationToken>{entries[-1][0]}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(lines)}</ListBucketResult>"


async def main(made_up, is_slow):
    server = await asyncio.start_server(
        Server(made_up, is_slow).serve, "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends with the benchmark, however that ends.
    os._exit(0)


if __name__ == "__main__":
    *fields, is_slow = json.loads(sys.argv[1])
    asyncio.run(main(MadeUp(*fields), is_slow))
