"""What differs between Linux, macOS and Windows. No other module asks which it runs on."""

import ctypes
import errno
import functools
import io
import mmap
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from unweight.errors import UnweightError

IS_WINDOWS = sys.platform == "win32"
RUNS_GPUS = not IS_WINDOWS
END_OF_INPUT_KEYS = "Ctrl-Z and Enter" if IS_WINDOWS else "Ctrl-D"
IN_USE = "is open in another program, as a loaded model is, or is protected; close it and try again"

# A virus scanner opens each new file for a moment, and Windows renames nothing that is open.
_RENAME_PAUSES_SECONDS = (0.01, 0.1, 0.4, 1.5)
_NOT_IN_WINDOWS_NAMES = re.compile(r'[\x00-\x1f<>:"\\|?*]')
_WINDOWS_DEVICE = re.compile(r"(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\..*)?")


if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    _READ, _WRITE = 0x80000000, 0x40000000
    _SHARE_NOTHING, _SHARE_ALL = 0, 7
    _OPEN_EXISTING, _OPEN_ALWAYS = 3, 4
    _FOLDERS_TOO, _DELETE_ON_CLOSE = 0x02000000, 0x04000000
    _SHARING_VIOLATION, _END_OF_FILE = 32, 38

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.restype = ctypes.c_ssize_t

    def _create_file(path: Path, access: int, sharing: int, creation: int, flags: int) -> int:
        handle = _kernel32.CreateFileW(str(path), access, sharing, None, creation, flags, None)
        if handle == -1:
            code = ctypes.get_last_error()
            error = ctypes.WinError(code)
            cause = IN_USE if code == _SHARING_VIOLATION else os.strerror(error.errno or 0)
            raise OSError(error.errno, cause, str(path), code)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def open_for_reading(path: Path) -> int:
        return _create_file(path, _READ, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO)

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        handle, count = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
        start = ctypes.byref(ctypes.c_char.from_buffer(buffer))
        overlapped = (ctypes.c_uint64 * 4)(0, 0, offset, 0)
        size = min(buffer.nbytes, 1 << 30)
        succeeded = _kernel32.ReadFile(handle, start, size, ctypes.byref(count), overlapped)
        if not succeeded and ctypes.get_last_error() != _END_OF_FILE:
            raise ctypes.WinError(ctypes.get_last_error())
        return count.value

    @contextmanager
    def locked(path: Path) -> Iterator[None]:
        try:
            descriptor = _create_file(path, _WRITE, _SHARE_NOTHING, _OPEN_ALWAYS, _DELETE_ON_CLOSE)
        except OSError as error:
            if error.winerror == _SHARING_VIOLATION:
                raise _held(path) from None
            raise
        try:
            yield
        finally:
            os.close(descriptor)

    def private_memory(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

else:
    import fcntl

    def open_for_reading(path: Path) -> int:
        """A descriptor that does not keep others from deleting the file, nor wait for a pipe."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        """Read into the start of `buffer`, from any thread, and return the count: 0 at the end."""
        # macOS refuses to read 2 GiB or more at once.
        return os.preadv(descriptor, [buffer[: 1 << 30]], offset)

    @contextmanager
    def locked(path: Path) -> Iterator[None]:
        """Hold a lock file, which is then removed. Raises BlockingIOError if another holds it.

        The lock dies with its process, so what a killed run left is told from a live writer.
        """
        with path.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _held(path) from None
            except OSError:
                pass  # Some network mounts have no locks.
            # A holder that was just finishing may have removed the file that we then locked.
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(lock.fileno())):
                raise _held(path)
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()

    def private_memory(size: int) -> mmap.mmap:
        """Zeros that take no memory until they are touched."""
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def memory_bytes() -> int:
    """The size of this machine's physical memory."""
    import psutil  # It would add a tenth to the start of each command.

    return int(psutil.virtual_memory().total)


def _held(lock: Path) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "is held by another process", str(lock))


def libc_function(name: str) -> Any:
    """A function of the POSIX C library, or None if this system lacks it."""
    return None if IS_WINDOWS else getattr(ctypes.CDLL(None), name, None)


_sync_file_range = libc_function("sync_file_range")


def start_write_back(descriptor: int) -> None:
    """Set the disk to work on what was written, without waiting. Only Linux can."""
    if _sync_file_range:
        whole_file, start_writing = ctypes.c_int64(0), 2
        _sync_file_range(descriptor, whole_file, whole_file, start_writing)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if IS_WINDOWS and path.is_dir():  # NTFS has no such call, and keeps a journal of names.
        return
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Move a file over any other, or a folder to a free name, in one step.

    Windows refuses while a file in either is open or mapped, even by this process.
    """
    for pause in _RENAME_PAUSES_SECONDS if IS_WINDOWS else ():
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    try:
        os.replace(source, target)
    except PermissionError as error:
        if IS_WINDOWS:
            error.strerror = IN_USE
        raise


def exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, and return whether the system and the file system could."""
    at_fdcwd, swap = -100, 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS are both 2.
    if renameat2 := libc_function("renameat2"):
        return bool(renameat2(at_fdcwd, bytes(a), at_fdcwd, bytes(b), swap) == 0)
    renamex_np = libc_function("renamex_np")
    return bool(renamex_np and renamex_np(bytes(a), bytes(b), swap) == 0)


def changed_at_ns(status: os.stat_result) -> int:
    """When a file last changed, in a time that no tool can set back. 0 if that is not known."""
    # On Windows, `stat` puts the time of creation here, and `fstat` that of the change.
    return 0 if IS_WINDOWS else status.st_ctime_ns


def has_access_list(path: Path) -> bool:
    """Whether a file has a POSIX access list, as only Linux's can."""
    if sys.platform == "linux":
        with suppress(OSError):
            return "system.posix_acl_access" in os.listxattr(path)
    return False


def name_faults(names: Iterable[str]) -> dict[str, str]:
    """Those of a folder's files that this system would take for something else, and why.

    The names are relative, with forward slashes, and hold no part that is empty, `.` or `..`.
    """
    faults: dict[str, str] = {}
    spellings: dict[str, PurePosixPath] = {}
    for name in sorted(names) if IS_WINDOWS else ():
        path = PurePosixPath(name)
        for above in (path, *path.parents)[:-1]:
            if found := _NOT_IN_WINDOWS_NAMES.search(above.name):
                faults[name] = f"Windows allows no '{found[0]}' in a name"
            elif above.name.endswith((".", " ")):
                faults[name] = "Windows drops a dot or a space from the end of a name"
            elif _WINDOWS_DEVICE.fullmatch(above.name.upper()):
                faults[name] = f"Windows takes {above.name} for a device"
            elif (first := spellings.setdefault(str(above).upper(), above)) != above:
                faults[name] = f"Windows takes {above} for {first}"
    return faults


@functools.cache
def folders_of_homes() -> tuple[Path, ...]:
    """The folders in which this system keeps its users' home folders."""
    names = [Path.home().parent] if IS_WINDOWS else ["/home", "/Users"]
    return tuple(Path(os.path.realpath(name)) for name in names)


def local_path(recorded: str) -> Path | None:
    """A path that any system recorded, as this one writes it, or None if it can mean nothing here.

    Nor is a network share followed, since Windows would log in to any host that a bundle names.
    """
    if not IS_WINDOWS:
        return Path(recorded)
    drive = re.match(r"/([A-Za-z]:/)", recorded)
    rest = recorded[drive.end() if drive else 0 :]
    parts = [part for part in rest.split("/") if part not in ("", ".", "..")]
    if rest.startswith("/") or name_faults(["/".join(parts)]):
        return None
    return Path(drive[1] if drive else "", rest)


def require_gpu_support() -> None:
    if not RUNS_GPUS:
        raise UnweightError("GPUs are not supported on Windows; use the CPU, or run this in WSL")


def use_utf8_streams() -> None:
    """Make redirected input and output UTF-8. Windows would use a code page of 256 characters."""
    for stream in (sys.stdin, sys.stdout, sys.stderr) if IS_WINDOWS else ():
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
