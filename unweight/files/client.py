"""Requests for URLs, which fsspec makes, and their failures as one line each.

fsspec and asyncio take a while to import, so only a request imports them.
"""

import atexit
import errno
import functools
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from unweight.errors import UnweightError
from unweight.files.urls import Url

Result = TypeVar("Result")

MAX_CONNECTIONS = 48
# The clients of buckets have retries and time limits of their own. That of HTTP has none.
WEB_ATTEMPTS = 5
WEB_FIRST_WAIT_SECONDS = 0.25
WEB_SILENCE_SECONDS = 15.0

_WEB_PACKAGE = "aiohttp", "'unweight[s3]'"
_PACKAGES = {"s3": ("s3fs", "'unweight[s3]'"), "gs": ("gcsfs", "gcsfs"), "az": ("adlfs", "adlfs")}
_DENIED = (401, 403)
_THROTTLED = (429, 503)
_TAKEN = (409, 412)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S+")

_running: set[Any] = set()  # The tasks of requests. Only fsspec's thread touches it.


class Denied(UnweightError):
    """A request that the server would not allow."""

    code = "denied"


class Unavailable(UnweightError):
    """A request that failed, after its retries, for a cause that may pass."""

    code = "unavailable"


class NotFound(UnweightError):
    """A request for an object that is not there."""


class Taken(UnweightError):
    """A write that another writer has come before."""

    code = "busy"


class _IgnoresRanges(Exception):
    """A server that answers a request for a range with the whole file."""


def filesystem(url: Url) -> Any:
    """fsspec's client for a URL. It keeps one for each process, so a forked child gets its own."""
    import fsspec

    settings = fsspec.config.conf.get("http" if url.is_web else url.scheme, {})
    options: dict[str, Any] = {"use_listings_cache": False}
    try:
        if url.is_web:
            import aiohttp

            silence = WEB_SILENCE_SECONDS
            limits = aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence)
            session = {"timeout": limits, "raise_for_status": _check_reply, "trust_env": True}
            options |= {
                "encoded": True,
                "client_kwargs": session | settings.get("client_kwargs", {}),
            }
        elif url.scheme == "s3":
            pool = {"max_pool_connections": MAX_CONNECTIONS}
            options["config_kwargs"] = pool | settings.get("config_kwargs", {})
        return fsspec.filesystem(url.scheme, **options)
    except ImportError:
        package, requirement = _PACKAGES.get(url.scheme, _WEB_PACKAGE)
        cause, hint = f"needs the package {package}", f"run `pip install {requirement}`"
        raise UnweightError(cause, path=url, hint=hint) from None


async def _check_reply(reply: Any) -> None:
    """Raise before a body is read that would be an error's text, or gigabytes too long."""
    reply.raise_for_status()
    if "Range" in reply.request_info.headers and reply.status != 206:
        reply.close()
        raise _IgnoresRanges


def start(url: Url, call: Callable[[Any, str], Awaitable[Result]]) -> "Future[Result]":
    """Start a request on fsspec's own thread. `call` is given the client and the address."""
    import asyncio

    with explained(url):
        client = filesystem(url)

    async def run() -> Result:
        with explained(url):
            for attempt in range(WEB_ATTEMPTS - 1 if url.is_web else 0):
                try:
                    return await call(client, url.in_full)
                except Exception as error:
                    if not _may_pass(error):
                        raise
                await asyncio.sleep(WEB_FIRST_WAIT_SECONDS * 2**attempt)
            return await call(client, url.in_full)

    async def run_tracked() -> Result:
        _running.add(task := asyncio.current_task())
        try:
            return await run()
        finally:
            _running.discard(task)
            # Only now, so that it runs before fsspec closes the session that this has opened.
            _cancel_at_exit(client.loop)

    return asyncio.run_coroutine_threadsafe(run_tracked(), client.loop)


@functools.cache
def _cancel_at_exit(loop: Any) -> None:
    """End the requests that were reading ahead, or asyncio would complain of each on stderr."""
    import asyncio

    async def cancel() -> None:
        while tasks := [task for task in _running if task.get_loop() is loop]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def wait_for_cancel(process: int) -> None:
        if process == os.getpid():  # A forked child has no thread for this loop.
            wait([asyncio.run_coroutine_threadsafe(cancel(), loop)], timeout=5)

    atexit.register(wait_for_cancel, os.getpid())


def _first_cause(error: BaseException) -> BaseException:
    """fsspec reports any failure to get a web page's size as a missing file."""
    is_wrapped = isinstance(error, FileNotFoundError) and error.__cause__
    return (error.__cause__ if is_wrapped else None) or error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of aiohttp or of botocore."""
    if error is None:
        return None
    if isinstance(reply := getattr(error, "response", None), dict):
        return int(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    status = getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 300 else _status(error.__cause__)


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    lasting = UnweightError, _IgnoresRanges, FileNotFoundError, ValueError
    return not isinstance(_first_cause(error), lasting)


@contextmanager
def explained(url: Url) -> Iterator[None]:
    """Raise a client's failure as ours. The original would quote the URL with its secrets."""
    try:
        yield
        return
    except (UnweightError, MemoryError):
        raise
    except Exception as error:  # Each client has a hierarchy of its own.
        explanation = _explain(url, _first_cause(error), _status(error))
    raise explanation from None


def _explain(url: Url, error: BaseException, status: int | None) -> UnweightError:
    kind = type(error).__name__
    if status in _DENIED or isinstance(error, PermissionError):
        hint = "check the credentials, and what they may read and write"
        return Denied(f"access is denied (HTTP {status or 403})", path=url, hint=hint)
    if "Credentials" in kind:
        hint = f"set some, or for a public bucket set FSSPEC_{url.scheme.upper()}_ANON=true"
        return Denied("access is denied, as no credentials were found", path=url, hint=hint)
    if status == 404 or isinstance(error, FileNotFoundError):
        return NotFound("no such file, folder or bucket", path=url)
    if isinstance(error, _IgnoresRanges):
        hint = "use a server that does, or download the bundle"
        return UnweightError("its server does not send ranges of a file", path=url, hint=hint)
    if not url.is_web and (status in _TAKEN or isinstance(error, FileExistsError)):
        return Taken("another process is writing it", path=url)
    if status == 416:
        return UnweightError("is shorter than it was", path=url)
    detail = _SECRETS.sub("", str(getattr(error, "strerror", None) or error)).partition("\n")[0]
    if status in _THROTTLED or getattr(error, "errno", None) == errno.EBUSY:
        cause = f"the server keeps limiting requests (HTTP {status or 503})"
    elif status:
        cause = f"the server answers HTTP {status}" + ("" if url.is_web else f" ({detail})")
    elif isinstance(error, TimeoutError) or "Timeout" in kind:
        cause = "the connection stalled, and did so again when retried"
    elif isinstance(error, ValueError) or "Validation" in kind:
        return UnweightError(f"is not a valid address, or a setting is wrong ({kind})", path=url)
    else:
        cause = f"the connection failed ({detail or kind})"
    return Unavailable(cause, path=url, hint="try again later")
