"""A ZeroMQ socket on the event loop, whose messages go to a callback.

pyzmq's own asyncio sockets make a future for each call, and cost several times as much.
"""

import asyncio
from collections.abc import Callable, Sequence

import zmq

READ_BURST = 8  # messages in one turn of the loop, so that a backlog of steps can be sent as one

# As plain numbers, since arithmetic on pyzmq's enums takes longer than sending does.
_LAST, _MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)


class Connection:
    """ZeroMQ's descriptor signals only a change, and any call on the socket may use the signal up.

    So each such call is followed by a look at the socket itself.
    """

    def __init__(self, socket: zmq.SyncSocket, deliver: Callable[[list[zmq.Frame]], None]) -> None:
        self.socket, self._deliver = socket, deliver
        self._loop = asyncio.get_running_loop()
        self._is_look_due = False
        self._loop.add_reader(socket.fileno(), self._read)
        self._look_soon()

    def send(self, frames: Sequence[bytes | memoryview]) -> None:
        """Never blocks, and does not copy large frames."""
        self._look_soon()
        for frame in frames[:-1]:
            self.socket.send(frame, _MORE, copy=False)
        self.socket.send(frames[-1], _LAST, copy=False)

    async def drain(self) -> None:
        """Waits until all that has arrived has been delivered."""
        while self._has_message():
            self._look_soon()
            await asyncio.sleep(0)

    def close(self, linger_ms: int = 0) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
            self.socket.disable_monitor()
            self.socket.close(linger_ms)

    def _look_soon(self) -> None:
        if not self._is_look_due:
            self._is_look_due = True
            self._loop.call_soon(self._look)

    def _look(self) -> None:
        self._is_look_due = False
        self._read()

    def _read(self) -> None:
        for _ in range(READ_BURST):
            if not self._has_message():
                return
            frames = [self.socket.recv(_LAST, copy=False)]
            while frames[-1].more:
                frames.append(self.socket.recv(_LAST, copy=False))
            self._deliver(frames)
        self._look_soon()

    def _has_message(self) -> bool:
        return not self.socket.closed and bool(int(self.socket.get(zmq.EVENTS)) & _READABLE)
