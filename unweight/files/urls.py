"""URLs as users give them, and as messages and manifests show them: with no credentials."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from unweight.errors import UnweightError

WEB_SCHEMES = ("http", "https")

# A secret key may hold a slash, so in a bucket's URL a login is all from a colon to an @.
_URL = re.compile(
    r"(?P<scheme>(?P<web>https?)|s3|gs|az)://(?P<login>(?(web)[^/?#]*|[^/:]*:.*)@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>\?[^#]*)?(?P<fragment>#.*)?",
    re.IGNORECASE | re.DOTALL,
)


def is_url(given: object) -> bool:
    """Whether `given` is a URL of a kind that we read."""
    return isinstance(given, str) and bool(_URL.fullmatch(given))


def without_secrets(given: object) -> str:
    """What to call a path or a URL in a message."""
    found = _URL.fullmatch(str(given))
    return f"{found['scheme']}://{found['host']}{found['path']}" if found else str(given)


@dataclass(frozen=True)
class Url:
    """The address of a file or a folder. `str` and `repr` leave out its login and its query."""

    scheme: str
    host: str  # Or the bucket.
    path: str  # It starts with a slash, and has no escapes.
    login: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        found, shown = _URL.fullmatch(text), without_secrets(text)
        if not (found and found["host"]):
            raise UnweightError("names no bucket or host", path=shown)
        if not found["web"] and (found["login"] or found["query"] or found["fragment"]):
            hint = "give credentials and settings in the environment"
            raise UnweightError("takes no login, ? or #", path=shown, hint=hint)
        path = unquote(found["path"]) if found["web"] else found["path"]
        root = cls(found["scheme"].lower(), found["host"], "/")
        return replace(
            root / path.lstrip("/"), login=found["login"] or "", query=found["query"] or ""
        )

    @property
    def is_web(self) -> bool:
        return self.scheme in WEB_SCHEMES

    @property
    def name(self) -> str:
        return posixpath.basename(self.path) or self.host

    def __truediv__(self, relative: str) -> "Url":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, relative)))

    def __str__(self) -> str:
        return replace(self, login="", query="").in_full

    @property
    def in_full(self) -> str:
        """What is sent in a request, and nowhere else."""
        path = quote(self.path, safe="/~!$&'()*+,;=:@") if self.is_web else self.path
        return f"{self.scheme}://{self.login}{self.host}{path.rstrip('/')}{self.query}"

    def path_to(self, other: "Url") -> str | None:
        """The relative path to another URL, if that is in the same bucket or on the same host."""
        is_near = (self.scheme, self.host) == (other.scheme, other.host)
        return posixpath.relpath(other.path, self.path) if is_near else None
