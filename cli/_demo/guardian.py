"""Runs a server for as long as the demo lives: `python guardian.py FOLDER COMMAND...`.

The demo holds the other end of standard input, which closes however the demo ends. A signal on
the parent's death would reach only one of vLLM's processes, and would leave the folder behind.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

_POLL_SECONDS = 0.1


def main(folder: str, *command: str) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    demo_died = False
    try:
        while server.poll() is None:
            readable, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
            if readable:
                # A demo that stops the server on purpose writes a word before it closes the pipe.
                demo_died = not sys.stdin.read()
                break
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    if demo_died:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
