"""Opens a bundle or a plain folder for loading, and picks the files that make up one model."""

import codecs
import copy
import json
import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unweight.bundle.side_files import fetch_side_files
from unweight.checkpoint import hub, repo_files
from unweight.checkpoint.folder import index_shards
from unweight.delta.chain import open_bundle
from unweight.errors import UnweightError
from unweight.files.client import Denied
from unweight.files.limits import MAX_HEADER_BYTES
from unweight.files.local import InputFile
from unweight.files.names import PICKLE_SUFFIXES, is_bundle, is_bundle_part, is_weights
from unweight.files.remote import RemoteFolder
from unweight.system import memory_bytes
from unweight.torch.loading.tensors import StoredTensor, bundle_tensors, expect, file_tensors

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_STEMS = ("model", "diffusion_pytorch_model")


class _BundleFiles:
    def __init__(
        self,
        location: hub.Location,
        base: str | os.PathLike[str] | None,
        hub_options: dict[str, Any],
    ) -> None:
        self._bundle = open_bundle(location, base, torch.get_num_threads(), hub_options=hub_options)
        self._files = {file.path: file for file in self._bundle.manifest.files}
        if not self.other_weights():
            raise UnweightError(
                f"{location.folder}: {repo_files.explain_no_weights(list(self._files))}"
            )

    def names_in(self, folder: str) -> list[str]:
        return [posixpath.basename(p) for p in self._files if posixpath.dirname(p) == folder]

    def other_weights(self) -> list[str]:
        return sorted(path for path, file in self._files.items() if file.kind == "weights")

    def read(self, path: str) -> bytes:
        if (file := self._files[path]).size > MAX_HEADER_BYTES:
            raise ValueError("is too large for an index")
        return b"".join(part.data for part in self._bundle.stream(file))

    def tensors(self, path: str) -> dict[str, StoredTensor]:
        return bundle_tensors(self._bundle, self._files[path])

    def is_added(self, path: str) -> bool:
        """Whether a file in the bundle's folder was put there after the bundle was written."""
        file = self._files.get(path)
        return not is_bundle_part(path) and not (file and file.kind == "loose")

    def fetch_side_files(self) -> Path:
        return fetch_side_files(self._bundle)

    def check_loose(self, folder: str) -> None:
        if self._bundle.storage.is_remote:  # They were checked as they were fetched.
            return
        for path, file in self._files.items():
            home = posixpath.dirname(path).removesuffix("additional_chat_templates")
            if file.kind == "loose" and home.rstrip("/") == folder:
                for _ in self._bundle.stream(file):
                    pass


class _PlainFiles:
    def __init__(self, root: Path) -> None:
        self._root = root

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self._root / folder))
        except OSError as error:
            raise UnweightError(f"{self._root / folder}: {error.strerror}") from None

    def other_weights(self) -> list[str]:
        paths = (*self._root.glob("*.safetensors"), *self._root.glob("*/*.safetensors"))
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def read(self, path: str) -> bytes:
        file = InputFile(self._root / path)
        return file.read(0, min(file.size, MAX_HEADER_BYTES)).tobytes()

    def tensors(self, path: str) -> dict[str, StoredTensor]:
        return file_tensors(InputFile(self._root / path))

    def is_added(self, path: str) -> bool:
        return False

    def check_loose(self, folder: str) -> None:
        """Does nothing, as a plain folder has no checksums."""


class Source:
    """One model's files, in a bundle or a plain folder.

    It takes `subfolder`, `variant`, `base` and the Hub's options out of `options`.
    """

    def __init__(
        self, given: str | os.PathLike[str] | RemoteFolder, options: dict[str, Any]
    ) -> None:
        self._subfolder = (options.pop("subfolder", None) or "").strip("/")
        self.variant: str | None = options.pop("variant", None)
        select = partial(repo_files.to_load, subfolder=self._subfolder, variant=self.variant)
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        # How to reach the Hub for another repository, such as an adapter's base.
        self.hub_access = {key: value for key, value in hub_options.items() if key != "revision"}
        location = hub.locate(given, select=select, **hub_options)
        self._root, self._not_on_disk = location.path, list(location.skipped)
        self._remote = location.remote
        base = options.pop("base", None)
        self.is_bundle = not self._root.is_dir() or is_bundle(self._root)
        if base is not None and not self.is_bundle:
            raise UnweightError(f"{self._root}: is not a bundle, so it has no base")
        self._files = (
            _BundleFiles(location, base, self.hub_access)
            if self.is_bundle
            else _PlainFiles(self._root)
        )
        if location.remote and isinstance(self._files, _BundleFiles):
            with suppress(UnweightError):  # A pipeline has its tensors in its parts.
                self.tensors()  # They start to arrive while the side files are read.
            self._root = self._files.fetch_side_files()
            with suppress(Denied):
                self._not_on_disk = location.remote.all_names()
        self._refuse_added_weights()

    def _refuse_added_weights(self) -> None:
        """Weights or an adapter that were saved into a bundle's folder would be passed over."""
        on_disk = (posixpath.join(self._subfolder, path.name) for path in self.folder.glob("*"))
        for path in sorted({*on_disk, *self._not_on_disk}):
            folder, name = posixpath.split(path)
            is_model = is_weights(name) or name.endswith(PICKLE_SUFFIXES) or name == ADAPTER_CONFIG
            is_here = folder == self._subfolder and not name.startswith(".")
            if is_model and is_here and self._files.is_added(path):
                raise UnweightError(
                    f"{self}: is a bundle, and {name} was saved into it afterwards; move "
                    "what was saved to a folder of its own, and load that",
                    code="added_weights",
                )

    def __str__(self) -> str:
        """What messages call it."""
        return str(self._remote.folder(self._subfolder) if self._remote else self.folder)

    @property
    def folder(self) -> Path:
        """Where its config and other side files lie."""
        return self._root / self._subfolder

    @property
    def names(self) -> list[str]:
        """The names of the files that the original folder had."""
        return self._files.names_in(self._subfolder)

    def part(self, name: str) -> "Source":
        """The model in a folder inside this one, as a pipeline has."""
        part = copy.copy(self)
        part._subfolder = posixpath.join(self._subfolder, name)
        part._refuse_added_weights()
        return part

    def check_side_files(self) -> None:
        """Check the config, the tokenizer and any code, which others will read."""
        self._files.check_loose(self._subfolder)

    def tensors(self, files: Collection[str] = ()) -> dict[str, StoredTensor]:
        """The tensors of the model, or of these files or shard indexes, by name."""
        found: dict[str, StoredTensor] = {}
        for file in files or self._weight_files():
            for shard in self._shards(file):
                if shard not in self.names:
                    raise UnweightError(f"{self.folder / shard}: is missing; finish the download")
                tensors = self._files.tensors(posixpath.join(self._subfolder, shard))
                self._check_replaced(file, shard, {n: found[n] for n in tensors if n in found})
                found |= tensors
        expect(sorted(found.values(), key=lambda tensor: tensor.is_matrix))  # As loaders read.
        return found

    def _check_replaced(self, index: str, shard: str, earlier: dict[str, StoredTensor]) -> None:
        """Let `shard` replace these tensors only where its index picks it.

        transformers takes a name from the last shard that has it, whatever the index says. So if
        the index picks an earlier one, with other values, either answer is wrong for someone.
        """
        if not earlier:
            return
        if index == shard:
            raise UnweightError(
                f"{self}: has {min(earlier)} in two files, and no index that picks one"
            )
        text = self._files.read(posixpath.join(self._subfolder, index))
        picks = json.loads(text.removeprefix(codecs.BOM_UTF8))["weight_map"]
        tensors = self._files.tensors(posixpath.join(self._subfolder, shard))
        for name, tensor in earlier.items():
            is_superseded = posixpath.normpath(picks.get(name, "")) >= shard
            if not is_superseded and not tensor.equals(tensors[name]):
                raise UnweightError(
                    f"{self.folder / shard}: has another {name} than the shard that {index} "
                    "picks, and loaders differ on which they take; remove one of the two"
                )

    def state_dict(self, tensors: dict[str, StoredTensor]) -> dict[str, Tensor]:
        """These tensors as a state dict, with the BF16 matrices still in their files."""
        # A few bytes can stand for megabytes of one value, so the bundle's size is no bound.
        needed = sum(t.size for t in tensors.values() if not t.is_matrix)
        if needed > memory_bytes():
            raise UnweightError(f"{self}: needs {needed:,} bytes, more than this machine has")
        return {name: t.lazy() if t.is_matrix else t() for name, t in tensors.items()}

    def _shards(self, name: str) -> list[str]:
        if is_weights(name) or name not in self.names:
            return [name]
        try:
            return sorted(index_shards(self._files.read(posixpath.join(self._subfolder, name))))
        except ValueError as error:
            raise UnweightError(f"{self}: {name} {error}") from None

    def _weight_files(self) -> list[str]:
        """The model's files: the single one, or else the index, as in transformers, or else all."""
        names = self.names
        weights = list(filter(is_weights, names))
        infix = f".{self.variant}" if self.variant else ""
        for stem in _STEMS:
            if (single := f"{stem}{infix}.safetensors") in weights:
                return [single]
            index = f"{stem}.safetensors.index{infix}.json"
            # An index can outlive all its shards.
            if index in names and set(self._shards(index)) & set(weights):
                return [index]
        weights = [name for name in weights if name != ADAPTER_WEIGHTS] or weights
        # A variant's files have its name before their suffix, and plain ones have nothing there.
        marked = [n for n in weights if infix in n and bool(self.variant) == (n.count(".") > 1)]
        if chosen := marked or ([] if self.variant else weights):
            return chosen
        if others := self._files.other_weights():
            raise UnweightError(
                f"{self}: holds no model{infix}.safetensors; `subfolder` and `variant` can "
                f"pick {others[0]}"
            )
        raise UnweightError(f"{self}: {repo_files.explain_no_weights(names)}")


def reject_unknown(function: str, options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(options)!r}")


def iter_tensors(bundle: str | os.PathLike[str], **options: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's name and dense values, in the order of the checkpoint and one at a time.

    `options` are `subfolder`, `variant`, `base`, `revision` and `token`, as in `from_pretrained`.
    """
    source = Source(bundle, options)
    reject_unknown("iter_tensors", options)
    expect((tensors := source.tensors()).values())
    return ((name, tensor()) for name, tensor in tensors.items())
