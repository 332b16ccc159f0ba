"""The cluster secret, and the three things that are derived from it.

- A password for ZeroMQ's PLAIN handshake. It keeps strangers out, but not one who can read the
  network.
- With encryption, a CURVE key pair in its place. Every service has the same pair, so each end
  proves that it knows the secret.
- A key that signs leases, so that nobody who can only write to Redis is dialled, and sent prompts
  or the password.
"""

import hmac
from collections.abc import Coroutine
from typing import Any

import zmq
import zmq.asyncio
from msgspec import Struct
from zmq.utils import z85

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ asks who may connect; see its RFC 27
_USERNAME = b"kvrelay"


class Credentials(Struct, frozen=True):
    secret: bytes = b""  # empty: anyone may connect
    is_encrypted: bool = False

    def __repr__(self) -> str:
        return "Credentials(...)"

    def sign(self, data: bytes) -> bytes:
        """Signatures are equal only between services whose handshakes would succeed."""
        return hmac.digest(self._derive(f"lease, encrypted: {self.is_encrypted}"), data, "sha256")

    def require_on(self, listener: zmq.Socket[Any]) -> None:
        listener.zap_domain = _USERNAME
        if self.is_encrypted:
            listener.curve_secretkey = self._curve_secret()
            listener.curve_server = True
        else:
            listener.plain_server = True

    def present_on(self, dialler: zmq.Socket[Any]) -> None:
        if self.is_encrypted:
            dialler.curve_secretkey = self._curve_secret()
            dialler.curve_publickey = dialler.curve_serverkey = self._curve_public()
        else:
            dialler.plain_username, dialler.plain_password = _USERNAME, self._password()

    def proof(self) -> bytes:
        """The last frame of ZeroMQ's question about a peer that knows the secret."""
        return bytes(z85.decode(self._curve_public())) if self.is_encrypted else self._password()

    def _password(self) -> bytes:
        return self._derive("password").hex().encode()

    def _curve_secret(self) -> bytes:
        return bytes(z85.encode(self._derive("curve")))

    def _curve_public(self) -> bytes:
        return zmq.curve_public(self._curve_secret())

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, purpose.encode(), "sha256")


NO_SECRET = Credentials()


def answer_handshakes(
    context: zmq.asyncio.Context, credentials: Credentials
) -> Coroutine[None, None, None]:
    """Binds at once: until something listens there, ZeroMQ would let every peer in."""
    handler = context.socket(zmq.REP)
    handler.bind(_ZAP_ENDPOINT)
    expected = credentials.proof()

    async def answer() -> None:
        while True:
            version, question, *_, proof = await handler.recv_multipart()
            status = b"200" if hmac.compare_digest(proof, expected) else b"400"
            await handler.send_multipart([version, question, status, b"", b"", b""])

    return answer()
