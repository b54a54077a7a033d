"""The main program of a process that `Runtime.start_process` has started."""

import os
import pkgutil
import socket
import sys

from .rpc import Channel, Handlers
from .runtime import Runtime


def main(function: str, *arguments: str) -> None:
    handlers = Handlers()
    pkgutil.resolve_name(function)(Runtime(), handlers, *arguments)
    Channel(socket.socket(fileno=sys.stdin.fileno()), handlers).closed.result()
    os._exit(0)  # No call that is stuck may keep the process alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
