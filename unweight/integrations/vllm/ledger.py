"""Keeps account of a load, to stop it if a weight is rounded or if any part of one never comes.

vLLM checks neither under a quantization, and never that all shards of a merged layer came.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from unweight.errors import UnweightError
from unweight.torch.internals import TorchDispatchMode

Weights = Iterable[tuple[str, Tensor]]

_SHARDED_LAYERS = (LinearBase, RoutedExperts, VocabParallelEmbedding)
_WRITES = (torch.ops.aten.copy_.default, torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default)


class Call(NamedTuple):
    """A call of one of vLLM's weight loaders, less the parameter that it writes to."""

    loader: Callable[..., Any]
    values: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, destination: Tensor) -> Any:
        return self.loader(destination, self.values, *self.args, **self.kwargs)


class Account:
    """Which parts of one parameter have been written."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        # A layer that pads a weight declares how much of it a checkpoint holds.
        self.expected: int = getattr(parameter, "weight_loader_numel", parameter.numel())
        self.written = 0
        self._parts: set[tuple[Any, ...]] = set()

    @property
    def is_whole(self) -> bool:
        return self.written >= self.expected

    def add(self, part: Tensor) -> None:
        if (place := (part.storage_offset(), part.shape, part.stride())) not in self._parts:
            self._parts.add(place)
            self.written += part.numel()

    def enter(self, call: Call) -> Any:
        """Make a call that loads some of the parameter, and note what it writes."""
        with Writes(self.parameter, self):
            return call(self.parameter)

    def is_missing(self, layer: nn.Module, is_claimed: bool) -> bool:
        """Whether some of it never came. `is_claimed` says that the model counts it as loaded."""
        if self.written:
            return isinstance(layer, _SHARDED_LAYERS) and not self.is_whole
        # A model may fill a parameter without its loader, and then only the model can say so.
        return isinstance(self.parameter, nn.Parameter) and (
            self.parameter.is_meta or not is_claimed
        )


class Writes(TorchDispatchMode):
    """Enters in an account what is written to `destination` through any of its views."""

    def __init__(self, destination: Tensor, account: Account) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storage, self._account = destination.untyped_storage(), account

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITES and args[0].untyped_storage() is self._storage:
            self._account.add(args[0])
        return func(*args, **(kwargs or {}))


class Ledger:
    """An account for each of a model's parameters and buffers.

    In messages, `source` names the checkpoint, and `cure` says how to avoid rounding a weight.
    """

    def __init__(
        self,
        model: nn.Module,
        source: str,
        open_account: Callable[[Tensor], Account] = Account,
        cure: str = "pass --dtype {stored}, and no --quantization",
    ) -> None:
        self._model, self._source, self._cure = model, source, cure
        tensors = itertools.chain(model.named_parameters(), model.named_buffers())
        self._accounts = {name: open_account(tensor) for name, tensor in tensors}
        self.current = ""  # The checkpoint's name for the tensor that is being loaded.

    def load(self, load_weights: Callable[[Weights], set[str] | None], weights: Weights) -> Any:
        """Calls a model's `load_weights`, and returns its result if the load was sound."""
        parameters: list[Any] = [account.parameter for account in self._accounts.values()]
        loaders = [getattr(p, "weight_loader", None) for p in parameters]
        for account, loader in zip(self._accounts.values(), loaders, strict=True):
            watched = self._watch(account, loader or default_weight_loader)
            account.parameter.weight_loader = watched  # type: ignore[attr-defined]
        try:
            loaded = load_weights(self._announce(weights))
        finally:
            for parameter, loader in zip(parameters, loaders, strict=True):
                if loader:
                    parameter.weight_loader = loader
                else:
                    vars(parameter).pop("weight_loader", None)
        if missing := [name for name in self._accounts if self._is_missing(name, loaded)]:
            part = "part of " if self._accounts[missing[0]].written else ""
            more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
            raise UnweightError(f"{self._source}: lacks {part}{missing[0]}{more}")
        return loaded

    def _announce(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            self.current = name
            yield name, tensor

    def _watch(self, account: Account, loader: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(loader)
        def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._check_exact(loaded_weight, param.dtype)
            return account.enter(Call(loader, loaded_weight, args, kwargs))

        return load

    def _check_exact(self, values: Tensor, dtype: torch.dtype) -> None:
        if values.dtype == dtype or not values.is_floating_point():
            return
        back = values.to(dtype).to(values.dtype)
        if not ((back == values) | (back.isnan() & values.isnan())).all():
            stored, wanted = (str(t).removeprefix("torch.") for t in (values.dtype, dtype))
            raise UnweightError(
                f"{self._source}: {self.current} is {stored}, which vLLM would round to {wanted}; "
                + self._cure.format(stored=stored, wanted=wanted)
            )

    def _is_missing(self, name: str, loaded: set[str] | None) -> bool:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        return self._accounts[name].is_missing(layer, loaded is None or name in loaded)
