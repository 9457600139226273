"""The `Storage` of a folder at a URL: in a bucket, or for reading on a web server."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import numpy as np

from unweight.codec.layout import Bytes, reserve
from unweight.errors import UnweightError, changed_error
from unweight.files import client
from unweight.files.client import Denied, NotFound, Unavailable
from unweight.files.names import MANIFEST_NAME
from unweight.files.progress import Progress, silent
from unweight.files.read_ahead import REQUEST_BYTES, ReadAhead
from unweight.files.storage import FileRange
from unweight.files.urls import Url, is_url

PART_BYTES = 32 << 20  # Of an upload. One is sent while the next two are made.

# A folder that cannot be listed is known by the first of these that it has.
_USUAL_NAMES = (MANIFEST_NAME, "model.safetensors", "model.safetensors.index.json")
_VERSION_KEYS = ("ETag", "etag", "Last-Modified")


@dataclass(frozen=True, eq=False)
class RemoteObject:
    """An object as it was when it was opened."""

    url: Url
    size: int
    version: str | None

    @classmethod
    def find(cls, url: Url) -> "RemoteObject | None":
        try:
            info = client.start(url, lambda fs, address: fs._info(address)).result()
        except NotFound:
            return None
        if info["type"] != "file":
            return None
        if info["size"] is None:
            raise UnweightError("its server does not say how large it is", path=url)
        return cls(url, info["size"], next(filter(None, map(info.get, _VERSION_KEYS)), None))

    def fetch(self, start: int, end: int) -> "Future[bytes]":
        async def get(fs: Any, address: str) -> bytes:
            # Any web server can send a whole file.
            is_whole = self.url.is_web and end - start == self.size
            data: bytes = await fs._cat_file(address, **{} if is_whole else span)
            if len(data) != end - start:
                raise UnweightError("its server sent a range of the wrong size", path=self.url)
            return data

        span = {"start": start, "end": end}
        return client.start(self.url, get)

    def check_unchanged(self) -> None:
        if (now := self.find(self.url)) is None:
            raise changed_error(self.url, "was removed")
        if (now.size, now.version) != (self.size, self.version):
            raise changed_error(self.url)


class RemoteFile:
    """The `File` of an object. It is read in ranges, and never copied to the disk."""

    def __init__(self, found: RemoteObject, read_ahead: ReadAhead) -> None:
        self.object, self._read_ahead = found, read_ahead
        self.path, self.size = found.url, found.size
        self.kept: Bytes | None = None

    def keep(self, progress: Progress = silent) -> None:
        """Fetch all of it into memory, so that no later read can fail."""
        self._read_ahead.expect([(self.object, 0, self.size)], progress)
        kept = np.empty(self.size, np.uint8)
        for offset in range(0, self.size, REQUEST_BYTES):
            self.read(offset, min(REQUEST_BYTES, self.size - offset), kept[offset:])
        self.kept = kept

    def read(self, offset: int, size: int, buffer: Bytes | None = None) -> Bytes:
        if size and offset + size > self.size:
            raise changed_error(self.path, "became shorter")
        data = np.empty(size, np.uint8) if buffer is None else buffer[:size]
        if self.kept is not None:
            data[:] = self.kept[offset : offset + size]
            return data
        try:
            self._read_ahead.read(self.object, offset, data)
        except UnweightError as error:
            if not isinstance(error, Unavailable):
                self.check_unchanged()  # A change would be the real cause.
            raise
        return data

    def map(self, offset: int, size: int) -> Bytes:
        return self.read(offset, size, reserve(size))

    def check_unchanged(self) -> None:
        self.object.check_unchanged()


class Upload:
    """The `Output` of a new object. It is sent while it is written, and appears when it is closed.

    What has been sent cannot be taken back, so bytes that may be are kept in a temporary file.
    """

    def __init__(self, url: Url, on_created: Callable[[], object] = lambda: None) -> None:
        self._url, self._on_created = url, on_created
        with client.explained(url):
            self._file = client.filesystem(url).open(url.in_full, "xb", block_size=PART_BYTES)
        self._sender = ThreadPoolExecutor(1)
        self._unsent: deque[tuple[Future[None], int]] = deque()  # With where each write starts.
        self._kept: IO[bytes] | None = None
        self._sent_bytes = self.size = 0
        self._has_ended = False

    def write(self, data: Bytes) -> None:
        self.size += data.size
        if self._kept:
            self._kept.write(data.data)
        else:
            self._send(data.tobytes())

    def may_truncate(self, is_possible: bool) -> None:
        if kept := self._kept:
            self._kept = None
            with kept:
                kept.seek(0)
                while data := kept.read(1 << 20):
                    self._send(data)
        if is_possible:
            self._kept = tempfile.SpooledTemporaryFile(PART_BYTES)  # noqa: SIM115

    def truncate(self, size: int) -> None:
        assert self._kept and size >= self._sent_bytes, "may_truncate comes first"
        self._kept.truncate(self._kept.seek(size - self._sent_bytes))
        self.size = size

    def close(self) -> None:
        if self._has_ended:  # A failure has been raised already.
            return
        try:
            self.may_truncate(False)
            self._wait_until(0)
            with client.explained(self._url):
                self._file.close()
        except BaseException:
            self.discard()
            raise
        self._has_ended = True
        self._sender.shutdown()
        self._on_created()

    def discard(self) -> None:
        """Give up, and have the bucket drop the parts that it has."""
        if not self._has_ended:
            self._has_ended = True
            self._sender.shutdown(cancel_futures=True)
            with suppress(UnweightError), client.explained(self._url):
                self._file.closed = True  # Or collecting it would complete the upload.
                self._file.discard()

    def _send(self, data: bytes) -> None:
        def write_in_turn(earlier: "Future[None] | None") -> None:
            if earlier:
                earlier.result()  # Nothing is sent after a failure.
            with client.explained(self._url):
                self._file.write(data)

        earlier = self._unsent[-1][0] if self._unsent else None
        self._unsent.append((self._sender.submit(write_in_turn, earlier), self._sent_bytes))
        self._sent_bytes += len(data)
        self._wait_until(2 * PART_BYTES)

    def _wait_until(self, unsent_bytes: int) -> None:
        try:
            while self._unsent and self._sent_bytes - self._unsent[0][1] >= unsent_bytes:
                self._unsent.popleft()[0].result()
        except BaseException:
            self.discard()
            raise


@dataclass(frozen=True)
class RemoteFolder:
    """The objects under a URL, as a `Storage`. A failure to reach them is an `UnweightError`."""

    url: Url
    _read_ahead: ReadAhead = field(default_factory=ReadAhead, compare=False, repr=False)
    is_remote: ClassVar[bool] = True

    def __str__(self) -> str:
        return str(self.url)

    @property
    def name(self) -> str:
        return self.url.name

    def path_of(self, name: str) -> str:
        return str(self.url / name)

    def folder(self, relative: str) -> "RemoteFolder":
        return RemoteFolder(self.url / relative)

    def exists(self) -> bool:
        return bool(self._list())

    def names(self) -> list[str]:
        try:
            return self._list()
        except Denied:
            return []

    def _list(self) -> list[str]:
        if not self.url.is_web:
            with suppress(Denied):  # Reading objects is often allowed where listing them is not.
                return [name for name in self._relative(lambda fs, at: fs._ls(at)) if name]
        return next(([name] for name in _USUAL_NAMES if self.open(name)), [])

    def all_names(self) -> list[str]:
        """The files in it at any depth, sorted. The name "" means that it is itself a file."""
        if self.url.is_web:
            return self._list()
        return self._relative(lambda fs, address: fs._find(address), keeps_itself=True)

    def _relative(self, call: Callable[[Any, str], Any], keeps_itself: bool = False) -> list[str]:
        try:
            found = client.start(self.url, call).result()
        except NotFound:
            return []
        paths = (entry["name"] if isinstance(entry, dict) else entry for entry in found)
        # Some tools mark a folder with an empty object whose name ends in a slash.
        paths = (path for path in paths if not (keeps_itself and path.endswith("/")))
        root = self.url.host + self.url.path.rstrip("/")
        return sorted({path.removeprefix(root).strip("/") for path in paths})

    def open(self, name: str) -> RemoteFile | None:
        found = RemoteObject.find(self.url / name)
        return RemoteFile(found, self._read_ahead) if found else None

    def expect(self, ranges: Iterable[FileRange], progress: Progress = silent) -> None:
        ours = (
            (f.object, offset, size)
            for f, offset, size in ranges
            if isinstance(f, RemoteFile) and f.kept is None
        )
        self._read_ahead.expect(ours, progress)

    def check_writable(self) -> None:
        if self.url.is_web:
            hint = "write to a bucket or a local folder"
            raise UnweightError("a web address can only be read", path=self, hint=hint)

    def create(self, name: str, to_be_mapped: bool = False) -> Upload:
        self.check_writable()
        return Upload(self.url / name)

    def put(self, name: str, data: bytes) -> None:
        """Write a whole object, in place of any other."""
        client.start(self.url / name, lambda fs, at: fs._pipe_file(at, data)).result()

    def swap(self, name: str, data: bytes, old: RemoteFile | None) -> None:
        """Write a whole object, or raise `Taken` if `old` is no longer what has that name."""
        condition: dict[str, Any] = {} if old else {"mode": "create"}
        if old and self.url.scheme == "s3" and old.object.version:
            condition["IfMatch"] = old.object.version
        client.start(self.url / name, lambda fs, at: fs._pipe_file(at, data, **condition)).result()

    def remove(self, name: str) -> None:
        with suppress(NotFound):
            client.start(self.url / name, lambda fs, address: fs._rm_file(address)).result()


def as_remote(given: object) -> RemoteFolder | None:
    """The folder that a user has named, if that is by a URL."""
    if isinstance(given, str) and is_url(given):
        return RemoteFolder(Url.parse(given))
    return given if isinstance(given, RemoteFolder) else None
