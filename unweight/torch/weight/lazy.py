"""Tensors that know their shape, type and device, and make their values only when they are used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from unweight.torch import internals
from unweight.torch.internals import tree_leaves, tree_map_only

Handler = Callable[..., Any]
_handlers: dict[Any, Handler] = {}


def implements(*operators: Any) -> Callable[[Handler], Handler]:
    """Registers a way to run operators without dense values. It may return NotImplemented."""

    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(operators, handler))
        return handler

    return register


class LazyTensor(Tensor):
    """An operator that has no handler is run by torch on the dense values."""

    __torch_function__ = internals.disabled_torch_function

    @classmethod
    def _blank(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any
    ) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        internals.forbid_memory_access(tensor)
        return tensor

    def alias(self) -> Self:
        """Another tensor that stands for the same values."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """The dense values, which the caller must not change."""
        raise NotImplementedError

    def make_writable(self) -> Tensor:
        """The dense memory that this tensor and its aliases stand for from now on."""
        raise NotImplementedError

    def hold(self) -> Tensor:
        """Like `read`, but the memory is shared with aliases, and lasts as long as this tensor."""
        raise NotImplementedError

    def is_traced(self) -> bool:
        """Whether it is a compiler's symbol for a tensor, and has no values."""
        return False

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _handlers and (result := _handlers[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            # Autograd requires a view to be an inference tensor exactly when its base is one.
            with torch.inference_mode(args[0].is_inference()):
                return args[0].alias()
        if func.is_view and internals.is_composite(func):
            # In inference mode `to`, `contiguous` and the like arrive whole, and may do nothing.
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(args[0], LazyTensor) and not args[0].is_traced():
            return _views(args[0], lambda base: func(base, *args[1:], **kwargs))
        if func._opname.startswith("new_") and func.namespace == "aten":  # It reads no value.
            return func(
                torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs
            )
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot reshape an alias of a compressed weight in place")
        written = [(t.make_writable(), t) for t in _written(func, args, kwargs)]
        args, kwargs = tree_map_only(LazyTensor, lambda t: t.read(), (args, kwargs))
        result = func(*args, **kwargs)
        if written and isinstance(result, Tensor):
            return next((t for dense, t in written if result.is_set_to(dense)), result)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._set_data(value)

    def _set_data(self, value: Tensor) -> None:
        raise RuntimeError(f"a {type(self).__name__} of a compressed weight cannot be given data")

    # Writers of files and other libraries' kernels ask for memory in these ways.

    def data_ptr(self) -> int:
        return 0 if self.is_traced() or internals.is_being_traced() else self._export().data_ptr()

    def untyped_storage(self) -> Any:
        if self.is_traced() or internals.is_being_traced():
            return super().untyped_storage()
        return self._export().untyped_storage()

    def _export(self) -> Tensor:
        return self.hold()

    def __dlpack__(self, **options: Any) -> Any:
        return self.make_writable().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.hold().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        kind = type(self).__name__
        return f"{kind}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _written(func: Any, args: Any, kwargs: Any) -> list[LazyTensor]:
    """The lazy arguments that an operator writes to."""
    # The collectives' schemas do not say, and their names do.
    is_collective = func.namespace == "c10d" and func._opname.endswith("_")
    values = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (is_collective and not position)
    ]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, LazyTensor)]


class View(LazyTensor):
    """A view of a lazy tensor. It follows the base's values, and a write reaches the base."""

    _source: LazyTensor
    _take: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, source: LazyTensor, take: Callable[[Tensor], Tensor], layout: Tensor) -> Self:
        place = {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
        view = cls._blank(layout.shape, layout.dtype, source.device, **place)
        view._source, view._take = source, take
        return view

    def alias(self) -> Self:
        return self.of(self._source, self._take, self)

    def read(self) -> Tensor:
        return self._take(self._source.read())

    def make_writable(self) -> Tensor:
        return self._take(self._source.make_writable())

    def hold(self) -> Tensor:
        return self._take(self._source.hold())


def _views(base: LazyTensor, take: Callable[[Tensor], Any]) -> Any:
    with torch.inference_mode(base.is_inference()), torch.no_grad():
        memory = torch.empty(1 << 40, dtype=base.dtype, device="meta")
        layouts = take(memory.as_strided(base.shape, base.stride(), base.storage_offset()))
        source = base.alias()  # It stays with these values if `base.data` is assigned.
        if isinstance(layouts, Tensor):
            return View.of(source, take, layouts)
        source.hold()  # Or each piece would decode the whole.
        return [View.of(source, partial(_piece, take, i), t) for i, t in enumerate(layouts)]


def _piece(take: Callable[[Tensor], Sequence[Tensor]], number: int, base: Tensor) -> Tensor:
    return take(base)[number]


@implements(internals.BEFORE_SET_DATA)
def _before_set_data(target: Tensor, source: Tensor) -> bool:
    """`plain.data = lazy` takes the lazy tensor's storage, so that must then be real."""
    if isinstance(source, LazyTensor) and not isinstance(target, LazyTensor):
        internals.borrow_storage(source, source.make_writable())
    return bool(internals.BEFORE_SET_DATA.decompose(target, source))


internals.intercept_set_data(_before_set_data)
