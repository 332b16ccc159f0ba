import asyncio
import pickle
import socket
import time
from urllib.parse import urlsplit

import pytest
import zmq
from zmq.utils.monitor import parse_monitor_message

from kvrelay.net.auth import Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import VERSION, Cancel, PeerGone, encode
from tests.support.directory import eventually


@pytest.fixture
async def make():
    boards = []

    def make():
        inbox = asyncio.Queue()
        boards.append(SocketManager(lambda *parcel: inbox.put_nowait(parcel)))
        return boards[-1], lambda: asyncio.wait_for(inbox.get(), 30)

    yield make
    for board in boards:
        board.close()


async def test_all_that_was_sent_arrives_in_order_before_the_end_is_reported(make):
    (listener, at_listener), (dialler, at_dialler) = make(), make()
    endpoint = listener.listen("127.0.0.1")
    dialler.send(endpoint, Cancel(0), memoryview(b"payload"))
    caller, message, payload = await at_listener()
    assert (message, bytes(payload)) == (Cancel(0), b"payload")

    for id in range(3000):
        listener.send(caller, Cancel(id))
    listener.close()
    received = [(await at_dialler())[:2] for _ in range(3001)]
    assert received == [(endpoint, each) for each in (*map(Cancel, range(3000)), PeerGone())]


async def test_a_peer_that_is_not_there_is_reported(make):
    (listener, at_listener), (dialler, at_dialler) = make(), make()
    endpoint = listener.listen("127.0.0.1")
    listener.send(b"nobody", Cancel(0))
    assert await at_listener() == (b"nobody", PeerGone(), None)

    listener.close()
    dialler.send(endpoint, Cancel(0))
    assert await at_dialler() == (endpoint, PeerGone(), None)


async def test_junk_is_dropped_and_the_next_message_arrives(make):
    listener, at_listener = make()
    good = encode(Cancel(7))
    junk = [b"", pickle.dumps(Cancel(1)), VERSION + b"\xc1", good[:-1], good.replace(b"/1", b"/0")]
    with zmq.Context() as context, context.socket(zmq.DEALER) as caller:
        caller.connect(listener.listen("127.0.0.1"))
        for frame in (*junk, good):
            caller.send(frame)
        assert (await at_listener())[1] == Cancel(7)


async def test_a_message_that_arrives_as_a_stranger_leaves_is_not_missed(make, monkeypatch):
    (listener, at_listener), (dialler, _) = make(), make()

    def parse_slowly(event):
        dialler.send(endpoint, Cancel(1))
        time.sleep(0.2)
        return parse_monitor_message(event)

    monkeypatch.setattr("kvrelay.net.sockets.parse_monitor_message", parse_slowly)
    dialler.send(endpoint := listener.listen("127.0.0.1"), Cancel(0))
    await at_listener()
    await asyncio.sleep(0.05)  # until the listener waits for more
    socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)).close()
    assert (await at_listener())[1] == Cancel(1)


async def test_only_a_refused_handshake_is_warned_of(caplog):
    listener = SocketManager(lambda *_: None, Credentials(b"secret"))
    stranger = SocketManager(lambda *_: None, Credentials(b"guess"))
    endpoint = listener.listen("127.0.0.1")
    socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)).close()
    await eventually(lambda: listener.dropped["connection"])
    assert not caplog.text
    stranger.send(endpoint, Cancel(0))
    await eventually(lambda: "no secret" in caplog.text)
    for each in (listener, stranger):
        each.close()
