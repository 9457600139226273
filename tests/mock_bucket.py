"""moto's S3 server on loopback, behind a front that can cut, stall or refuse a reply.

Under /web/ it serves the same objects to a client that has no keys, as a web server would.
"""

import itertools
import logging
import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

BUCKET = "models"


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict
    sent_bytes: int = 0


class MockBucket:
    def __init__(self):
        from moto.server import create_backend_app
        from s3fs import S3FileSystem
        from werkzeug.serving import make_server

        S3FileSystem.clear_instance_cache()  # A client keeps the endpoint that it first had.
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.url, self.web = f"s3://{BUCKET}", f"{self.endpoint}/web/{BUCKET}"
        self.requests, self._faults, self._released = [], [], threading.Event()
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()

    @contextmanager
    def in_use(self):
        """An empty bucket, and an environment in which no S3 client can reach anything else."""
        import s3fs
        from moto.s3.models import s3_backends

        kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
        ours = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # s3fs has retries of its own above these.
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.requests, self._faults, self._released = [], [], threading.Event()
        self._backend = s3_backends["123456789012"]["aws"]
        self._backend.reset()
        self._backend.create_bucket(BUCKET, "us-east-1")
        with (
            mock.patch.dict(os.environ, kept | ours, clear=True),
            mock.patch.dict("fsspec.config.conf", clear=True),
            mock.patch.object(s3fs.S3FileSystem, "retries", 3),
            mock.patch("unweight.files.client.WEB_FIRST_WAIT_SECONDS", 0.001),
        ):
            try:
                yield self
            finally:
                self._released.set()

    # The objects, behind the server's back.

    def put(self, key, data):
        with self._lock:
            self._backend.put_object(BUCKET, key, data)

    def upload(self, folder, prefix):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def delete(self, key):
        with self._lock:
            self._backend.delete_object(BUCKET, key)

    def objects(self, prefix):
        with self._lock:
            keys = self._backend.get_bucket(BUCKET).keys
            inside = [key for key in keys if key.startswith(f"{prefix}/")]
            return {key.removeprefix(f"{prefix}/"): keys[key].value for key in inside}

    @property
    def unfinished_uploads(self):
        return len(self._backend.get_bucket(BUCKET).multiparts)

    # Faults.

    def fail(self, pattern, fault, times=None, after=0):
        """Have the requests whose "METHOD path?query range" matches meet a fault.

        That is "cut", "stall", "lost" for a reply that is dropped whole, "whole" for a range that
        is ignored, a status, or a function to call first, which may return "dropped".
        """
        turns = itertools.repeat(fault) if times is None else [fault] * times
        self._faults.append((pattern, itertools.chain([None] * after, turns)))

    def mend(self):
        self._faults.clear()

    def _serve(self, environ, start_response):
        from werkzeug.wrappers import Request as Parsed
        from werkzeug.wrappers import Response

        headers = dict(Parsed(environ, populate_request=False).headers)
        seen = Request(
            *(environ[k] for k in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING")), headers
        )
        line = f"{seen.method} {seen.path}?{seen.query} {headers.get('Range', '')}"
        with self._lock:
            self.requests.append(seen)
            due = (next(turns, None) for pattern, turns in self._faults if re.search(pattern, line))
            fault = next(filter(None, due), None)
        if callable(fault) and fault() == "dropped":
            return self._drop(environ)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return Response(body, fault)(environ, start_response)
        if fault == "whole":
            environ.pop("HTTP_RANGE", None)
        if seen.path.startswith("/web/"):
            environ |= {"QUERY_STRING": "", "HTTP_AUTHORIZATION": "made-up"}
            for key in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
                environ[key] = environ[key].removeprefix("/web").partition("?")[0]
        with self._lock:  # moto's conditional writes are not atomic by themselves.
            reply = Response.from_app(self._moto, environ, buffered=True)
        body = reply.get_data()
        seen.sent_bytes = len(body)
        if fault == "lost":
            return self._drop(environ)
        start_response(reply.status, reply.headers.to_wsgi_list())
        return self._half_of(body, fault) if fault in ("cut", "stall") else [body]

    def _drop(self, environ):
        with suppress(OSError):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    def _half_of(self, body, fault):
        yield body[: len(body) // 2]
        if fault == "stall":
            self._released.wait(60)
