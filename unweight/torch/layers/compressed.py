"""What every layer with compressed parameters does when it is converted, assigned to or loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.torch.layers.class_swap import Swapped
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.parameter import (
    WHY_DENSE,
    CompressedParameter,
    pack_like,
    packed_of,
    rounded,
)
from unweight.torch.weight.store import Store


class CompressedLayer(Swapped):
    """A module with compressed weights among its parameters. Any of them may turn dense."""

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
                weight.make_dense("it was made trainable")
                return None
        except AttributeError:
            if type(weight) is CompressedParameter:
                raise
            return None  # Another thread has just made it a plain parameter.
        return packed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Does to each weight what `fn` does to a sample. It is behind `.to()` and `.float()`."""
        weights = self.compressed_parameters()
        for weight in weights.values():
            target = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
            if target.is_meta:
                weight.data = fn(weight.detach())
            elif (target.dtype, target.device) != (weight.dtype, weight.device):
                weight.convert(target.dtype, target.device)
            elif target.is_cpu and target.is_shared():
                weight.share_memory_()
        # Torch gets a twin without those weights, as other threads may be running this layer.
        others = {name: p for name, p in self._parameters.items() if name not in weights}
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _parameters=others)
        super(CompressedLayer, twin)._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._parameters.update(others)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Compresses a plain tensor that replaces a weight. A parameter is kept, so ties hold."""
        old = vars(self).get("_parameters", {}).get(name)
        if (packed := packed_of(old)) and isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                if (new := pack_like(packed, value)) is None:
                    raise ValueError(
                        f"these {value.dtype} weights would be rounded; convert them to BF16"
                    )
                value = CompressedParameter.of(rounded(new, old.dtype), old.store.name, old.dtype)
            elif not packed_of(value) and not value.is_meta:
                old.store.report("it was given a dense parameter")
                vars(value).setdefault(WHY_DENSE, old.store.why_dense)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in () if keep_vars else self.compressed_parameters().items():
            entry = destination[prefix + name]
            weight.store.entries[id(entry)] = entry

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Loads new values, which every alias sees but the entries of earlier state dicts."""
        for name, weight in self.compressed_parameters().items():
            if prefix + name in state_dict:
                store = weight.store
                old = Store(store.values, store.dtype, store.name)
                for entry in store.entries.values():
                    entry.store = old
                store.entries.clear()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def swap_out(self) -> None:
        for option in ("exact", "choices"):
            vars(self).pop(option, None)
        super().swap_out()

    def extra_repr(self) -> str:
        forms = (str(weight.packed) for weight in self.compressed_parameters().values())
        return ", ".join(filter(None, [super().extra_repr(), *forms]))
