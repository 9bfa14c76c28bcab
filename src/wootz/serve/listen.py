"""Runs the application under uvicorn, on a socket that is taken before the model loads."""

import asyncio
import ipaddress
import signal
import socket
from types import FrameType
from typing import Any, NamedTuple

import uvicorn
from fastapi import FastAPI

from wootz.serve import limits


class Address(NamedTuple):
    family: socket.AddressFamily
    place: tuple[Any, ...]

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0])  # IPv4, where a name has both
        return cls(family, place)

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self.place[0]).is_loopback

    def listen(self) -> socket.socket:
        """Clients that come while the model loads wait for it."""
        listener = socket.create_server(self.place, family=self.family)
        # Connections inherit these. A token is sent at once, and a client that reads no more cannot hold up SIGTERM.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * limits.PATIENCE))
        return listener


def url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if listener.family == socket.AF_INET6 else f"http://{host}:{port}/v1"


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C hangs up on the clients. uvicorn would cancel their tasks, and print a traceback for each."""
        super().handle_exit(sig, frame)
        if self.force_exit:
            self.force_exit = False
            for connection in list(self.server_state.connections):
                asyncio.get_running_loop().call_soon_threadsafe(connection.transport.abort)


def server(app: FastAPI) -> uvicorn.Server:
    """It logs only its own faults: no request, and so no prompt or key."""
    # uvicorn's other parser, httptools, drops the body of a request that offers an upgrade, as Java's clients do.
    return _Server(uvicorn.Config(app, http="h11", ws="none", lifespan="on", log_level="error", server_header=False))


def run(app: FastAPI, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the running requests have ended."""
    running = server(app)
    # uvicorn raises the signal again when it has stopped, which would make a clean end look like a kill.
    usual = signal.signal(signal.SIGTERM, running.handle_exit)
    try:
        running.run([listener])
    finally:
        signal.signal(signal.SIGTERM, usual)
