"""Tensors that know their shape, type and device, and make their values only when they are used."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.torch import internals
from unweight.torch.internals import tree_leaves, tree_map_only
from unweight.torch.weight import memory
from unweight.torch.weight.store import Store

Handler = Callable[..., Any]
_handlers: dict[Any, Handler] = {}


def implements(*operators: Any) -> Callable[[Handler], Handler]:
    """Registers a way to run operators without dense values. It may return NotImplemented."""

    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(operators, handler))
        return handler

    return register


class LazyTensor(Tensor):
    """A tensor with no memory of its own. Torch runs unhandled operators on its dense values."""

    _is_param = False  # torch's mark, which makes `isinstance(weight, nn.Parameter)` true.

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

    def packed_store(self) -> Store | None:
        """The store of the weight that this is, or is a view of, while that is compressed."""
        return None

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
            if isinstance(args[0], LazyTensor):
                raise RuntimeError(
                    f"{func} cannot reshape an alias of a compressed weight in place"
                )
            if func.overloadpacket is torch.ops.aten.set_:  # It takes over the source's memory.
                return func(args[0], args[1].make_writable(), *args[2:], **kwargs)
        return _run_dense(func, args, kwargs)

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
        if self.is_traced() or internals.is_being_traced():
            return 0
        if store := self.packed_store():
            caller = memory.calling_package()
            if self._is_param and caller in memory.COMPARING_PACKAGES:
                return memory.Address(store)  # type: ignore[return-value]
            if self._is_param or caller not in memory.SAVING_PACKAGES:
                memory.expose(store)
        return self.hold().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        if self.is_traced() or internals.is_being_traced():
            return super().untyped_storage()
        store = self.packed_store()
        return self._storage_of(store, is_typed=False) if store else self.hold().untyped_storage()

    def storage(self) -> Any:
        store = self.packed_store()
        return self._storage_of(store, is_typed=True) if store else self.hold().storage()

    def _typed_storage(self) -> Any:
        if store := self.packed_store():
            memory.expose(store)
        return super()._typed_storage()  # type: ignore[no-untyped-call]

    def _storage_of(self, store: Store, is_typed: bool) -> memory.CompressedStorage:
        """A storage that counts compressed bytes for a parameter, and dense ones for an alias."""
        dense_bytes = math.prod(store.values.shape) * store.dtype.itemsize
        nbytes = store.values.nbytes if self._is_param else dense_bytes
        return memory.CompressedStorage(store, nbytes, super().untyped_storage(), is_typed)

    def is_shared(self) -> bool:
        return bool(self.untyped_storage().is_shared())

    def share_memory_(self) -> Self:
        if store := self.packed_store():
            store.move_to_shared_memory()
            store.is_shared = self.is_cpu
        else:
            self.hold().share_memory_()
        return self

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

    def __copy__(self) -> Tensor:
        return nn.Parameter(self, self.requires_grad) if self._is_param else self.alias()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.hold().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        kind = type(self).__name__
        return f"{kind}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is another library's kind of tensor, whose values only that library can read."""
    return not isinstance(tensor, LazyTensor) and internals.has_own_operators(tensor)


def _run_dense(func: Any, args: Any, kwargs: Any) -> Any:
    """Has torch run an operator on the dense values of its lazy arguments."""
    written = [(t.make_writable(), t) for t in _written(func, args, kwargs)]
    decoded: list[tuple[Tensor, LazyTensor]] = []

    def read(lazy: LazyTensor) -> Tensor:
        dense = lazy.read()
        if lazy.packed_store() and not lazy.is_traced():
            decoded.append((dense, lazy))
        return dense

    def keep_lazy(output: Tensor) -> Tensor:
        """`output`, as a lazy view if it is a view that the operator did not declare."""
        for dense, lazy in decoded:
            if output.dtype is dense.dtype and internals.is_alias_of(output, dense):
                layout = output.shape, output.stride(), output.storage_offset()
                return _views(lazy, lambda base: base.as_strided(*layout))  # type: ignore[no-any-return]  # noqa: B023
        return output

    args, kwargs = tree_map_only(LazyTensor, read, (args, kwargs))
    result = func(*args, **kwargs)
    if written and isinstance(result, Tensor):
        return next((t for dense, t in written if result.is_set_to(dense)), result)
    return tree_map_only(Tensor, keep_lazy, result) if decoded else result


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

    def packed_store(self) -> Store | None:
        return self._source.packed_store()


def _views(base: LazyTensor, take: Callable[[Tensor], Any]) -> Any:
    """The lazy view, or list of them, that `take` makes of `base`."""
    with torch.inference_mode(base.is_inference()), torch.no_grad():
        blank = torch.empty(1 << 40, dtype=base.dtype, device="meta")
        layouts = take(blank.as_strided(base.shape, base.stride(), base.storage_offset()))
        source = base.alias()  # It stays with these values if `base.data` is assigned.
        if isinstance(layouts, Tensor):
            return View.of(source, take, layouts)
        source.hold()  # Or each piece would decode the whole.
        return [View.of(source, partial(_piece, take, i), t) for i, t in enumerate(layouts)]


def _piece(take: Callable[[Tensor], Sequence[Tensor]], number: int, base: Tensor) -> Tensor:
    return take(base)[number]


@implements(internals.BEFORE_SET_DATA)
def _before_set_data(target: Tensor, source: Tensor) -> bool:
    """Gives `source` real memory before `plain.data = source` takes its storage."""
    if isinstance(source, LazyTensor) and not isinstance(target, LazyTensor):
        internals.borrow_storage(source, source.make_writable())
    return bool(internals.BEFORE_SET_DATA.decompose(target, source))


internals.intercept_set_data(_before_set_data)
internals.intercept_nested_lists(LazyTensor, _run_dense)
