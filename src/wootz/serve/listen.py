"""Runs the application under uvicorn, on a socket that is taken before the model loads."""

import ipaddress
import signal
import socket
from typing import Any, NamedTuple

import uvicorn
from fastapi import FastAPI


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
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )  # connections inherit it: a token is sent at once
        return listener


def url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if listener.family == socket.AF_INET6 else f"http://{host}:{port}/v1"


def server(app: FastAPI) -> uvicorn.Server:
    """It logs only faults: no request, and so no prompt or key."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", lifespan="on", server_header=False)
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the running requests have ended."""
    running = server(app)
    # uvicorn raises the signal again when it has stopped, which would make a clean end look like a kill.
    usual = signal.signal(signal.SIGTERM, running.handle_exit)
    try:
        running.run([listener])
    finally:
        signal.signal(signal.SIGTERM, usual)
