"""Mirror engines' caches with kvtier's client library.

python examples/subscribe.py ipc:///run/kv/events [MORE...]
python examples/subscribe.py tcp://10.0.0.5:5557 [MORE...] --key-file events.key
"""

import argparse

from kvtier.events import Fault, PrefixIndex, Subscriber

parser = argparse.ArgumentParser()
parser.add_argument("endpoints", nargs="+", help="each engine's events_endpoint")
parser.add_argument("--key-file", help="the engines' events_key_file")
options = parser.parse_args()

index = PrefixIndex()
with Subscriber(options.endpoints, key_file=options.key_file) as subscriber:
    for message in subscriber:
        if isinstance(message.event, Fault):
            print(message.engine, message.event.detail, flush=True)
        index.apply(message)
        # A router would call index.match(tokens) whenever a request arrives.
        kind = type(message.event).__name__
        print(message.engine, kind, index.blocks(message.engine), flush=True)
