"""A read-only S3 server on loopback, behind a link of a set speed and delay.

It sends with `sendfile`, so that it takes little processor time from the clients that are timed.
"""

import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

SLICE_BYTES = 256 << 10
# A sender that wakes this late has still lost nothing, as a real link has a queue before it.
QUEUE_SECONDS = 0.005

_processes = multiprocessing.get_context("spawn")


class Link:
    """The settings and the counts that the server shares with the benchmark."""

    def __init__(self, delay_seconds: float) -> None:
        self.delay_seconds = delay_seconds
        self.bytes_per_second = _processes.Value("d")
        self.requests = _processes.Value("q")
        self.sent_bytes = _processes.Value("q")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root: Path, link: Link) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.link = root, link
        self._lock, self._free_at = threading.Lock(), 0.0

    def wait_for_turn(self, size: int) -> None:
        """All connections share the link, a slice at a time."""
        with self._lock:
            start = max(self._free_at, time.perf_counter() - QUEUE_SECONDS)
            end = self._free_at = start + size / self.link.bytes_per_second.value
            self.link.sent_bytes.value += size
        time.sleep(max(0, end - time.perf_counter()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: _Server

    def handle(self) -> None:
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        with self.server.link.requests.get_lock():
            self.server.link.requests.value += 1
        time.sleep(self.server.link.delay_seconds)
        url = urlsplit(self.path)
        path, query = self.server.root / unquote(url.path).lstrip("/"), parse_qs(url.query)
        if "list-type" in query:
            body = _listing(path, query.get("prefix", [""])[0])
            self._send_head(200, len(body))
            self.wfile.write(body)
        elif path.is_file() and ".." not in path.parts:
            self._send_file(path)
        else:
            self._send_head(404, 0)

    do_HEAD = do_GET

    def _send_file(self, path: Path) -> None:
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or size) + 1, size)
        if "Range" in self.headers:
            self._send_head(206, end - start, {"Content-Range": f"bytes {start}-{end - 1}/{size}"})
        else:
            self._send_head(200, size)
        with path.open("rb") as file:
            for offset in range(start, end, SLICE_BYTES) if self.command == "GET" else ():
                self.server.wait_for_turn(count := min(SLICE_BYTES, end - offset))
                self.connection.sendfile(file, offset, count)

    def _send_head(self, status: int, size: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(size), "ETag": '"0"', **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


def _listing(bucket: Path, prefix: str) -> bytes:
    """Every object under a prefix. The folders that are served hold no others."""
    keys = {p.relative_to(bucket).as_posix(): p for p in bucket.rglob("*") if p.is_file()}
    objects = "".join(
        f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size></Contents>"
        for key, path in sorted(keys.items())
        if key.startswith(prefix)
    )
    return (
        f"<ListBucketResult><IsTruncated>false</IsTruncated>{objects}</ListBucketResult>".encode()
    )


def _serve(root: Path, link: Link, parent: Connection) -> None:
    server = _Server(root, link)
    parent.send(server.server_port)
    server.serve_forever()


@contextmanager
def serving(root: Path, link: Link) -> Iterator[None]:
    """Serve each folder in `root` as a bucket, and point this process's S3 clients there alone."""
    ours, theirs = _processes.Pipe()
    server = _processes.Process(target=_serve, args=(root, link, theirs), daemon=True)
    server.start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{ours.recv()}",
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    try:
        yield
    finally:
        server.terminate()
        server.join()
