"""Decides whether the grouped kernel computes a module of experts, and probes it."""

from typing import Any

import torch
from torch import nn

from unweight.torch import backends
from unweight.torch.guard import probe
from unweight.torch.guard.calls import module_obstacle
from unweight.torch.guard.formulas import formula_of, gated
from unweight.torch.guard.patches import patch_obstacle
from unweight.torch.guard.plain import plain_class, stand_in
from unweight.torch.guard.snapshot import Recognised, Snapshot
from unweight.torch.packed import PackedWeight

_GATE_THEN_UP = gated(("chunk", 0, 2, -1, "x"), ("chunk", 1, 2, -1, "x"))
_REQUIRED_FLAGS = {"has_gate", "is_concatenated"}
_KNOWN_FLAGS = _REQUIRED_FLAGS | {"training", "exact", "_is_expert_parallel", "_is_hf_initialized"}
# The probe's experts, their sizes, and each token's routes. The last expert has none.
_COUNT, _HIDDEN, _INNER = 6, 128, 128
_ROUTES = [[0, 1, 2], [4, 2, 0], [3, 4, 1], [2, 3, 4], [1, 0, 3]]


def _structure_obstacle(module: Any) -> str | None:
    """What `module` has, or lacks, that plain SwiGLU experts do not."""
    flags = {name for name, value in vars(module).items() if value is True}
    parts = {*module._modules, *module._buffers, *module._parameters}
    if unknown := (flags - _KNOWN_FLAGS) | (parts - {"act_fn", "gate_up_proj", "down_proj"}):
        return f"has {min(unknown)}"
    if missing := _REQUIRED_FLAGS - flags:
        return f"lacks {min(missing)}"
    for path, child in module.named_children():
        if reason := module_obstacle(path, child):
            return f"is not fused, as {reason}"
    if formula_of(stand_in(module)._apply_gate) != _GATE_THEN_UP:
        return "has a gate that is not SwiGLU"
    return None


def _compare(module: nn.Module, like: PackedWeight) -> str | None:
    """Runs the kernel and the module's own code on small experts, as its own would be decoded."""
    device = like.device
    gate_up = probe.noise(_COUNT, 2 * _INNER, _HIDDEN, seed=1).to(device) / _HIDDEN**0.5
    down = probe.noise(_COUNT, _HIDDEN, _INNER, seed=2).to(device) / _INNER**0.5
    chosen = torch.tensor(_ROUTES, device=device)
    sizes = torch.tensor([[0.25], [1], [1], [4], [64]], dtype=torch.bfloat16, device=device)
    x = probe.noise(len(chosen), _HIDDEN, seed=3).to(device) * sizes
    inputs = x, chosen, probe.noise(*chosen.shape, seed=4).to(device).sigmoid()
    stacks = backends.pack(gate_up, like.resident, 2), backends.pack(down, like.resident)
    actual = backends.backend_of(like).experts(*stacks, *inputs)
    if actual is None:
        return None  # This device has no such kernel, so every call is decoded.
    gate_up[-1] = down[-1] = torch.nan  # An expert with no route is never decoded.
    own = stand_in(probe.twin(module), gate_up_proj=gate_up, down_proj=down, num_experts=_COUNT)
    return probe.complaint(probe.relative_error(actual, type(own).forward(own, *inputs)))


class Recognition:
    """What is known of one unchanged module of experts."""

    def __init__(self, module: Any, snapshot: Snapshot) -> None:
        patch = patch_obstacle(dict.fromkeys(map(plain_class, module.modules())), snapshot.settings)
        self.reads_only_routed = patch is None
        self.obstacle = f"is not fused, as {patch}" if patch else _structure_obstacle(module)
        config = probe.settings_of(getattr(module, "config", None))
        self._kind = probe.kind_of(module), config, snapshot.functions
        self._verdicts: dict[Any, bool] = {}

    def passes_probe(self, module: nn.Module, like: PackedWeight) -> bool:
        """Whether the kernel for that weight's format has agreed with the module's own code."""
        place = like.format, like.device
        if place not in self._verdicts:
            kind = self._kind, place
            self._verdicts[place] = probe.passes(module, kind, lambda: _compare(module, like))
            self.reads_only_routed &= self._verdicts[place]
        return self._verdicts[place]


recognition_of = Recognised(Recognition, with_tensors=False)
