"""Compressed experts, for any module that has transformers' experts interface."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unweight.torch import backends
from unweight.torch.guard.calls import call_obstacle, module_obstacle
from unweight.torch.guard.formulas import formula_of, gated
from unweight.torch.guard.patches import patch_obstacle
from unweight.torch.guard.plain import plain_class, stand_in
from unweight.torch.guard.snapshot import Recognised, Snapshot
from unweight.torch.internals import is_watched
from unweight.torch.layers.compressed import CompressedLayer
from unweight.torch.packed import PackedWeight

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_GATE_THEN_UP = gated(("chunk", 0, 2, -1, "x"), ("chunk", 1, 2, -1, "x"))


def has_experts_interface(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def parts_of(module: Any, name: str) -> int:
    """Two if each expert of that stack has gate's rows followed by up's, and else one."""
    return 2 if name == "gate_up_proj" and not module.is_transposed else 1


class _Known(NamedTuple):
    is_stock: bool  # Then it reads only the experts that are routed to.
    is_swiglu: bool


def _recognise(module: Any, snapshot: Snapshot) -> _Known:
    if patch_obstacle(dict.fromkeys(map(plain_class, module.modules())), snapshot.settings):
        return _Known(False, False)
    extras = ("has_bias", "is_transposed", "has_post_expert_norm")
    is_swiglu = (
        module.has_gate
        and not any(getattr(module, extra, False) for extra in extras)
        and not any(module_obstacle(*child) for child in module.named_children())
        and formula_of(stand_in(module)._apply_gate) == _GATE_THEN_UP
    )
    return _Known(True, is_swiglu)


_known = Recognised(_recognise, with_tensors=False)


class Experts(CompressedLayer):
    """Plain SwiGLU experts run in one grouped kernel.

    Any others, and all under `exact` or autograd, are decoded for the implementation that the
    model's config names.
    """

    exact = False

    def fusable(self) -> tuple[PackedWeight, PackedWeight] | None:
        """The stacks of gate and up, and of down, if the grouped kernel computes this module."""
        if self.exact or not _known(self).is_swiglu:
            return None
        gate_up, down = self.runnable("gate_up_proj"), self.runnable("down_proj")
        if not (gate_up and down) or gate_up.device != down.device:
            return None
        experts, hidden, inner = down.shape
        return (gate_up, down) if gate_up.shape == (experts, 2 * inner, hidden) else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        stacks = None if any(map(call_obstacle, inputs)) else self.fusable()
        if stacks and _fit(stacks[0], *inputs):
            fused = backends.backend_of(stacks[0]).experts(*stacks, *inputs)
            if fused is not None:
                return fused
        return self._run_decoded(*inputs)

    def _run_decoded(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        stacks = {name: packed for name in STACK_NAMES if (packed := self.runnable(name))}
        wanted = None
        if stacks and _known(self).is_stock:
            # A route to no expert, as to another rank's, adds nothing.
            inside = chosen.clamp(0, next(iter(stacks.values())).shape[0] - 1)
            chosen, weights = inside, weights.masked_fill(inside != chosen, 0)
            # To ask a GPU which experts it wants would be to wait for it.
            wanted = chosen.unique().tolist() if chosen.is_cpu and not is_watched(chosen) else None
        dense = {
            name: backends.backend_of(packed).decode(packed, wanted).to(getattr(self, name).dtype)
            if wanted is not None
            else getattr(self, name).clone()
            for name, packed in stacks.items()
        }
        layer = stand_in(self, **dense)
        output: Tensor = type(layer).forward(layer, x, chosen, weights)
        return output


def _fit(gate_up: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor) -> bool:
    return (
        chosen.ndim == 2
        and chosen.numel() > 0
        and not chosen.is_floating_point()
        and chosen.shape == weights.shape
        and x.shape == (len(chosen), gate_up.columns)
        and x.device == chosen.device == weights.device == gate_up.device
    )
