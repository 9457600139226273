"""A read-only tensor that knows its shape, type and device, and decodes only when it is used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

READ_ONLY = (
    "a compressed weight cannot be changed in place; "
    "assign a new tensor to `.weight`, or use `load_state_dict`"
)


class LazyTensor(Tensor):
    source: Callable[[], Tensor]  # Returns the dense values.

    @staticmethod
    def __new__(
        cls: type["LazyTensor"],
        source: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(
            cls, shape, strides=strides, dtype=dtype, device=device
        )
        tensor.source = source
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return _like(args[0], args[0].source)
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, LazyTensor) for leaf in tree_leaves(value)):
                    raise RuntimeError(READ_ONLY)
        dense_args, dense_kwargs = tree_map_only(LazyTensor, lambda t: t.source(), (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        # A write through a view would reach only a temporary, so views are read-only too.
        return tree_map_only(Tensor, _read_only, result) if func.is_view else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.source().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.source().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.source().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _like(model: Tensor, source: Callable[[], Tensor]) -> LazyTensor:
    return LazyTensor(source, model.shape, model.dtype, model.device, model.stride())


def _read_only(view: Tensor) -> LazyTensor:
    return _like(view, lambda: view)
