"""What a compressed weight answers when it is asked for its storage or its address.

A raw pointer can be kept for any time and written through, so giving one out turns the weight
dense. Most callers only count bytes or look for tied weights, and these classes answer them
without a pointer.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from unweight.torch import internals
from unweight.torch.weight.store import Store

# Packages that take the address of a state dict's tensor only to save it, while they hold it.
SAVING_PACKAGES = frozenset(("huggingface_hub", "safetensors", "transformers"))
# Packages that take a parameter's address only to compare it with another's.
COMPARING_PACKAGES = frozenset(("peft",))


def calling_package() -> str:
    """The top-level package of the code that called the function that calls this."""
    name: str = sys._getframe(1).f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]
    return name.partition(".")[0]


def expose(store: Store) -> Tensor:
    """The dense memory of `store`, which stays dense for good."""
    return store.make_dense("its memory was asked for")


class Address:
    """The address of a compressed weight. To compare or hash it is free.

    Converting it to a number, as `int` and ctypes do, turns the weight dense.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Address):
            return self._store is other._store
        dense = self._store.decoded()
        return dense is not None and dense.data_ptr() == other

    def __hash__(self) -> int:
        return id(self._store)

    def __index__(self) -> int:
        return expose(self._store).data_ptr()

    _as_parameter_ = property(__index__)  # What ctypes looks for.

    def __repr__(self) -> str:
        return f"<address of the compressed {self._store.name}>"


class CompressedStorage:
    """The storage of a compressed weight. Its size, device and identity are free.

    Any other use turns the weight dense, and is passed on to the real storage. It is no subclass
    of torch's, so native code refuses it and cannot reach around it.
    """

    def __init__(self, store: Store, nbytes: int, placeholder: Any, is_typed: bool) -> None:
        self._store = store
        self._nbytes = nbytes
        self._is_typed = is_typed
        self.device = store.values.device
        self.is_cuda = self.device.type == "cuda"
        self.dtype = store.dtype if is_typed else torch.uint8
        self._placeholder = placeholder  # The weight's own storage object, which has no memory.

    def nbytes(self) -> int:
        return self._nbytes if self._store.packed else self._store.read().nbytes

    def element_size(self) -> int:
        return self._store.dtype.itemsize if self._is_typed else 1

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    __len__ = size

    def is_shared(self) -> bool:
        store = self._store
        return store.is_shared or self.is_cuda if store.packed else bool(self._real().is_shared())

    def data_ptr(self) -> Address | int:
        return Address(self._store) if self._store.packed else self._store.read().data_ptr()

    def _real(self) -> Any:
        dense = expose(self._store)
        return dense.storage() if self._is_typed else dense.untyped_storage()

    def __getattr__(self, name: str) -> Any:
        if name in internals.STORAGE_IDENTITY:
            return getattr(self._placeholder, name)
        if name.startswith("_") or not hasattr(UntypedStorage, name):
            raise AttributeError(f"the storage of a compressed weight has no {name}")
        return getattr(self._real(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._real()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._real()[index] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self._real()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)
