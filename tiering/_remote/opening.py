"""What start-up, and `kvtier check`, find out about a bucket before it is used."""

import concurrent.futures
import os
from collections.abc import Sequence, Set
from contextlib import closing
from functools import partial
from typing import NamedTuple

from .._config.settings import SetupError
from .._runtime.threads import ThreadPool
from .bucket import Bucket, local_folder
from .collection import first_release, sizes
from .errors import BucketError
from .format import import_cipher
from .names import NO_KEY, Key, last_name
from .removal import fingerprint_folders
from .settings import RemoteSettings
from .trials import try_reads, try_writes

REQUEST_SECONDS = 3.0
# obstore counts as hung after this many times `REQUEST_SECONDS`. By then, a request and its one
# retry would have timed out.
_HUNG_FACTOR = 3
_obstore_users = set[int]()  # Process ids. After a fork, it has the parent's too.


class Opened(NamedTuple):
    key: Key
    warnings: list[str]
    outage: str | None = None  # Why the bucket could not be reached, if waiting may mend that.
    larger_size: int | None = None  # The bucket's size limit, if it exceeds `remote_size`.


def try_bucket(settings: RemoteSettings, fingerprint: str | None = None) -> Opened:
    """Test the encryption key, and each call that an engine will make to the bucket.

    An engine gives its `fingerprint`, and if it writes, then raises the bucket's size to its own.
    The call blocks for a few seconds at most, and raises `SetupError` for a problem that waiting
    would not mend.
    """
    url = settings.remote_url or ""
    setting = settings.remote_size or 0
    key = _read_key(settings)
    warnings = []
    if not key.secret:
        warnings.append(
            f"remote_url={url!r} has no remote_key_file, so whoever can read it can read users' KV,"
            " and whoever can write it can change answers"
        )
    size = 0
    try:
        bucket = Bucket(url, REQUEST_SECONDS, retries=1, may_make=True)
        key_names = set(map(last_name, _list_first(url, bucket, fingerprint or "")))
        try_reads(bucket)
        if settings.writes_remote:
            retention = try_writes(url, bucket)
            size = _size_limit(bucket, setting, joins=bool(fingerprint))
            # An engine, which gives a fingerprint, warns only if the server is certain to keep
            # deleted objects. A user could do nothing to silence the other warnings.
            if retention.warning and (retention.is_certain or not fingerprint):
                warnings.append(f"purges and max_age_s may fail in {url!r}: {retention.warning}")
    except BucketError as error:
        if not error.is_refusal:
            return Opened(key, warnings, outage=str(error))
        raise SetupError(
            f"kvtier: remote_url={url!r} cannot be used: {error}. Check the address, and the"
            " provider's credentials in the environment"
        ) from None
    if fingerprint and key_names and key.name not in key_names:
        warnings.append(
            f"this model's objects in {url!r} were written with {_their_key(key, key_names)}, so"
            " none of them can hit: give all engines the same remote_key_file"
        )
    if size <= setting:
        return Opened(key, warnings)
    warnings.append(sizes.explain_difference(url, setting, size))
    return Opened(key, warnings, larger_size=size)


def _read_key(settings: RemoteSettings) -> Key:
    key = Key.read(settings.remote_key_file)
    try:
        import_cipher(key)
    except ImportError:
        message = "kvtier: remote_key_file needs cryptography: add kvtier's extra `remote`"
        raise SetupError(message) from None
    return key


def _list_first(url: str, bucket: Bucket, parent: str) -> Sequence[str]:
    """List the parent's folders, as the request that shows whether obstore works here at all.

    obstore's threads do not survive a fork, and without them not even its timeouts fire. A request
    after a fork can also crash the parent process, whose event queue it shares. So no request is
    made if kvtier used obstore before the fork. If other code did, the request runs into a
    deadline. Both cases raise `SetupError`.
    """
    if local_folder(url):
        return bucket.folders(parent)
    _obstore_users.add(os.getpid())
    if len(_obstore_users) == 1:
        with closing(ThreadPool("open", 1)) as thread:
            listed = thread.submit(partial(bucket.folders, parent))
        concurrent.futures.wait([listed], _HUNG_FACTOR * REQUEST_SECONDS)
        if listed.done():
            return listed.result()
    raise SetupError(
        f"kvtier: remote_url={url!r} cannot be used, because obstore hangs in a process that was"
        " forked after its parent had used it: set VLLM_WORKER_MULTIPROC_METHOD=spawn, and start"
        ' your own processes with multiprocessing\'s "spawn"'
    )


def _size_limit(bucket: Bucket, setting: int, joins: bool) -> int:
    """The bucket's size limit, or 0 if that is not known.

    An engine that `joins` also raises that limit to its own `setting`.
    """
    known = sizes.read_size(bucket)
    if known is None and fingerprint_folders(bucket):
        # The collector records the first size, since that takes a listing of the whole bucket.
        return first_release.largest_marked_size(bucket)
    if joins:
        return sizes.grow(bucket, known, setting)
    return known.size if known else 0


def _their_key(ours: Key, their_names: Set[str]) -> str:
    """How the keys of a model's stored objects differ from this engine's, in words."""
    if their_names == {NO_KEY}:
        return "no key"
    return "another key" if ours.secret else "a key"
