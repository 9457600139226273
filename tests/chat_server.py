"""Runs the chat server in a thread on loopback, and talks plain HTTP to it."""

import contextlib
import http.client
import json
import socket
import threading
import time

from openai.types import ErrorObject

from unweight.serve.app import ChatServer
from unweight.serve.run import Server

KEY = "an example key"
CHAT = "/v1/chat/completions"


def ask(text):
    return [{"role": "user", "content": text}]


def send(
    port, body=None, path=CHAT, kind="application/json", authorization=f"Bearer {KEY}", host=None
):
    """A connection on which a POST was sent, or a GET if there is no body."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Content-Type": kind} | ({"Authorization": authorization} if authorization else {})
    headers |= {"Host": host} if host else {}
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers)
    return contextlib.closing(connection)


def fetch(*args, **kwargs):
    with send(*args, **kwargs) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def error_of(response, status):
    assert (response.status, response.headers["Content-Type"]) == (status, "application/json")
    error = json.loads(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(error, strict=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(text_model, send_buffer_bytes=None, access=(KEY,)):
    """Yields the server and its port."""
    server = Server(ChatServer(text_model, "smol", *access))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if send_buffer_bytes:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer_bytes)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield server, listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
