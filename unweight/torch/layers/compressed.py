"""What every layer with compressed parameters does when it is converted, assigned to or loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.torch.layers.class_swap import Swapped
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.parameter import CompressedParameter, moved, pack_like, packed_of


class CompressedLayer(Swapped):
    """Its weights are ordinary entries among its parameters, and any of them may turn dense."""

    def compressed_parameters(self) -> dict[str, CompressedParameter]:
        parameters: dict[str, Any] = self._parameters
        return {name: p for name, p in parameters.items() if packed_of(p)}

    def runnable(self, name: str) -> PackedWeight | None:
        """The bytes of that parameter, ready for its device's kernels, or None if it is dense."""
        weight: Any = self._parameters.get(name)
        if type(weight) is not CompressedParameter:
            return None
        try:
            packed: PackedWeight | None = weight.store.runnable()
            if packed is None or (torch.is_grad_enabled() and weight.requires_grad):
                weight.make_dense("it is to be trained")
                return None
        except AttributeError:
            if type(weight) is CompressedParameter:
                raise
            return None  # Another thread has just made it a plain parameter.
        return packed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `.to()` and `.float()`. A new type changes only what the weights decode to."""
        kept = {}
        for name, weight in self.compressed_parameters().items():
            target = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if target.is_meta or not target.is_floating_point():
                weight.data = fn(weight.detach())
                continue
            if (target.dtype, target.device) != (weight.dtype, weight.device):
                store = moved(weight, target.device)
                assert store.packed
                weight.become(CompressedParameter.of(store.packed, store.name, target.dtype))
            kept[name] = weight
        self._parameters.update(dict.fromkeys(kept))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        finally:
            self._parameters.update(kept)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        """A parameter is kept as it is, so that ties hold. A plain tensor is compressed."""
        old = vars(self).get("_parameters", {}).get(name)
        if (packed := packed_of(old)) and isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                if (new := pack_like(packed, value)) is None:
                    raise ValueError(
                        f"these {value.dtype} weights would be rounded; convert them to BF16"
                    )
                value = CompressedParameter.of(new, old.store.name, old.dtype)
            elif not packed_of(value) and not value.is_meta:
                old.store.report("it was given a dense parameter")
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name, weight in self.compressed_parameters().items():
            if prefix + name in state_dict and (packed := weight.packed):
                # A state dict that was taken earlier keeps the old values.
                weight.become(CompressedParameter.of(packed, weight.store.name, weight.dtype))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def swap_out(self) -> None:
        for option in ("exact", "choices"):
            vars(self).pop(option, None)
        super().swap_out()

    def extra_repr(self) -> str:
        forms = (str(weight.packed) for weight in self.compressed_parameters().values())
        return ", ".join(filter(None, [super().extra_repr(), *forms]))
