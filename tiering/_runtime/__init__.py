"""Threads, background tasks, calls between processes, and counters."""

from .messages import Load, LoadResult, Step, Weighing, WorkerInfo
from .receipts import Receipt
from .rpc import Address, Channel, Handlers, RemoteError, dial
from .runtime import Runtime
from .stats import Report, log
from .threads import ThreadPool
