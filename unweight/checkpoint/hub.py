"""Turns what the user typed, a path or a Hub id, into files on this disk."""

import glob
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unweight.checkpoint import repo_files
from unweight.errors import UnweightError, is_disk_full, system_error
from unweight.files.access import EVERYONE, OWNER, Readers
from unweight.files.local import Folder
from unweight.files.names import (
    MANIFEST_NAME,
    as_local,
    holds_bundle,
    is_bundle,
    is_named_as_tensors,
)
from unweight.files.remote import RemoteFolder, as_remote
from unweight.files.storage import Storage

logger = logging.getLogger(__name__)

Select = Callable[[list[str]], Iterable[str]]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NO_SPACE = re.compile(r"No space left|quota exceeded|not enough space", re.IGNORECASE)
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"


@dataclass(frozen=True)
class Location:
    """Where a model or a bundle lies, and where it came from."""

    path: Path
    name: str  # For naming outputs.
    hub: dict[str, str] | None = None  # The repository and its commit.
    skipped: dict[str, str] = field(default_factory=dict)  # Files left on the Hub, and why.
    is_listed: bool = True  # False for a cache with no list of its repository's files.
    # Downloads more files of the same commit. A local path has nothing to download.
    fetch: Callable[[Iterable[str]], object] = lambda names: None
    readers: Readers | None = None  # If the Hub or a URL has said. Otherwise the files' modes do.
    remote: RemoteFolder | None = None  # For a URL. Nothing lies at `path` then.

    @classmethod
    def at(cls, storage: Storage) -> "Location":
        if not isinstance(storage, RemoteFolder):
            return cls(Path(str(storage)), storage.name)
        url = storage.url
        readers = EVERYONE if url.is_web and not (url.login or url.query) else OWNER
        return cls(Path(str(storage)), storage.name, readers=readers, remote=storage)

    @property
    def storage(self) -> Storage:
        return self.remote or Folder(self.path)

    @property
    def folder(self) -> Path | RemoteFolder:
        """What to give `locate` for the same files. It is fit for a message too."""
        return self.remote or self.path

    @property
    def is_bundle(self) -> bool:
        return holds_bundle(self.storage.names())


def is_hub_id(text: str) -> bool:
    """Whether `text` is owner/name, where no local `owner` exists."""
    return bool(_HUB_ID.fullmatch(text)) and not os.path.lexists(text.partition("/")[0])


def is_in_cache(folder: Path) -> bool:
    """Whether `folder` is a commit in the cache of the Hub's client."""
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def locate(
    given: str | os.PathLike[str] | RemoteFolder,
    revision: str | None = None,
    *,
    select: Select | None = None,
    **options: Any,
) -> Location:
    """Where `given` lies on this disk, after downloading it if it is a Hub id. A URL stays remote.

    `select` picks the files to download from a repository's listing, in place of all that a bundle
    would store. `options` go to `huggingface_hub.snapshot_download`.
    """
    if remote := as_remote(given):
        if revision is not None:
            raise UnweightError("is a URL, and only a Hub id takes a revision", path=remote)
        if not remote.exists():
            raise UnweightError("no such folder", path=remote)
        return Location.at(remote)
    text = os.fspath(given)  # type: ignore[arg-type]
    if is_hub_id(text):
        return _Repository(text, revision, options).locate(select)
    path = as_local(text)
    try:
        os.stat(text)
    except (FileNotFoundError, NotADirectoryError):
        raise UnweightError(f"{text}: no such file or folder") from None
    except OSError as error:
        raise UnweightError(f"{text}: {error.strerror}") from None
    if revision is not None:
        raise UnweightError(f"{text}: is a local path, and only a Hub id takes a revision")
    name = Path(os.path.abspath(text)).name.removesuffix(".safetensors")
    return Location(path, name or "model")


def check_whole(location: Location) -> None:
    """Refuse a cached model that may be only a part of its repository. A bundle lists itself."""
    if location.hub and not location.is_listed and not is_bundle(location.path):
        raise UnweightError(
            "may be only partly in the cache, which has no list of its files",
            path=location.hub["repo"],
            hint=f"run this once with the Hub in reach, or give {location.path} for what is there",
            code="unavailable",
        )


def locate_commit(hub: dict[str, str], select: Select, **options: Any) -> Location:
    """Like `locate`, for a recorded `Location.hub`, which no local folder can stand in for."""
    return _Repository(hub["repo"], hub["commit"], options).locate(select)


class _Repository:
    """One commit of a repository, on the Hub if that answers and otherwise in the cache."""

    def __init__(self, repo: str, revision: str | None, options: dict[str, Any]) -> None:
        import huggingface_hub.constants  # It takes a while to import.
        import huggingface_hub.errors

        self._client, self._repo, self._revision = huggingface_hub, repo, revision
        self._options = options
        self._outage: Exception | None = None  # Why the cache is used in the Hub's place.
        self._is_listed = True
        self._readers: Readers | None = None
        with self._explained():
            try:
                self._commit, self._names = self._list_on_hub()
            except huggingface_hub.errors.RevisionNotFoundError:
                raise
            except Exception as error:
                self._outage = error
                self._commit, self._names = self._list_in_cache(error)

    def locate(self, select: Select | None) -> Location:
        name = self._repo.partition("/")[2]
        wanted = set(select(self._names) if select else repo_files.to_store(self._names, name))
        cause = repo_files.explain_no_weights(self._names)
        if self._is_listed and cause and not any(map(is_named_as_tensors, wanted)):
            raise UnweightError(f"{self._repo}: {cause}")
        if self._is_listed and wanted.isdisjoint(self._names):
            if MANIFEST_NAME in wanted:
                raise UnweightError(f"{self._repo}: is not a bundle, as it has no {MANIFEST_NAME}")
            raise UnweightError(f"{self._repo}: has none of the files that were asked for")
        # The cache remembers what a branch or a tag points at only if it is asked by that name.
        folder = self._download(wanted, self._revision)
        if self._outage and not isinstance(self._outage, self._client.errors.OfflineModeIsEnabled):
            logger.warning(f"{self._repo}: using the cache, as {self._explain(self._outage)[0]}")
        copies = repo_files.other_formats(self._names, name)
        return Location(
            folder,
            name,
            {"repo": self._repo, "commit": self._commit},
            {n: copies.get(n, "not downloaded") for n in self._names if n not in wanted},
            self._is_listed,
            lambda names: self._download(set(names), self._commit),
            self._readers,
        )

    def _list_on_hub(self) -> tuple[str, list[str]]:
        if self._options.get("local_files_only"):
            raise self._client.errors.OfflineModeIsEnabled
        api = self._client.HfApi(token=self._options.get("token"))
        with self._timed():
            info = api.model_info(self._repo, revision=self._revision)
            if info.private or (info.private is False and not info.gated):
                self._readers = OWNER if info.private else EVERYONE
            return str(info.sha), sorted(api.list_repo_files(self._repo, revision=info.sha))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Limit the wait for this thread's requests. The client sets no limit on its listings."""
        thread, seconds = threading.get_ident(), self._client.constants.HF_HUB_ETAG_TIMEOUT

        def set_limits(request: Any) -> None:
            if threading.get_ident() == thread:
                limits = request.extensions.get("timeout", {})
                request.extensions["timeout"] = {k: v or seconds for k, v in limits.items()}

        hooks = self._client.get_session().event_hooks["request"]
        hooks.append(set_limits)
        try:
            yield
        finally:
            hooks.remove(set_limits)

    def _list_in_cache(self, outage: Exception) -> tuple[str, list[str]]:
        cache = self._options.get("cache_dir")
        try:
            folder = self._client.snapshot_download(
                self._repo,
                revision=self._revision,
                cache_dir=cache,
                local_files_only=True,
                ignore_patterns="*",  # Or it would insist on the files that we never download.
            )
        except self._client.errors.LocalEntryNotFoundError:
            raise outage from None
        if self._options.get("force_download"):
            raise outage
        self._snapshot = Path(folder)
        commit = self._snapshot.name
        if hasattr(self._client, "get_cached_repo_tree"):  # Older clients cache no listing.
            with suppress(self._client.errors.CachedRepoTreeNotFoundError):
                tree = self._client.get_cached_repo_tree(
                    self._repo, revision=commit, cache_dir=cache
                )
                return commit, sorted(file.path for file in tree)
        self._is_listed = False
        paths = (path for path in self._snapshot.rglob("*") if not path.is_dir())
        return commit, sorted(path.relative_to(folder).as_posix() for path in paths)

    def _download(self, wanted: set[str], revision: str | None) -> Path:
        """The commit's folder, with each wanted file that the repository has."""
        names = sorted(wanted.intersection(self._names) if self._is_listed else wanted)
        if names and not self._outage:
            with self._explained(), self._timed():
                folder = self._client.snapshot_download(
                    self._repo,
                    revision=revision,
                    allow_patterns=[glob.escape(name) for name in names],
                    **self._options,
                )
            self._snapshot = Path(folder)
            if self._snapshot.name != self._commit:
                raise UnweightError(f"{self._repo}: changed while it was fetched; run this again")
        # Older clients answer an outage with whatever part is cached, so this is checked always.
        if missing := [name for name in names if not (self._snapshot / name).is_file()]:
            more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
            cause, cure = self._explain(self._outage or ConnectionError("it stopped answering"))
            cause = f"the cache lacks {missing[0]}{more}, and {cause}"
            raise UnweightError(cause, path=self._repo, hint=cure, code="unavailable")
        return self._snapshot

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The HTTP library under the Hub's client has its own hierarchy.
            # The Xet downloader is not Python, and gives only the system's words.
            is_answer = isinstance(error, self._client.errors.HfHubHTTPError)
            if is_disk_full(error) or (not is_answer and _NO_SPACE.search(str(error))):
                cache = self._options.get("cache_dir") or self._client.constants.HF_HUB_CACHE
                cause, cure = "the disk is full", "make room, or set HF_HOME to another disk"
                raise UnweightError(cause, path=cache, hint=cure, code="disk_full") from error
            if isinstance(error, OSError) and error.filename:  # The cache's disk, not the Hub.
                raise system_error(error) from error
            cause, cure = self._explain(error)
            cause = f"is not on this disk, and {cause}"
            raise UnweightError(cause, path=self._repo, hint=cure, code="unavailable") from error

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """The cause of a failure of the Hub's client, and its cure."""
        errors = self._client.errors
        while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.OfflineModeIsEnabled):
            setting = "HF_HUB_OFFLINE"
            if self._options.get("local_files_only"):
                setting = "local_files_only"
            return f"{setting} is set", "run this once without it"
        if isinstance(error, errors.GatedRepoError):
            page = f"{self._client.constants.ENDPOINT}/{self._repo}"
            return "it is gated", f"ask for access at {page}, then {_LOG_IN}"
        if isinstance(error, errors.RepositoryNotFoundError):
            # The Hub answers alike for both, so as not to give private names away.
            if "authorization" in error.response.request.headers:
                cause = "the Hub has no such repository that your token may read"
                return cause, "check the name, and the token's access if it is private"
            cause = "the Hub has no such public repository"
            return cause, f"check the name, or if it is private {_LOG_IN}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the Hub has no revision {self._revision} of it", "give a branch, tag or commit"
        if isinstance(error, errors.DisabledRepoError):
            return "the Hub has disabled it", "ask its owner"
        if isinstance(error, errors.HFValidationError):
            return "it is not a valid Hub id", "check the name"
        if status in (401, 403):
            return f"the Hub refuses access (HTTP {status})", f"check your token, or {_LOG_IN}"
        if status == 402:
            return "your download allowance on the Hub is spent (HTTP 402)", "wait, or raise it"
        if status == 429:
            return "the Hub is limiting your requests", f"wait a few minutes, or {_LOG_IN}"
        if status and status >= 500:
            return f"the Hub is down (HTTP {status})", "try again later"
        lines = [line for line in str(error).splitlines() if line.strip()]
        detail = re.sub(r" ?\(Request ID.*?\)", "", " ".join(lines[:2])) or type(error).__name__
        detail = re.sub(r"(://[^?\s]*)\?[^\s']*", r"\1", detail)  # A query may be a signature.
        if status:
            return f"the Hub did not supply it ({detail})", "try again later"
        return f"the Hub cannot be reached ({detail})", "check the connection and try again"
