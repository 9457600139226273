"""Binds the port, and serves on it until the process is interrupted."""

import contextlib
import ipaddress
import logging
import socket
import time
from typing import Any

import uvicorn

from unweight.errors import UnweightError
from unweight.integrations.transformers.text.generation import TextModel
from unweight.serve import admission
from unweight.serve.app import ChatServer

logger = logging.getLogger(__name__)


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    """A listening socket. It warns if other machines could use it with no key."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise UnweightError(f"{host}:{port}: {cause}; choose another --host or --port") from None
    if not (has_key or _is_on_loopback(listener)):
        logger.warning(
            f"{listener.getsockname()[0]}: anyone who can reach this address can use the model; "
            "set --api-key or UNWEIGHT_API_KEY"
        )
    return listener


def _is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def base_url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"


class Server(uvicorn.Server):
    """uvicorn's server. It also drops stalled connections, and at shutdown ends open requests."""

    def __init__(self, chat_server: ChatServer) -> None:
        options: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none"}
        super().__init__(uvicorn.Config(chat_server.app, timeout_graceful_shutdown=2, **options))
        self._chat_server = chat_server
        self._idle_since: dict[tuple[Any, Any], float] = {}  # By connection and latest request.

    async def on_tick(self, counter: int) -> bool:
        # uvicorn would wait for a request's headers for ever, and descriptors would run out.
        now, idle_since = time.monotonic(), {}
        connection: Any
        for connection in self.server_state.connections:
            request = connection.cycle
            if request is None or request.response_complete or connection.transport.is_closing():
                key = connection, request
                idle_since[key] = self._idle_since.get(key, now)
                if now - idle_since[key] > admission.STALL_SECONDS:
                    connection.transport.abort()
        self._idle_since = idle_since
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._chat_server.close()
        await super().shutdown(sockets)


def run_server(
    listener: socket.socket, model: TextModel, name: str, api_key: str | None, host: str
) -> None:
    """Serve until interrupted. `host` is the name that `listener` was bound by."""
    loopback_name = host if _is_on_loopback(listener) else None
    with contextlib.suppress(KeyboardInterrupt):
        Server(ChatServer(model, name, api_key, loopback_name)).run([listener])
