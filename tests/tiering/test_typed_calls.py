"""Calls between processes that name a method, and keep its types."""

import operator
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
import pytest

from kvtier.tiering._runtime.rpc import Call, Handlers, RemoteError
from kvtier.tiering._runtime.typed_calls import Stub, handlers_of, served


class Pair(NamedTuple):
    low: int
    high: int


class Shifter:
    def __init__(self, by):
        self._by = by

    @served(7.0)
    def shift(self, pair: Pair) -> Pair | None:
        return Pair(pair.low + self._by, pair.high + self._by)

    def reset(self) -> None:
        self._by = 0


class Wire:
    """A connection that answers at once. Like a real one, it loses the types of tuples."""

    def __init__(self, service):
        self._handlers = Handlers()
        self._handlers.add(operator.call, **handlers_of(service))

    def call(self, method, *args):
        result = self._handlers.answer(Call(0, method, sent(args))).result()
        reply = Future()
        reply.set_result(sent(result))
        return reply


class DeadWire:
    def call(self, method, *args):
        return Future()


def sent(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def result_of(task):
    try:
        while True:
            next(task)
    except StopIteration as end:
        return end.value


def test_arguments_and_results_keep_their_types():
    stub = Stub(Shifter, [Wire(Shifter(1)), Wire(Shifter(10))])
    results = result_of(stub.ask(Shifter.shift, Pair(1, 2)))
    assert [pair.high for pair in results] == [3, 12]
    assert result_of(Stub(Shifter, []).ask(Shifter.shift, Pair(1, 2))) == []


def test_only_marked_methods_are_served():
    assert list(handlers_of(Shifter(1))) == ["shift"]
    stub = Stub(Shifter, [Wire(Shifter(1))])
    with pytest.raises(TypeError, match="does not serve"):
        stub.send(Shifter.reset)
    with pytest.raises(TypeError, match="does not serve"):
        stub.send(Shifter.shift, pair=Pair(1, 2))


def test_a_call_stalls_after_its_methods_time():
    task = Stub(Shifter, [DeadWire()]).ask_one(Shifter.shift, Pair(1, 2))
    assert next(task).seconds == 7.0
    with pytest.raises(RemoteError, match="shift has not returned in 7 s") as caught:
        next(task)
    assert caught.value.kind == "stalled"
