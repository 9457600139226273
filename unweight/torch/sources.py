"""Opens a bundle for loading, and picks the files that make up one model."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from unweight.bundle import hub
from unweight.bundle.checkpoint import index_shards
from unweight.bundle.limits import MAX_HEADER_BYTES, memory_bytes
from unweight.bundle.manifest import StoredFile
from unweight.bundle.reader import Bundle
from unweight.errors import UnweightError
from unweight.torch.stored import StoredTensor, stored_tensors

_HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


class Source:
    """It takes `subfolder`, `variant` and the Hub's options out of `options`."""

    def __init__(self, bundle: str | os.PathLike[str], options: dict[str, Any]) -> None:
        location = hub.locate(bundle, **{k: options.pop(k) for k in _HUB_OPTIONS if k in options})
        self.bundle = Bundle(location.path, torch.get_num_threads())
        self._subfolder = options.pop("subfolder", "").strip("/")
        self.folder = self.bundle.folder / self._subfolder
        self.tensors: dict[str, StoredTensor] = {}
        for file in self._weight_files(options.pop("variant", None)):
            tensors = stored_tensors(self.bundle, file)
            if twice := tensors.keys() & self.tensors.keys():
                raise UnweightError(
                    f"{self.folder}: has {min(twice)} in two files, and no index that picks one"
                )
            self.tensors |= tensors

    def check_side_files(self) -> None:
        """The config, the tokenizer and any code, which others will read."""
        for file in self.bundle.manifest.files:
            folder = posixpath.dirname(file.path).removesuffix("additional_chat_templates")
            if file.kind == "loose" and folder.rstrip("/") == self._subfolder:
                for _ in self.bundle.stream(file):
                    pass

    def state_dict(self) -> dict[str, Tensor]:
        """BF16 matrices stay in the bundle until it is known whether they can stay compressed."""
        # A few bytes can stand for megabytes of one value, so the bundle's size is no bound.
        needed = sum(t.size for t in self.tensors.values() if not t.is_matrix)
        if needed > memory_bytes():
            raise UnweightError(
                f"{self.folder}: needs {needed:,} bytes, more than this machine has"
            )
        return {name: t.lazy() if t.is_matrix else t() for name, t in self.tensors.items()}

    def _weight_files(self, variant: str | None) -> list[StoredFile]:
        """As transformers picks: the single file, or else the indexed shards. Failing both, all."""
        files = {
            posixpath.basename(file.path): file
            for file in self.bundle.manifest.files
            if posixpath.dirname(file.path) == self._subfolder
        }
        weights = {name: file for name, file in files.items() if file.kind == "weights"}
        infix = f".{variant}" if variant else ""
        single, index = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
        if single in weights:
            return [weights[single]]
        if index in files and files[index].size <= MAX_HEADER_BYTES:
            try:
                shards = index_shards(b"".join(p.data for p in self.bundle.stream(files[index])))
            except ValueError as error:
                raise UnweightError(f"{self.folder}: {index} {error}") from None
            if shards <= weights.keys():
                return [weights[name] for name in sorted(shards)]
        # A variant's files have its name before their suffix, and the plain ones have nothing
        # there.
        marked = [
            f
            for name, f in weights.items()
            if infix in name and bool(variant) == (name.count(".") > 1)
        ]
        if chosen := marked or ([] if variant else list(weights.values())):
            return chosen
        others = sorted(f.path for f in self.bundle.manifest.files if f.kind == "weights")
        raise UnweightError(
            f"{self.folder}: holds no {single}; `subfolder` and `variant` can pick {others[0]}"
        )


def reject_unknown(function: str, options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(options)!r}")


def iter_tensors(bundle: str | os.PathLike[str], **options: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's name and dense values, in the order of the checkpoint and one at a time.

    `options` are `subfolder`, `variant`, `revision` and `token`, as in `from_pretrained`.
    """
    source = Source(bundle, options)
    reject_unknown("iter_tensors", options)
    return ((name, tensor()) for name, tensor in source.tensors.items())
