"""Decides which requests get in: checks the host and key, reads the body, and bounds the queue."""

import asyncio
import hashlib
import hmac
import ipaddress
import os
import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unweight.serve.replies import ApiError, shutting_down

# The one that is being answered, and those that wait.
MAX_REQUESTS = 16
RETRY_SECONDS = 5
MAX_BODY_BYTES = 4 << 20
# For all the bodies that are still arriving.
MAX_UPLOAD_BYTES = 16 * MAX_BODY_BYTES
# How long a client may neither send the rest of its body nor take more of its reply.
STALL_SECONDS = 20
# The key under which the routes find a POST's body in their scope.
BODY = "unweight.body"


class Admission:
    """ASGI middleware around the routes.

    A request takes its place in the queue only once its body is whole, so slow senders hold none.
    `loopback_name` is the name that the server was bound by, or None if that is not on loopback.
    """

    _app: ASGIApp

    def __init__(self, api_key: str | None, loopback_name: str | None) -> None:
        self._loopback_name = loopback_name
        self._key_digest = None if api_key is None else _digest(os.fsencode(api_key))
        self._requests = 0
        self._uploads: dict[asyncio.Timeout, bytearray] = {}  # The oldest is first.
        self._is_closed = False

    def around(self, app: ASGIApp) -> ASGIApp:
        """This middleware, put before `app`."""
        self._app = app
        return self

    def close(self) -> None:
        """Refuse the requests that are still arriving, and all later ones."""
        self._is_closed = True
        for deadline in list(self._uploads):
            self._drop(deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_health = scope["path"] == "/health"
        asks = scope["method"] == "POST" and not is_health
        try:
            self._check_host(scope)
            if not is_health:
                self._check_key(scope)
            if asks:
                scope[BODY] = await self._read_body(receive)
                self._check_room()
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send)
        self._requests += asks
        try:
            await self._respond(scope, receive, send)
        finally:
            self._requests -= asks

    def _check_host(self, scope: Scope) -> None:
        """A web page can point its own name at loopback, and only that name gives it away."""
        if self._key_digest is not None or self._loopback_name is None:
            return
        for host in (value for header, value in scope["headers"] if header == b"host"):
            name = re.sub(r":\d*$", "", host.decode("latin-1")).strip("[]").lower()
            if not (name == self._loopback_name.lower() or _names_loopback(name)):
                raise ApiError(
                    403,
                    "with no API key, this server answers only to localhost and loopback "
                    "addresses; to reach it by another name, start it with UNWEIGHT_API_KEY set",
                    code="invalid_host",
                )

    def _check_key(self, scope: Scope) -> None:
        if self._key_digest is None:
            return
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests are of one length, so the time taken tells nothing of the key's either.
        is_equal = hmac.compare_digest(_digest(key.strip()), self._key_digest)
        if not (is_equal and scheme.lower() == b"bearer"):
            raise ApiError(
                401,
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_room(self) -> None:
        if self._requests >= MAX_REQUESTS:
            raise ApiError(
                503,
                f"the queue is full, with {MAX_REQUESTS} requests; try again shortly",
                headers={"Retry-After": str(RETRY_SECONDS)},
            )

    async def _read_body(self, receive: Receive) -> bytearray:
        body = bytearray()
        try:
            async with asyncio.timeout(None) as deadline:
                self._uploads[deadline] = body
                while deadline in self._uploads and not self._is_closed:
                    _reschedule(deadline, STALL_SECONDS)
                    message = await receive()
                    if message["type"] != "http.request":
                        raise ApiError(400, "the client left")
                    body += message.get("body", b"")
                    if len(body) > MAX_BODY_BYTES:
                        raise ApiError(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
                    if not message.get("more_body"):
                        return body
                    while sum(map(len, self._uploads.values())) > MAX_UPLOAD_BYTES:
                        self._drop(next(iter(self._uploads)))
        except TimeoutError:
            pass
        finally:
            self._uploads.pop(deadline, None)
        if self._is_closed:
            raise shutting_down()
        raise ApiError(408, "the body did not arrive in time", headers={"Connection": "close"})

    def _drop(self, upload: asyncio.Timeout) -> None:
        del self._uploads[upload]
        _reschedule(upload, 0)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the routes, and give up on a client that has stopped reading."""

        async def send_in_time(message: Message) -> None:
            _reschedule(deadline, STALL_SECONDS)
            await send(message)
            _reschedule(deadline, None)

        try:
            async with asyncio.timeout(None) as deadline:
                await self._app(scope, receive, send_in_time)
        except TimeoutError:
            if not deadline.expired():
                raise
        except asyncio.CancelledError:  # uvicorn's own end for such a client, at shutdown.
            if not self._is_closed:
                raise


def _names_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.removesuffix(".").rpartition(".")[2] == "localhost"


def _reschedule(deadline: asyncio.Timeout, seconds: float | None) -> None:
    if not deadline.expired():
        now = asyncio.get_running_loop().time()
        deadline.reschedule(None if seconds is None else now + seconds)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
