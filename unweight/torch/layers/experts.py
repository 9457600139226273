"""Compressed experts, for any module that has transformers' experts interface."""

from typing import Any

import torch
from torch import Tensor, nn

from unweight.torch import backends
from unweight.torch.guard.calls import call_obstacle
from unweight.torch.guard.plain import stand_in
from unweight.torch.internals import is_transformed, is_watched
from unweight.torch.layers.compressed import CompressedLayer
from unweight.torch.layers.fused_experts import recognition_of
from unweight.torch.packed import PackedWeight

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")


def has_experts_interface(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def parts_of(module: Any, name: str) -> int:
    """How many matrices each expert of a stack has: two if gate's rows are followed by up's."""
    return 2 if name == "gate_up_proj" and not module.is_transposed else 1


class Experts(CompressedLayer):
    """A layer's experts, whose stacked weights stay compressed.

    Plain SwiGLU experts run in one grouped kernel. Any others, and all under `exact` or autograd,
    are decoded for the implementation that the model's config names.
    """

    exact = False

    def fusable(self) -> tuple[PackedWeight, PackedWeight] | None:
        """The stacks of gate and up, and of down, if the grouped kernel computes this module."""
        stacks = self.stacks_or_obstacle()
        return None if isinstance(stacks, str) else stacks

    def stacks_or_obstacle(self) -> tuple[PackedWeight, PackedWeight] | str:
        """As `fusable`, but with the reason in place of None. It follows the module's name."""
        if self.exact:
            return "is exact"
        gate_up, down = self.runnable("gate_up_proj"), self.runnable("down_proj")
        if not (gate_up and down):
            return "lacks a compressed gate_up_proj or down_proj"
        known = recognition_of(self)
        if known.obstacle:
            return known.obstacle
        experts, hidden, inner = down.shape
        if gate_up.device != down.device or gate_up.shape != (experts, 2 * inner, hidden):
            return "has stacks that do not fit each other"
        if not known.passes_probe(self, gate_up):
            return "disagrees with the grouped kernel"
        return gate_up, down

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
        # A stack that is pruned or parametrized leaves the table, and changes on every call.
        is_wrapped = sum(name in self._parameters for name in STACK_NAMES) < 2
        if stacks and not is_wrapped and recognition_of(self).reads_only_routed:
            # A route to no expert, as to another rank's, adds nothing.
            inside = chosen.clamp(0, next(iter(stacks.values())).shape[0] - 1)
            chosen, weights = inside, weights.masked_fill(inside != chosen, 0)
            # To ask a GPU which experts it wants is to wait for it.
            skips = backends.backend_of(next(iter(stacks.values()))).SKIPS_EXPERTS
            is_readable = backends.stock.may_wait_for(chosen) and not is_watched(chosen)
            if skips and is_readable and not is_transformed():
                wanted = chosen.cpu().unique().tolist()
        dense = {
            name: backends.backend_of(packed).decode(packed, wanted).to(getattr(self, name).dtype)
            if wanted is not None
            else getattr(self, name).clone()
            for name, packed in stacks.items()
        }
        # The plain class lacks the properties that compute these.
        dense |= {name: getattr(self, name) for name in getattr(self, "parametrizations", ())}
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
