"""Binds the port, and serves on it until the process is interrupted."""

import contextlib
import ipaddress
import logging
import socket

import uvicorn

from unweight.errors import UnweightError
from unweight.integrations.transformers.text.generation import TextModel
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
    address = listener.getsockname()[0]
    if not (has_key or ipaddress.ip_address(address).is_loopback):
        logger.warning(
            f"{address}: anyone who can reach this address can use the model; "
            "set --api-key or UNWEIGHT_API_KEY"
        )
    return listener


def base_url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"


class Server(uvicorn.Server):
    """uvicorn's server, which at shutdown first ends the open requests, each with an error."""

    def __init__(self, chat_server: ChatServer) -> None:
        config = uvicorn.Config(
            chat_server.app, log_level="warning", lifespan="off", timeout_graceful_shutdown=2
        )
        super().__init__(config)
        self._chat_server = chat_server

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._chat_server.close()
        await super().shutdown(sockets)


def run_server(listener: socket.socket, model: TextModel, name: str, api_key: str | None) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        Server(ChatServer(model, name, api_key)).run([listener])
