"""Clients that stall, and requests that are open at shutdown."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest
from chat_server import CHAT, KEY, ask, error_of, fetch, send, serving, wait_until

from unweight import system
from unweight.integrations.transformers.text.load import load_text_model
from unweight.serve import admission

from chat_models import save_chat_model

BRIEF = {"messages": ask("Hi"), "max_tokens": 1}
ENDLESS = {"messages": ask("Hi")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 20)


@pytest.fixture(scope="module")
def text_model(folder):
    return load_text_model(folder)


@pytest.fixture
def upload():
    """Starts a POST whose body is `length` bytes long, and sends only `start`."""
    with contextlib.ExitStack() as clients:

        def begin(port, start=b"{", length=5000):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            head = (
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
            )
            client.sendall(head.encode() + start)
            return client

        yield begin


def reply_to(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        response.text = response.read().decode()
    return response


def test_stalled_uploads_hold_no_place_in_the_queue(text_model, upload):
    body = json.dumps(BRIEF).encode()
    with serving(text_model) as (_, port):
        stalled = [upload(port, body[:1], len(body)) for _ in range(3 * admission.MAX_REQUESTS)]
        assert fetch(port, BRIEF).status == 200
        stalled[0].sendall(body[1:])
        assert reply_to(stalled[0]).status == 200


def test_a_stalled_upload_is_ended(text_model, upload, monkeypatch):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.05)
    with serving(text_model) as (_, port):
        client = upload(port)
        assert "did not arrive in time" in error_of(reply_to(client), 408).message
        assert client.recv(1) == b""


@pytest.mark.parametrize("start", [b"", b"POST /v1/chat"])
def test_a_client_that_stalls_in_its_headers_is_dropped(text_model, monkeypatch, start):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.3)
    with (
        serving(text_model) as (server, port),
        socket.create_connection(("127.0.0.1", port), 60) as client,
    ):
        client.sendall(start)
        with contextlib.suppress(ConnectionResetError):
            while client.recv(4096):
                pass
        wait_until(lambda: not server.server_state.connections)


def test_the_oldest_upload_makes_room_in_memory(text_model, upload, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UPLOAD_BYTES", 1500)
    monkeypatch.setattr(admission, "STALL_SECONDS", 1000)
    body = json.dumps(BRIEF).encode().rjust(1001)
    with serving(text_model) as (_, port):
        oldest = upload(port, body[:-1], len(body))
        assert fetch(port, BRIEF).status == 200
        newest = upload(port, body[:-1], len(body))
        assert reply_to(oldest).status == 408
        newest.sendall(body[-1:])
        assert reply_to(newest).status == 200


@contextlib.contextmanager
def never_reading(text_model, upload, monkeypatch):
    """A server with a stream whose client reads nothing. Yields the port."""
    has_begun, was_cancelled, generate = threading.Event(), threading.Event(), text_model.generate

    def flood(prompt, limit, write, sampling, stops, is_cancelled):
        if not limit:
            for _ in range(20):
                write("x" * 100_000)
            has_begun.set()
            wait_until(is_cancelled)
            was_cancelled.set()
        return generate(prompt, 1, write)

    monkeypatch.setattr(text_model, "generate", flood)
    body = json.dumps(ENDLESS | {"stream": True}).encode()
    with serving(text_model, send_buffer_bytes=4096) as (_, port):
        upload(port, body, len(body))
        assert has_begun.wait(60)
        yield port
    assert was_cancelled.wait(60)


def test_a_client_that_stops_reading_loses_its_place(text_model, upload, monkeypatch, capfd):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(admission, "MAX_REQUESTS", 1)
    with never_reading(text_model, upload, monkeypatch) as port:
        wait_until(lambda: fetch(port, BRIEF).status == 200)
    assert "Traceback" not in capfd.readouterr().err


def test_a_client_that_stops_reading_does_not_spoil_a_shutdown(
    text_model, upload, monkeypatch, capfd
):
    with never_reading(text_model, upload, monkeypatch) as port:
        assert fetch(port, path="/health").status == 200
    assert "Traceback" not in capfd.readouterr().err


def check_shutdown(port, upload, stop):
    """Each kind of open request ends with an error: running, waiting, and still arriving."""
    with contextlib.ExitStack() as clients:
        whole = clients.enter_context(send(port, ENDLESS))
        stalled = upload(port)
        streams = [
            clients.enter_context(send(port, ENDLESS | {"stream": True})).getresponse()
            for _ in range(2)
        ]
        stop()
        for stream in streams:
            *_, error, end = re.findall(r"data: (.*)\n\n", stream.read().decode())
            assert json.loads(error)["error"]["message"] == "the server is shutting down"
            assert end == "[DONE]"
        assert whole.getresponse().status == reply_to(stalled).status == 503


def test_a_shutdown_ends_each_open_request_with_an_error(text_model, upload, capfd):
    with serving(text_model) as (server, port):
        check_shutdown(port, upload, lambda: server.handle_exit(signal.SIGTERM, None))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.skipif(system.IS_WINDOWS, reason="Windows kills a process in place of SIGTERM")
def test_sigterm_is_such_a_shutdown(folder, upload):
    command = [sys.executable, "-m", "unweight", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"127.0.0.1:(\d+)", server.stderr.readline())[1])
            check_shutdown(port, upload, server.terminate)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
