"""Linear and Embedding layers that keep their weight compressed."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.plans import AUTO, FULL_DECODE, Choice, check_resident, covers
from unweight.torch import ops
from unweight.torch.lazy import FrozenWeight, LazyTensor, SavedWeight
from unweight.torch.matrix import PackedMatrix


class Compressed(nn.Module):
    """Presents the packed matrix as `.weight`, and as "weight" in state dicts."""

    packed: PackedMatrix
    _plain_class: type[nn.Module]

    @classmethod
    def _convert(cls, module: nn.Module, packed: PackedMatrix) -> Self:
        """Change a stock layer into this class in place: its hooks and references to it hold."""
        if not isinstance(module, cls):
            del module._parameters["weight"]
            module.__class__ = _combine(type(module), cls)
        module.packed = packed
        assert isinstance(module, cls)
        return module

    def _restore(self, weight: nn.Parameter) -> None:
        """The inverse of `_convert`."""
        del self.packed
        for option in ("exact", "choices"):
            vars(self).pop(option, None)
        self._parameters = {"weight": weight, **self._parameters}
        self.__class__ = self._plain_class  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A combined class has no name that pickle could look up.
        ours = next(kind for kind in type(self).__mro__ if Compressed in kind.__bases__)
        return _blank, (self._plain_class, ours), self.__getstate__()  # type: ignore[no-untyped-call]

    @property
    def weight(self) -> Tensor:
        """Read-only. Its shape, type and device are free; any real use decodes it."""
        if torch.compiler.is_compiling():
            return self.packed.forward()
        return self.packed.lazy(FrozenWeight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, LazyTensor) and isinstance(value.source, PackedMatrix):
            self.packed = value.source  # This is how layers are tied.
        else:
            self.packed = self._pack(value)

    def _pack(self, weight: Tensor) -> PackedMatrix:
        device, dtype = self.packed.payload.device, self.packed.prototype.dtype
        source = weight.source if isinstance(weight, LazyTensor) else None
        if isinstance(source, PackedMatrix) and weight.dtype == torch.bfloat16:
            return source.snapshot().place(device, self.packed.resident).to(dtype)
        narrowed = weight.detach().to(device, torch.bfloat16)
        if weight.dtype != torch.bfloat16 and not torch.equal(narrowed.to(weight), weight):
            raise ValueError(f"these {weight.dtype} weights would be rounded; convert them to BF16")
        return PackedMatrix.from_dense(narrowed, self.packed.resident).to(dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.packed.snapshot().lazy(SavedWeight)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, errors = rest
        key, shape = prefix + "weight", (self.packed.rows, self.packed.columns)
        weight = state_dict.pop(key, None)  # torch hands each module a dictionary of its own.
        if weight is None:
            missing_keys.append(key)
        elif weight.shape != shape:
            errors.append(f"size mismatch for {key}: {tuple(weight.shape)} is not {shape}")
        else:
            self.packed.payload = self._pack(weight).payload
        super()._load_from_state_dict(state_dict, prefix, *rest)


_combined: dict[type, type] = {}


def _combine(plain: type[nn.Module], ours: type[Compressed]) -> Any:
    """A subclass of a stock layer stays first, so that its `super().forward` reaches ours."""
    if plain is ours._plain_class:
        return ours
    if plain not in _combined:
        _combined[plain] = type(plain.__name__, (plain, ours), {"_plain_class": plain})
    return _combined[plain]


def _blank(plain: type[nn.Module], ours: type[Compressed]) -> Any:
    return object.__new__(_combine(plain, ours))


class Linear(Compressed, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` whose BF16 weight stays compressed. Make one with `Linear.from_linear`."""

    _plain_class = nn.Linear
    exact: bool
    choices: tuple[tuple[int, Choice], ...] = ()  # From a plan, by ascending batch size.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make an unweight.Linear with unweight.Linear.from_linear(linear)")

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, resident: str = "palette", exact: bool = False
    ) -> "Linear":
        """A compressed copy of `linear`, whose weight must be BF16.

        `resident` is "palette", or "huffman" for a tenth less memory and less speed.
        With `exact`, each call decodes the weight and runs torch's own matmul, so that the output
        is identical to `linear`'s and not only the weights.
        """
        check_resident(resident)
        packed = PackedMatrix.from_dense(linear.weight, resident)
        copy = nn.Linear(1, 1, bias=False, device="meta").train(linear.training)
        copy.out_features, copy.in_features = linear.weight.shape
        if linear.bias is not None:
            copy.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        layer = cls._convert(copy, packed)
        layer.exact = exact
        return layer

    def forward(self, input: Tensor) -> Tensor:
        # Attribute look-ups on a module fall through to a slow __getattr__; its tables do not.
        packed: Any = self._modules["packed"]
        payload, parameters = packed._buffers["payload"], self._parameters
        # Pruning and parametrizations move the bias out of the table.
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if torch._C._is_any_autocast_enabled():
            input = _autocast(input)
        choice = self.choice_for(input.numel() // max(1, packed.columns) if self.choices else 0)
        return ops.linear(payload, packed.rows, packed.columns, input, bias, choice)

    def choice_for(self, tokens: int) -> Choice:
        if self.exact:
            return FULL_DECODE
        for batch_size, choice in self.choices:
            if covers(batch_size, tokens):
                return choice
        return AUTO


class Embedding(Compressed, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` that decodes only the rows that are looked up."""

    _plain_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        packed = self.packed
        rows = ops.gather(packed.payload, packed.rows, packed.columns, input)
        return rows.to(packed.prototype.dtype)


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
