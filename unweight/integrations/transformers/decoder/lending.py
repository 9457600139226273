"""Lends the keys and values of a transformers `DynamicCache` to a fast path.

The native engine and a CUDA graph each append to them in memory of their own. As soon as anything
asks a lent layer for its tensors, or copies or saves it, it gets copies back and is a stock layer
again. So no one outside ever holds a view of that memory.
"""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, ClassVar

from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from unweight.torch.guard.patches import is_stock_method

CACHE_NAMES = ("cache", "past_key_values")  # transformers is renaming the second to the first.

# Threads often copy one cached prefix at once, and their caches take turns in one graph.
lock = threading.RLock()

# What a fast path does in place of transformers.
_UPDATES = (
    (DynamicCache, "update"),
    (DynamicCache, "update_conv_state"),
    (DynamicCache, "update_recurrent_state"),
    (DynamicLayer, "update"),
    (DynamicSlidingWindowLayer, "update"),
    (LinearAttentionLayer, "update_conv_state"),
    (LinearAttentionLayer, "update_recurrent_state"),
)
_UPDATE_NAMES = frozenset(name for _, name in _UPDATES)


class Loan(ABC):
    """One layer's keys and values, as their borrower holds them."""

    @abstractmethod
    def length(self) -> int:
        """The number of tokens so far, with those that have left a sliding window."""

    @abstractmethod
    def tensors(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Copies of the keys and the values, as transformers would have left them in `layer`."""

    def crop(self, tokens: int) -> bool:
        """Drop the last tokens, or return False to leave that to transformers."""
        return False

    def reorder(self, order: Tensor) -> bool:
        """Reorder the batch, or return False to leave that to transformers."""
        return False


def cache_argument(model: Any) -> str:
    """The name by which `model` takes its cache."""
    new, old = CACHE_NAMES
    if hasattr(model, "get_base_model"):  # PEFT's wrapper passes either on.
        model = model.get_base_model()
    return new if new in inspect.signature(model.forward).parameters else old


def cache_obstacle(cache: Any, known_flags: Container[str] = ()) -> str | None:
    """Why a fast path may not update `cache` in place of its own methods.

    A flag that is set on a layer is a mode of updating it, which the caller must know.
    """
    if type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache.offloading:
        return "the cache is offloaded"
    for kind, name in _UPDATES:
        if not is_stock_method(kind, name) or name in vars(cache):
            return f"{kind.__name__}.{name} is patched"
    for state in map(vars, cache.layers):
        if not _UPDATE_NAMES.isdisjoint(state):
            return "a layer of the cache has its own update"
        for name, value in tuple(state.items()):
            if value is True and name != "is_initialized" and name not in known_flags:
                return f"a layer of the cache has {name} set"
    return None


def can_lend(layer: Any) -> bool:
    return type(layer) in _LENT_CLASSES


def lend(layer: Any, loan: Loan) -> None:
    """Replace the tensors of a stock layer with `loan`, which already holds their values."""
    layer._loan = loan
    layer.__class__ = _LENT_CLASSES[type(layer)]
    vars(layer).update(keys=None, values=None)


def loan_of(layer: Any) -> Loan | None:
    loan: Loan | None = vars(layer).get("_loan")
    return loan


def give_back(layer: Any) -> Any:
    """Make `layer` a stock layer again, with tensors of its own, and return it."""
    with lock:
        if loan := loan_of(layer):
            state = vars(layer)
            state["keys"], state["values"] = loan.tensors(layer)
            if layer.is_sliding:
                state["cumulative_length"] = loan.length()
            layer.__class__ = layer.stock_class
            del layer._loan
    return layer


def _on_demand(name: str) -> Any:
    return property(
        lambda layer: getattr(give_back(layer), name),
        lambda layer, value: setattr(give_back(layer), name, value),
    )


class _Lent(DynamicLayer):
    """The methods of a cache layer whose keys and values are lent."""

    _layer_type = None  # Or transformers would make its new caches of these classes.
    stock_class: ClassVar[type]

    keys = _on_demand("keys")
    values = _on_demand("values")

    def get_seq_length(self) -> int:
        with lock:  # Another thread may have just ended the loan.
            loan = loan_of(self)
            return loan.length() if loan else self.get_seq_length()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not ((loan := loan_of(self)) and loan.reorder(beam_idx)):
            give_back(self).reorder_cache(beam_idx)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return give_back(self).__reduce_ex__(protocol)


class _LentLayer(_Lent):
    stock_class = DynamicLayer

    def crop(self, tokens_to_remove: int) -> None:
        loan = loan_of(self)
        if not (loan and tokens_to_remove <= 0 and loan.crop(-int(tokens_to_remove))):
            give_back(self).crop(tokens_to_remove)


class _LentSlidingWindowLayer(_Lent, DynamicSlidingWindowLayer):
    stock_class = DynamicSlidingWindowLayer

    cumulative_length = property(_Lent.get_seq_length, _on_demand("cumulative_length").fset)


_LENT_CLASSES = {kind.stock_class: kind for kind in (_LentLayer, _LentSlidingWindowLayer)}
