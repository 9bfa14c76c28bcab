"""Decides from its headers alone whether a request may reach the server."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from wootz.serve.errors import ApiError

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")


class Guard:
    """Keeps out web pages, and clients without the key.

    A browser lets any page post to any address, but names the page in `Origin`. A page can also point its own name
    at the server's address, and then that name is in `Host`.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, is_local: bool) -> None:
        self._app, self._is_local = app, is_local
        self._digest = None if api_key is None else _digest(api_key.encode(errors="surrogateescape"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if self._is_local and not _is_loopback(host):
            return ApiError(403, "this server takes only localhost or a loopback address as Host")
        is_open = self._is_local or self._digest is None
        own = f"http://{host}" if _is_loopback(host) else None
        if is_open and any(origin.lower() != own for origin in headers.getlist("origin")):
            return ApiError(403, "this server takes no request from a web page, and this one has a foreign Origin")
        if self._digest is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.encode("latin-1")), self._digest):
                message = "this server needs its API key, as 'Authorization: Bearer KEY'"
                return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return None


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not tell the key's either."""
    return hashlib.sha256(key.strip()).digest()


def _is_loopback(host: str) -> bool:
    if not (parts := _HOST.fullmatch(host)):
        return False
    try:
        return parts["name"] == "localhost" or ipaddress.ip_address(parts["ipv6"] or parts["name"]).is_loopback
    except ValueError:
        return False
