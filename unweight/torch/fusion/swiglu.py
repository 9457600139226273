"""Runs a SwiGLU MLP as two fused products."""

import itertools
from functools import partial
from typing import Any

from torch import Tensor, nn

from unweight.torch.backends import backend_of
from unweight.torch.guard import probe
from unweight.torch.guard.calls import call_obstacle, module_obstacle
from unweight.torch.guard.formulas import Symbol, formula_of, gated
from unweight.torch.guard.patches import patch_obstacle
from unweight.torch.guard.plain import plain_class, stand_in
from unweight.torch.guard.snapshot import Recognised, Snapshot
from unweight.torch.layers.class_swap import Swapped
from unweight.torch.layers.linear import Linear
from unweight.torch.packed import PackedWeight

Projections = tuple[Linear, Linear, Linear]  # Gate, up and down.
_PROBE_TOKENS = 4


def _find_projections(module: nn.Module) -> Projections | None:
    """The three, if all that `module` does is down(silu(gate(x)) * up(x))."""
    children = dict(module.named_children())
    linears = {name: child for name, child in children.items() if type(child) is Linear}
    if len(linears) != 3 or any(c._modules or module_obstacle("", c) for c in children.values()):
        return None
    stubs = {name: lambda x, name=name: Symbol((name, x.formula)) for name in linears}
    found = set()
    for mode in (False, True):
        copy = stand_in(module, training=mode, **stubs)
        before = [*map(id, vars(copy).values())]
        found.add(formula_of(type(copy).forward.__get__(copy)))
        if before != [*map(id, vars(copy).values())]:  # It keeps something of each call.
            return None
    for gate, up, down in itertools.permutations(linears):
        if found == {(down, gated((gate, "x"), (up, "x")))}:
            return linears[gate], linears[up], linears[down]
    return None


class _Fusion:
    """The projections of one unchanged module, and what probes have found of it."""

    def __init__(self, module: nn.Module, snapshot: Snapshot) -> None:
        is_patched = patch_obstacle(dict.fromkeys(map(plain_class, module.modules())))
        projections = None if is_patched else _find_projections(module)
        self.projections = (projections or ()) if snapshot.holds() else ()
        config = probe.settings_of(getattr(module, "config", None))
        self._kind = probe.kind_of(module), config, snapshot.functions
        self._verdicts: dict[Any, bool] = {}

    def passes_probe(self, module: nn.Module, weights: list[Any], like: Tensor) -> bool:
        """Whether the fused products have agreed with the module's own code, on such an input."""
        place = weights[0].format, like.device, like.dtype
        if (verdict := self._verdicts.get(place)) is None:
            compare = partial(_compare, module, weights, like)
            verdict = self._verdicts[place] = probe.passes(module, (self._kind, place), compare)
        return verdict


def _compare(module: nn.Module, weights: list[PackedWeight], like: Tensor) -> str | None:
    gate, up, down = weights
    x = probe.noise(1, _PROBE_TOKENS, gate.columns).to(like)
    actual = backend_of(gate).swiglu(gate, up, down, x)
    if actual is None:
        return f"cannot be compared, as the kernel refuses {_PROBE_TOKENS} tokens"
    return probe.complaint(probe.relative_error(actual.flatten(), probe.twin(module)(x).flatten()))


_fusion_of = Recognised(_Fusion, with_tensors=False)


class SwiGlu(Swapped):
    """A module that computed SwiGLU when it was compressed. Each call asks if it still does."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not call_obstacle(x := args[0]) and x.numel():
            tokens, fusion = x.numel() // x.shape[-1] if x.ndim else 0, _fusion_of(self)
            weights = [linear.fusable(tokens) for linear in fusion.projections]
            gate, up, down = weights or (None, None, None)
            if (
                gate
                and up
                and down
                and gate.shape == up.shape == (down.columns, *x.shape[-1:])
                and x.device == gate.device == up.device == down.device
                and gate.rows * down.rows
                and (fused := backend_of(gate).swiglu(gate, up, down, x)) is not None
                and fusion.passes_probe(self, weights, x)
            ):
                return fused
        return super().forward(*args, **kwargs)


def fuse_swiglus(model: nn.Module) -> None:
    """Bring every module up to date: it is fused if, and only if, it now qualifies."""
    for module in model.modules():
        if isinstance(module, SwiGlu):
            module.swap_out()
        if not isinstance(module, Swapped) and _find_projections(module):
            SwiGlu.swap_in(module)
