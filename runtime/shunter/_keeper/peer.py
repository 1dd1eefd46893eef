"""Requests from one keeper to another, signed with the job's key and marked with the sender's generation.

After an upgrade a job has keepers of two releases. So keys and operations are only ever added: an unknown key is passed
over, and an unknown operation is answered with an error.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import socket
import threading
import time
from collections.abc import Iterator

from shunter._keeper.errors import PeerError, checked
from shunter._local import Channel, Json
from shunter.protocol import split_address

# A peer that sends nothing for this long has stalled. One that is busy on our behalf says so more often than that.
STALL_SECONDS = 20.0
_CONNECT_SECONDS = 3.0
MAX_REQUEST_BYTES = 16 * 1024
MAX_UNKNOWN_CALLERS = 512


def signature(key: str, body: str) -> str:
    return hmac.new(key.encode(), body.encode(), "sha256").hexdigest()


def opened(envelope: Json, key: str, generation: int) -> Json:
    """The request in an envelope, if it comes from this job and from no older generation."""
    body, signed = str(envelope.get("body")), str(envelope.get("signature"))
    if not key or not (body + signed).isascii() or not hmac.compare_digest(signature(key, body), signed):
        raise PeerError("the request is not from this job")
    request: Json = json.loads(body)
    if request["generation"] < generation:
        raise PeerError(f"generation {request['generation']} is over")
    return request


class Door:
    """Reads requests from callers who have proved nothing yet, at a bounded cost in memory, threads and time."""

    def __init__(self) -> None:
        self._waiting: dict[socket.socket, None] = {}
        self._lock = threading.Lock()

    def envelope(self, connection: socket.socket) -> Json:
        """A keeper sends its request at once, so with too many callers the one that has waited longest must go."""
        with self._lock:
            self._waiting[connection] = None
            if len(self._waiting) > MAX_UNKNOWN_CALLERS:
                del self._waiting[oldest := next(iter(self._waiting))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        try:
            return _envelope(connection)
        finally:
            with self._lock:
                self._waiting.pop(connection, None)


def _envelope(connection: socket.socket) -> Json:
    line, deadline = b"", time.monotonic() + STALL_SECONDS
    connection.settimeout(STALL_SECONDS)
    while not line.endswith(b"\n"):
        if len(line) == MAX_REQUEST_BYTES:
            raise PeerError(f"a request may have at most {MAX_REQUEST_BYTES} bytes")
        if time.monotonic() > deadline or not (part := connection.recv(MAX_REQUEST_BYTES - len(line))):
            raise ConnectionError("the caller sent no request")
        line += part
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(envelope := json.loads(line), dict):
            return envelope
    raise PeerError("the request is not from this job")


class Peers:
    """Makes the requests, and can cut all of them short when a generation ends."""

    def __init__(self) -> None:
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def ask(self, address: str, key: str, request: Json) -> Iterator[tuple[Json, Channel]]:
        """The answer, and the channel on which any bytes follow it."""
        body = json.dumps(request)
        try:
            connection = socket.create_connection(split_address(address), _CONNECT_SECONDS)
        except OSError as error:
            raise PeerError(f"cannot reach the peer at {address}: {error}") from None
        channel = Channel(connection)
        with self._lock:
            self._open.add(connection)
        try:
            connection.settimeout(STALL_SECONDS)
            channel.send({"body": body, "signature": signature(key, body)})
            while (answer := channel.receive()).get("busy"):
                pass
            yield checked(answer), channel
        except OSError as error:
            raise PeerError(f"lost the peer at {address}: {error}") from None
        finally:
            with self._lock:
                self._open.discard(connection)
            channel.close()

    def interrupt(self) -> None:
        with self._lock:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
