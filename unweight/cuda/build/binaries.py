"""Compiled kernels, and the folder that caches them."""

import functools
import hashlib
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs

from unweight import _native
from unweight.errors import UnweightError


@dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    cubin: bytes
    threads: int
    shared_bytes: int
    log: str  # What ptxas said.

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def spill_bytes(self) -> int:
        """Of local memory for each thread, whether for spills or for arrays."""
        return max(map(int, re.findall(r"(\d+) bytes stack frame", self.log)))


PACKAGE = Path(__file__).parents[1]  # unweight/cuda


def source_folder() -> Path:
    in_checkout = PACKAGE.parents[1] / "csrc" / "cuda"
    return in_checkout if in_checkout.is_dir() else Path(_native.__file__).with_name("cuda_sources")


@functools.cache
def kernel_hash() -> str:
    """It changes with the kernels, and with the code that builds, launches and checks them."""
    digest = hashlib.sha256()
    for path in [*sorted(source_folder().iterdir()), *sorted(PACKAGE.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def cache_folder() -> Path:
    return Path(os.environ.get("UNWEIGHT_CACHE") or platformdirs.user_cache_dir("unweight"))


def _path(folder: Path, name: str, arch: str, suffix: str) -> Path:
    return folder / f"{name}.{arch}.{kernel_hash()}.{suffix}"


def save(binary: Binary, arch: str, compiler: str | None, folder: Path) -> None:
    facts = asdict(binary)
    facts["compiler"] = compiler
    ptx, cubin = facts.pop("ptx").encode(), facts.pop("cubin")
    facts["sha256"] = hashlib.sha256(ptx + cubin).hexdigest()
    for suffix, data in (("ptx", ptx), ("cubin", cubin), ("json", json.dumps(facts).encode())):
        write_atomically(_path(folder, binary.name, arch, suffix), data)


def load(name: str, arch: str, compiler: str | None, folder: Path) -> Binary | None:
    """The cached kernel, unless it is missing, damaged or from another compiler.

    The driver does not check a cubin before it runs it. With `compiler` as None, any will do.
    """
    try:
        facts: dict[str, Any] = json.loads(_path(folder, name, arch, "json").read_bytes())
        ptx, cubin = (_path(folder, name, arch, s).read_bytes() for s in ("ptx", "cubin"))
        is_intact = facts.pop("sha256") == hashlib.sha256(ptx + cubin).hexdigest()
        if is_intact and compiler in (facts.pop("compiler"), None):
            return Binary(ptx=ptx.decode(), cubin=cubin, **facts)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def discard(name: str, arch: str, folder: Path) -> None:
    _path(folder, name, arch, "json").unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """Several processes may be filling one cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        draft.write_bytes(data)
        draft.replace(path)


def missing_extra(what: str) -> UnweightError:
    return UnweightError(f"{what} is not installed; install unweight with its [cuda] extra")
