"""Runs a class's own `from_pretrained`, and takes over where that reaches its library's."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unweight.torch.loading.source import HUB_OPTIONS

_lock = threading.RLock()  # Held while a library's loader is replaced.


def has_own_loader(kind: Any, base: Any) -> bool:
    return bool(kind.from_pretrained.__func__ is not base.from_pretrained.__func__)


def run_own_loader(
    call: Callable[[], Any], base: Any, root: Path, load: Callable[[Any, Path, Any, Any], Any]
) -> Any:
    """The result of `call`, in which `load` stands in for `base.from_pretrained` under `root`.

    `load` is given the class, the folder, and the other positional and named arguments.
    """
    thread = threading.get_ident()

    def redirected(cls: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        is_ours = isinstance(given, str | os.PathLike) and Path(given).is_relative_to(root)
        if not is_ours or threading.get_ident() != thread:
            return stock.__func__(cls, *args, **kwargs)
        for unused in ("pretrained_model_name_or_path", "proxies", *HUB_OPTIONS):
            kwargs.pop(unused, None)
        return load(cls, Path(given, kwargs.pop("subfolder", None) or ""), args[1:], kwargs)

    with _lock:
        stock = vars(base)["from_pretrained"]
        base.from_pretrained = classmethod(redirected)
        try:
            return call()
        finally:
            base.from_pretrained = stock
