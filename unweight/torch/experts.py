"""Compressed experts, for any module that has transformers' experts interface."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from unweight.torch.adoption import stand_in
from unweight.torch.backends import backend_of
from unweight.torch.backends.stacks import Stack
from unweight.torch.expert_stack import PackedStack
from unweight.torch.formulas import formula_of, gated
from unweight.torch.lazy import FrozenWeight
from unweight.torch.matrix import Packed
from unweight.torch.modules import Compressed
from unweight.torch.swiglu import is_untouched, may_fuse

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_GATE_THEN_UP = gated(("chunk", 0, 2, -1, "x"), ("chunk", 1, 2, -1, "x"))


def has_experts_interface(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def halves_of(module: Any, name: str) -> int:
    return 2 if name == "gate_up_proj" and not module.is_transposed else 1


def _is_plain_swiglu(module: Any) -> bool:
    extras = ("has_bias", "is_transposed", "has_post_expert_norm")
    if not module.has_gate or any(getattr(module, extra, False) for extra in extras):
        return False
    return bool(formula_of(module._apply_gate) == _GATE_THEN_UP)


class Experts(Compressed):
    """Plain SwiGLU experts run in one grouped kernel.

    Any others, and all under `exact` or autograd, are decoded for the implementation that the
    model's config names.
    """

    exact: bool
    _can_fuse: bool

    def _child_name(self, name: str) -> str | None:
        return f"packed_{name}" if name in STACK_NAMES else None

    @classmethod
    def _convert(cls, module: nn.Module, name: str, packed: Packed) -> "Experts":
        experts = super()._convert(module, name, packed)
        is_whole = experts.packed_weights().keys() == {"gate_up_proj", "down_proj"}
        experts._can_fuse = is_whole and _is_plain_swiglu(stand_in(experts))
        return experts

    def __getattr__(self, name: str) -> Any:
        packed = self.__dict__.get("_modules", {}).get(f"packed_{name}")
        return super().__getattr__(name) if packed is None else packed.lazy(FrozenWeight)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stacks: dict[str, Any] = self.packed_weights()
        if self._may_fuse(hidden_states, top_k_index, top_k_weights):
            if any(stack.unchecked for stack in stacks.values()):
                self.check(set(top_k_index.flatten().tolist()))
            backend = backend_of(stacks["down_proj"].payload)
            fused = backend.experts(*self.stacks(), hidden_states, top_k_index, top_k_weights)
            if fused is not None:
                return fused
        # A route to another rank's expert has no weight, so any of ours will do for it.
        top_k_index = top_k_index.clamp(0, next(iter(stacks.values())).experts - 1)
        # To ask a GPU which experts it wants would be to wait for it.
        wanted = top_k_index.unique().tolist() if top_k_index.is_cpu else None
        dense = {name: stack(wanted) for name, stack in stacks.items()}
        output: Tensor = stand_in(self, **dense).forward(hidden_states, top_k_index, top_k_weights)
        return output

    def _pair(self) -> tuple[Any, Any]:
        return self._modules["packed_gate_up_proj"], self._modules["packed_down_proj"]

    def stacks(self) -> tuple[Stack, Stack]:
        gate_up, down = self._pair()
        return _describe(gate_up), _describe(down)

    def check(self, experts: Collection[int]) -> None:
        for stack in self._pair():
            stack.check(experts)

    def _may_fuse(self, x: Tensor, chosen: Tensor, weights: Tensor) -> bool:
        if self.exact or not self._can_fuse or not (may_fuse(x) and may_fuse(weights)):
            return False
        gate_up: Any = self._modules["packed_gate_up_proj"]
        return (
            chosen.ndim == 2
            and chosen.numel() > 0
            and chosen.shape == weights.shape
            and x.shape == (len(chosen), gate_up.columns)
            and x.device == chosen.device == weights.device == gate_up.prototype.device
            and all(is_untouched(child) for child in self.children())
        )


def _describe(stack: PackedStack) -> Stack:
    where = stack.payloads if stack.is_tall else [stack.table()]
    return Stack(
        where, stack.experts, stack.rows // stack.halves, stack.columns, stack.resident == "huffman"
    )
