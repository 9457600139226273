"""What every layer with compressed parameters does when it is converted, assigned to or loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.torch.layers.class_swap import Swapped
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.frozen import freeze_of
from unweight.torch.weight.lazy import LazyTensor, is_foreign
from unweight.torch.weight.parameter import (
    WHY_DENSE,
    CompressedParameter,
    keep_trainable,
    pack_like,
    packed_of,
    rounded,
)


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
            is_recording = torch.is_grad_enabled()
            if packed is None or (is_recording and weight.requires_grad):
                weight.make_dense("it was made trainable")
                return None
            if is_recording and (freeze := freeze_of(weight)):
                freeze.note_use()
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
            freeze = freeze_of(old)
            if not isinstance(value, nn.Parameter):
                if is_foreign(value):
                    raise TypeError(f"a {type(value).__name__} cannot be compressed; make it plain")
                if (new := pack_like(packed, value)) is None:
                    raise ValueError(
                        f"these {value.dtype} weights would be rounded; convert them to BF16"
                    )
                value = CompressedParameter.of(rounded(new, old.dtype), old.store.name, old.dtype)
                if freeze:
                    keep_trainable(value, freeze)
            elif not isinstance(value, LazyTensor) and not value.is_meta:
                old.store.report("it was given a dense parameter")
                vars(value).setdefault(WHY_DENSE, old.store.why_dense)
                if freeze and hasattr(value, "placements"):  # FSDP's shard copies requires_grad.
                    keep_trainable(value, freeze)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Loads new values. With `assign`, a new parameter is trained if the old one would be."""
        freezes = {name: freeze_of(weight) for name, weight in self.compressed_parameters().items()}
        super()._load_from_state_dict(*args, **kwargs)
        for name, freeze in freezes.items():
            if freeze:
                keep_trainable(getattr(self, name), freeze)

    def swap_out(self) -> None:
        for option in ("exact", "choices"):
            vars(self).pop(option, None)
        super().swap_out()

    def extra_repr(self) -> str:
        forms = (str(weight.packed) for weight in self.compressed_parameters().values())
        return ", ".join(filter(None, [super().extra_repr(), *forms]))
