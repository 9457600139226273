"""A read-only tensor that knows its shape, type and device, and decodes only when it is used."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
Lazy = TypeVar("Lazy", bound="LazyTensor")

READ_ONLY = (
    "a compressed weight cannot be changed in place; "
    "assign a new tensor to `.weight`, use `load_state_dict`, or call `decompress_model` first"
)


class LazyTensor(Tensor):
    source: Callable[[], Tensor]  # Returns the dense values.

    @staticmethod
    def __new__(
        cls: type[Lazy],
        source: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Lazy:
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
        if func.is_view:
            # In inference mode `to`, `contiguous` and the like arrive whole, and may do nothing.
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                return func.decompose(*args, **kwargs)
            return _view(func, args, kwargs)
        if func in (aten.stack.default, aten.cat.default) and all(map(_is_joinable, args[0])):
            return _join(func, args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0))
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, LazyTensor) for leaf in tree_leaves(value)):
                    raise RuntimeError(READ_ONLY)
        return _run_dense(func, args, kwargs)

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

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


class FrozenWeight(LazyTensor):
    """What `.weight` gives. It is made anew each time, so a flag set on it would be lost."""

    _is_param = True  # Makes isinstance(weight, nn.Parameter) true.

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise RuntimeError(
                "a compressed weight cannot be trained; call `decompress_model` first"
            )

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self


class SavedWeight(LazyTensor):
    """What a state dict holds. Writers of files ask for an address, and then it stays decoded."""

    @functools.cached_property
    def _dense(self) -> Tensor:
        return self.source()

    def data_ptr(self) -> int:
        return self._dense.data_ptr()

    def untyped_storage(self) -> Any:
        return self._dense.untyped_storage()


@dataclass(frozen=True)
class Joined:
    """The source of a stack or a concatenation of BF16 tensors that are still in a bundle."""

    func: Any
    sources: tuple[Callable[[], Tensor], ...]
    dim: int
    is_in_bundle = True

    def __call__(self) -> Tensor:
        joined: Tensor = self.func([source() for source in self.sources], self.dim)
        return joined


def _is_joinable(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyTensor) and getattr(tensor.source, "is_in_bundle", False)


def _join(func: Any, tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """So transformers can merge the experts of a checkpoint without reading them."""
    shape = func([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
    source = Joined(func, tuple(tensor.source for tensor in tensors), dim % len(shape))
    return LazyTensor(source, shape, tensors[0].dtype, tensors[0].device)


def _like(model: Tensor, source: Callable[[], Tensor], kind: type[LazyTensor]) -> LazyTensor:
    return kind(source, model.shape, model.dtype, model.device, model.stride())


def _run_dense(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyTensor, lambda tensor: tensor.source(), (args, kwargs))
    return func(*args, **kwargs)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    """A write through a view would reach only a temporary, so views are read-only too."""
    base = args[0]
    kind = SavedWeight if isinstance(base, SavedWeight) else LazyTensor
    # Autograd requires a view to be an inference tensor exactly when its base is one.
    with torch.inference_mode(base.is_inference()), torch.no_grad():
        if func in (aten.detach.default, aten.alias.default):
            return _like(base, base.source, kind)
        views = _run_dense(func, args, kwargs)
        return tree_map_only(Tensor, lambda view: _like(view, lambda: view, kind), views)
