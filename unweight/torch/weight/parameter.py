"""A frozen parameter that stays compressed until something trains it or writes to it."""

import copy
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from unweight.plans import Choice
from unweight.torch import backends, internals
from unweight.torch.packed import PackedWeight, from_fields
from unweight.torch.weight import memory, ops
from unweight.torch.weight.frozen import FREEZE, REPLACED, Freeze, freeze_of, is_meant_to_train
from unweight.torch.weight.lazy import LazyTensor, implements, is_foreign
from unweight.torch.weight.store import Store, lock

aten = torch.ops.aten

WHY_DENSE = "_unweight_why_dense"  # The attribute that says why a plain parameter turned dense.
_OWN_ATTRIBUTES: tuple[str, ...] = ("store", "source", "_source", "_take", "_held", "_is_param")
_OWN_ATTRIBUTES += (WHY_DENSE, FREEZE, REPLACED)
# Functions that read a weight's `requires_grad` only to give it to its dense successor.
_COPYING_FUNCTIONS = frozenset(("_resize_token_embeddings",))  # Of transformers.


class CompressedParameter(LazyTensor):
    """A weight with a dense one's shape, type and device.

    `.data`, `detach` and a state dict give aliases, which are of this class too and share its
    `store`. One that has turned dense becomes a plain `nn.Parameter` in place when it next can, so
    that ties and optimizers still hold it. Until then it passes operators on to the dense memory.
    """

    store: Store

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
        """A plain parameter, for offloading libraries that call the class of the old one."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(
        cls, packed: PackedWeight, name: str = "weight", dtype: torch.dtype = torch.bfloat16
    ) -> "CompressedParameter":
        """A parameter with these values, which `dtype` must hold exactly."""
        with torch.inference_mode(False):
            return _parameter(Store(packed, dtype, name))

    @property
    def packed(self) -> PackedWeight | None:
        """Its compressed bytes, or None once it is dense."""
        return self.store.packed

    def alias(self) -> "CompressedParameter":
        return _alias(self.store)

    def read(self) -> Tensor:
        return self.store.read()

    def make_writable(self) -> Tensor:
        return self.store.make_dense("it was written to")

    def hold(self) -> Tensor:
        self._held = self.store.hold()
        return self._held

    def packed_store(self) -> Store | None:
        return self.store if self.store.packed else None

    def is_traced(self) -> bool:
        values = self.store.values
        return type(values if isinstance(values, Tensor) else values.payloads[0]) is not Tensor

    def become(self, other: Tensor) -> None:
        """Turn this very object into one with the values of `other`, compressed or not."""
        with lock, torch.inference_mode(False):
            if isinstance(other, LazyTensor):
                other = other.alias() if packed_of(other) else other.make_writable()
            new = nn.Parameter(other.detach(), False) if self._is_param else other.detach()
            Tensor.requires_grad_(new, _needs_gradient(self))
            vars(new).update(_flags(self))
            if freeze := freeze_of(self):
                keep_trainable(new, freeze)
            if not packed_of(new) and self.store.why_dense:
                vars(new)[WHY_DENSE] = self.store.why_dense
            internals.swap(self, new)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """Cast and move it in place. A cast turns it dense if it would be smaller so."""
        store = self.store
        if dtype.is_floating_point and dtype.itemsize >= torch.bfloat16.itemsize:
            packed = moved(self, device).packed
            assert packed
            if dtype is not store.dtype:
                packed = rounded(packed, dtype)
            if dtype is store.dtype or packed.nbytes <= self.numel() * dtype.itemsize:
                self.become(CompressedParameter.of(packed, store.name, dtype))
                return
        dense = self.read().to(device, dtype)
        store.report(f"it was cast to {str(dtype).removeprefix('torch.')}")
        self.become(dense)

    def make_dense(self, reason: str | None) -> None:
        """Turn it dense, and log why unless `reason` is None."""
        with lock:
            if not isinstance(self, CompressedParameter):
                return  # Another thread was first.
            dense = self.store.make_dense(reason)
            # Autograd may already have recorded one that requires a gradient.
            if self._is_param and not _needs_gradient(self):
                self.become(dense)

    @property
    def requires_grad(self) -> bool:
        freeze = freeze_of(self)
        if freeze and memory.calling_package() != "unweight" and not internals.is_being_traced():
            if sys._getframe(1).f_code.co_name in _COPYING_FUNCTIONS:
                return True
            if self.packed:
                freeze.was_seen = True
            else:
                self.make_dense(None)  # It was written to, so it need be frozen no longer.
        return _needs_gradient(self)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and self._is_param and not self.is_traced():
            self.make_dense("it was made trainable")
        vars(self).pop(FREEZE, None)  # From here on it is the user's choice.
        return Tensor.requires_grad_(self, mode)

    def _set_data(self, value: Tensor) -> None:
        if isinstance(value, LazyTensor) and not packed_of(value):
            value = value.make_writable()
        if self._is_param and self.packed and not packed_of(value):
            self.store.report(None if value.is_meta else "it was given dense data")
        self.become(value)

    def __getattr__(self, name: str) -> Tensor:
        """The inner tensors, as a compiler asks for them."""
        kind, _, number = name.partition("_")
        if kind != "inner" or not number.isdigit():
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        values = self.store.values
        return values if isinstance(values, Tensor) else values.payloads[int(number)]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packed = self.packed if self.is_traced() else self.store.runnable()
        if packed is None:
            return ["inner_0"], (self.dtype,)
        packed.check()
        payloads, layout, resident, _, parts = ops.fields_of(packed)
        names = [f"inner_{number}" for number in range(len(payloads))]
        return names, (self.dtype, layout, resident, packed.shape, parts)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *layout: Any) -> Tensor:
        dtype, *fields = context
        values = from_fields(list(inner.values()), *fields) if fields else inner["inner_0"]
        return _alias(Store(values, dtype, "weight"))

    def __deepcopy__(self, memo: Any) -> Tensor:
        if id(self) not in memo:
            store = copy.deepcopy(self.store, memo)
            flags = self.requires_grad, copy.copy(freeze_of(self))
            with torch.inference_mode(False):
                twin = _parameter(store, *flags) if self._is_param else _alias(store)
            memo[id(self)] = twin
        result: Tensor = memo[id(self)]
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a parameter compressed, and a state dict's entry as a dense tensor."""
        if self._is_param:
            return _parameter, (self.store, self.requires_grad, freeze_of(self))
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.packed is None or self.is_traced():
            return super().__repr__()
        return f"{super().__repr__()[:-1]}, {self.packed})"


def _reshaping(name: str) -> Callable[..., Tensor]:
    """The in-place method of that name, for which the weight first turns dense."""

    def reshape(self: CompressedParameter, *args: Any, **kwargs: Any) -> Tensor:
        self.make_dense("it was resized")
        result: Tensor = getattr(Tensor, name)(self, *args, **kwargs)
        return result

    return reshape


for _name in ("resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"):
    setattr(CompressedParameter, _name, _reshaping(_name))


def _alias(store: Store) -> CompressedParameter:
    alias = CompressedParameter._blank(store.values.shape, store.dtype, store.values.device)
    alias.store = store
    return alias


def _parameter(
    store: Store, requires_grad: bool = False, freeze: Freeze | None = None
) -> CompressedParameter:
    parameter = _alias(store)
    Tensor.requires_grad_(parameter, requires_grad)
    parameter._is_param = True
    if freeze:
        vars(parameter)[FREEZE] = freeze
    return parameter


def _needs_gradient(weight: Tensor) -> bool:
    """`requires_grad` as autograd sees it."""
    return bool(Tensor.requires_grad.__get__(weight))  # type: ignore[attr-defined]


def keep_trainable(parameter: Tensor, freeze: Freeze) -> None:
    """Make the successor of a frozen matrix trainable, or mark it likewise if it is compressed."""
    if not isinstance(parameter, CompressedParameter) or not parameter.packed:
        if parameter.is_floating_point() and not parameter.is_inference():
            parameter.requires_grad_()
    elif not parameter.requires_grad:
        vars(parameter)[FREEZE] = freeze


def _reduce_for_process(weight: CompressedParameter) -> Any:
    """How multiprocessing pickles a weight. A state dict's entry stays compressed too."""
    return weight.__reduce_ex__(None) if weight._is_param else (_alias, (weight.store,))


ForkingPickler.register(CompressedParameter, _reduce_for_process)


def _flags(tensor: Tensor) -> dict[str, Any]:
    """What other libraries have noted on a parameter."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def compress(dense: Tensor, packed: PackedWeight, name: str) -> CompressedParameter:
    """The parameter that takes the place of `dense`, whose values `packed` holds."""
    parameter = CompressedParameter.of(packed, name)
    vars(parameter).update(_flags(dense))
    if is_meant_to_train(dense):
        keep_trainable(parameter, Freeze(name))
    return parameter


def packed_of(tensor: Any) -> PackedWeight | None:
    """The bytes of a compressed parameter as they lie, or None for anything else."""
    return tensor.packed if isinstance(tensor, CompressedParameter) else None


def why_turned_dense(tensor: Tensor) -> str | None:
    """Why a parameter that was compressed is dense now, if that is known."""
    if isinstance(tensor, CompressedParameter):
        return tensor.store.why_dense
    return vars(tensor).get(WHY_DENSE)


def moved(weight: CompressedParameter, device: torch.device, non_blocking: bool = False) -> Store:
    """A store with the same values on `device`.

    Only bytes move between the host and a GPU. The host's copy is repacked for the GPU once, and
    stays so until it is run on the CPU.
    """
    store = weight.store
    assert isinstance(store.values, PackedWeight)
    if device.type != "cpu":
        format = backends.format_for(device, store.values.resident)
        store.values = backends.repack(store.values, format)
    return Store(store.values.to(device, non_blocking), store.dtype, store.name)


def narrowed(values: Tensor) -> Tensor | None:
    """The values as BF16, unless that would round any."""
    narrow = values.detach().to(torch.bfloat16)
    is_exact = values.dtype is torch.bfloat16 or torch.equal(narrow.to(values.dtype), values)
    return narrow if is_exact else None


def pack_like(old: PackedWeight, values: Tensor) -> PackedWeight | None:
    """`values` in the resident form of `old` and on its device, unless that would round them."""
    new = packed_of(values)
    if new and new.parts == old.parts:
        return backends.place(new, old.device, old.resident)
    if (narrow := narrowed(values)) is None:
        return None
    dense = narrow.read() if isinstance(narrow, LazyTensor) else narrow
    return backends.place(backends.cpu.pack(dense.cpu(), old.parts), old.device, old.resident)


def rounded(packed: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    """`packed` with its values rounded to `dtype`, which has 16 bits or more."""
    if dtype is not torch.float16:
        return packed
    # FP16 only drops low bits of tiny values and makes huge ones infinite, so BF16 holds these.
    dense = backends.decode(packed).to(dtype).to(torch.bfloat16)
    return backends.pack(dense, packed.resident, packed.parts)


def _has_bytes(weight: Any) -> bool:
    return packed_of(weight) is not None and not weight.is_traced()


@implements(aten._to_copy.default)
def _to_copy(weight: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    device = device or weight.device
    if device.type == "meta":
        return torch.empty(weight.shape, dtype=dtype or weight.dtype, device=device)
    if not _has_bytes(weight) or dtype not in (None, weight.dtype):
        return NotImplemented
    return _alias(moved(weight, device, options.get("non_blocking", False)))


@implements(aten.copy_.default)
def _copy(weight: Any, values: Tensor, non_blocking: bool = False) -> Any:
    """Compresses values that replace all of a weight's, as those of a state dict do."""
    if not _has_bytes(weight) or weight.requires_grad or values.shape != weight.shape:
        return NotImplemented
    packed = None if is_foreign(values) else pack_like(weight.packed, values.to(weight.dtype))
    if packed is None:
        return NotImplemented
    weight.store.replace(packed)
    return weight


@implements(aten._pin_memory.default)
def _pin_memory(weight: Any, device: Any = None) -> Any:
    if not _has_bytes(weight):
        return NotImplemented
    gpu = torch.accelerator.current_accelerator() or torch.device("cuda")
    format = backends.format_for(gpu, weight.packed.resident)
    pinned = backends.repack(weight.packed, format).with_payloads(Tensor.pin_memory)
    return _alias(Store(pinned, weight.dtype, weight.store.name))


@implements(aten.is_pinned.default)
def _is_pinned(weight: Any, device: Any = None) -> Any:
    return weight.packed.payloads[0].is_pinned() if _has_bytes(weight) else NotImplemented


@implements(aten.record_stream.default)
def _record_stream(weight: Any, stream: Any) -> Any:
    if not _has_bytes(weight):
        return NotImplemented
    for payload in weight.packed.payloads:
        aten.record_stream(payload, stream)
    return None


def _runnable(weight: Any) -> PackedWeight | None:
    if not isinstance(weight, CompressedParameter):
        return None
    return weight.packed if weight.is_traced() else weight.store.runnable()


@implements(aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *options: Any, **named: Any) -> Any:
    packed = _runnable(weight)
    if torch.is_grad_enabled() and (freeze := freeze_of(weight)):
        freeze.note_use()
    return NotImplemented if packed is None else ops.gather(packed, indices).to(weight.dtype)


@implements(torch.ops.unweight.linear.default)
def _linear(x: Tensor, weight: Any, bias: Tensor | None, *choice: Any) -> Any:
    packed = _runnable(weight)
    if packed is None:
        return NotImplemented
    if weight.is_traced() or type(x) is not Tensor:
        return ops.multiply_op(*ops.fields_of(packed), x, bias, *choice)
    return ops.multiply(packed, x, bias, Choice(*choice))
