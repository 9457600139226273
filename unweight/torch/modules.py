"""Linear and Embedding layers that keep their weight compressed."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.plans import AUTO, FULL_DECODE, Choice, check_resident, covers
from unweight.torch import ops
from unweight.torch.adoption import Adopted
from unweight.torch.lazy import FrozenWeight, LazyTensor, SavedWeight
from unweight.torch.matrix import Packed, PackedMatrix


class Compressed(Adopted):
    """Presents its packed weights under their own names, as attributes and in state dicts."""

    def _child_name(self, name: str) -> str | None:
        """Of the child that would hold the weight `name`."""
        return "packed" if name == "weight" else None

    def packed_weights(self) -> dict[str, Packed]:
        return {
            name.partition("_")[2] or "weight": child
            for name, child in self._modules.items()
            if isinstance(child, Packed)
        }

    @classmethod
    def _convert(cls, module: nn.Module, name: str, packed: Packed) -> Self:
        module._parameters.pop(name, None)
        converted = cls._adopt(module)
        converted._modules[converted._child_name(name) or name] = packed
        return converted

    def _restore(self, weights: dict[str, nn.Parameter]) -> None:
        """The inverse of `_convert`."""
        for name in weights:
            del self._modules[self._child_name(name) or name]
        for option in ("exact", "choices", "_can_fuse"):
            vars(self).pop(option, None)
        self._parameters = {**weights, **self._parameters}
        self._release()

    def __setattr__(self, name: str, value: Any) -> None:
        child = self._child_name(name)
        if child is None or child not in self._modules:
            super().__setattr__(name, value)
        elif isinstance(value, LazyTensor) and isinstance(value.source, Packed):
            self._modules[child] = value.source  # This is how layers are tied.
        else:
            self._modules[child] = _pack_like(self.packed_weights()[name], value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, packed in self.packed_weights().items():
            destination[prefix + name] = packed.snapshot().lazy(SavedWeight)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, errors = rest
        for name, packed in self.packed_weights().items():
            key = prefix + name
            weight = state_dict.pop(key, None)  # torch hands each module a dictionary of its own.
            if weight is None:
                missing_keys.append(key)
            elif weight.shape != packed.shape:
                errors.append(
                    f"size mismatch for {key}: {tuple(weight.shape)} is not {packed.shape}"
                )
            else:
                packed.take_values(_pack_like(packed, weight))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _pack_like(old: Packed, weight: Tensor) -> Packed:
    device, dtype = old.prototype.device, old.prototype.dtype
    source = weight.source if isinstance(weight, LazyTensor) else None
    if isinstance(source, Packed) and weight.dtype == torch.bfloat16:
        return source.snapshot().place(device, old.resident).to(dtype)
    narrowed = weight.detach().to(device, torch.bfloat16)
    if weight.dtype != torch.bfloat16 and not torch.equal(narrowed.to(weight), weight):
        raise ValueError(f"these {weight.dtype} weights would be rounded; convert them to BF16")
    return old.like(narrowed).to(dtype)


class MatrixLayer(Compressed):
    _overrides = False
    packed: PackedMatrix

    @property
    def weight(self) -> Tensor:
        """Read-only. Its shape, type and device are free; any real use decodes it."""
        if torch.compiler.is_compiling():
            return self.packed.forward()
        return self.packed.lazy(FrozenWeight)


class Linear(MatrixLayer, nn.Linear):  # type: ignore[override]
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
        layer = cls._convert(copy, "weight", packed)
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

    def plain_matrix(self, tokens: int) -> tuple[Tensor, int, int] | None:
        """The payload and its shape, if a call would do no more than the default product."""
        packed: Any = self._modules["packed"]
        pipeline, kernel, _ = self.choice_for(tokens)
        if pipeline == "full" or kernel != "auto" or self._parameters.get("bias", True) is not None:
            return None
        return packed._buffers["payload"], packed.rows, packed.columns

    def choice_for(self, tokens: int) -> Choice:
        if self.exact:
            return FULL_DECODE
        for batch_size, choice in self.choices:
            if covers(batch_size, tokens):
                return choice
        return AUTO


class Embedding(MatrixLayer, nn.Embedding):  # type: ignore[override]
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
