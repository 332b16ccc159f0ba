"""Hosts and ports."""

import ipaddress
import socket
from urllib.parse import urlsplit

from kvrelay.errors import StartupError

LOOPBACK = "127.0.0.1"


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_on_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def bind(host: str, port: int) -> socket.socket:
    """Fails now if the port is taken. The caller listens once it can answer."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartupError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from error
    return listener
