"""What an engine needs of the network."""

from typing import Protocol

from torch import Tensor

from kvrelay.protocol.messages import Message, Pages, Peer


class Link(Protocol):
    """Neither call blocks. Pages keep their order, but other messages may pass them."""

    def send(self, peer: Peer, message: Message) -> None: ...

    def send_pages(self, peer: Peer, message: Pages, data: Tensor) -> None:
        """`data` is on the device, and may still be being written by the current stream."""
