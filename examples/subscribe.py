"""Mirror engines' caches with kvtier's client library.

python examples/subscribe.py tcp://127.0.0.1:5557 [MORE...]
"""

import sys

from kvtier.events import PrefixIndex, Subscriber

index = PrefixIndex()
with Subscriber(sys.argv[1:] or "tcp://127.0.0.1:5557") as subscriber:
    for message in subscriber:
        index.apply(message)
        # A router would call index.match(tokens) whenever a request arrives.
        kind = type(message.event).__name__
        print(message.engine, kind, index.blocks(message.engine), flush=True)
