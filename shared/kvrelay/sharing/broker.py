"""The launcher's store of descriptors, and a worker's end of it. Neither needs torch or a GPU.

A request is one packet: a name, perhaps with a descriptor on offer. The answer carries the
descriptor that stands under that name, which is the first that was ever offered.
"""

import asyncio
import os
import secrets
import socket
import struct
import threading
from contextlib import suppress

MAX_NAME_BYTES = 1024
_FOR_GOOD, _ON_LOAN = b"G", b"L"
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class DescriptorBroker:
    def __init__(self) -> None:
        self.address = f"kvrelay-{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.address}")  # abstract, so that no file is left behind
        self._listener.listen(socket.SOMAXCONN)
        self._blocks: dict[bytes, int] = {}

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        worker, _ = self._listener.accept()
        packed = worker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(packed)[1] == os.geteuid():  # any user can reach such an address
            asyncio.get_running_loop().add_reader(worker, self._answer, worker, [])
        else:
            worker.close()

    def _answer(self, worker: socket.socket, loans: list[bytes]) -> None:
        with suppress(ConnectionError):
            request, offered, _, _ = socket.recv_fds(worker, 1 + MAX_NAME_BYTES, 1)
            if request:
                term, name = request[:1], request[1:]
                for descriptor in offered:
                    if self._blocks.setdefault(name, descriptor) != descriptor:
                        os.close(descriptor)
                    elif term == _ON_LOAN:
                        loans.append(name)
                socket.send_fds(
                    worker, [b"."], [self._blocks[name]] if name in self._blocks else []
                )
                return
        asyncio.get_running_loop().remove_reader(worker)
        worker.close()
        for name in loans:
            os.close(self._blocks.pop(name))


class BrokerClient:
    """Any thread may use it. The caller closes the descriptors that it gives and gets."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._is_connected = False  # connecting at first use lets its failure be handled there
        self._lock = threading.Lock()

    def find(self, name: str) -> int | None:
        return next(iter(self._ask(_FOR_GOOD, name, [])), None)

    def give(self, name: str, descriptor: int) -> None:
        """Has no effect if another worker was first."""
        self._offer(_FOR_GOOD, name, descriptor)

    def lend(self, name: str, descriptor: int) -> None:
        """The broker forgets it when this client is closed, or its process ends."""
        self._offer(_ON_LOAN, name, descriptor)

    def close(self) -> None:
        self._socket.close()

    def _offer(self, term: bytes, name: str, descriptor: int) -> None:
        if not (kept := self._ask(term, name, [descriptor])):
            raise OSError("the launcher did not keep a descriptor, and may be at its ulimit -n")
        os.close(*kept)

    def _ask(self, term: bytes, name: str, offered: list[int]) -> list[int]:
        with self._lock:
            if not self._is_connected:
                self._socket.connect(f"\0{self.address}")
                self._is_connected = True
            socket.send_fds(self._socket, [term + name.encode()], offered)
            return socket.recv_fds(self._socket, 1, 1)[1]
