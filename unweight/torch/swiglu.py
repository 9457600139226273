"""Runs a dense SwiGLU network as two fused products."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from unweight.torch import ops
from unweight.torch.adoption import Adopted, stand_in
from unweight.torch.backends import backend_of
from unweight.torch.formulas import Symbol, formula_of, gated
from unweight.torch.modules import Linear


def is_untouched(module: nn.Module) -> bool:
    """Whether skipping a call to it would bypass nothing that someone has attached."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def may_fuse(x: Tensor) -> bool:
    """Whether nothing is watching the steps that a fused kernel would hide."""
    return not (
        ops.is_traced(x)
        or (x.requires_grad and torch.is_grad_enabled())
        or torch._C._is_any_autocast_enabled()
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
    )


class SwiGlu(Adopted):
    """A module that is known to compute down(silu(gate(x)) * up(x))."""

    _projections: tuple[Linear, Linear, Linear]
    _children: tuple[tuple[str, nn.Module], ...]  # As they were when that was found out.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and may_fuse(x := args[0]):
            matrices = self.fusable_matrices(x.numel() // max(1, self._projections[0].in_features))
            if (
                matrices
                and x.numel()
                and x.shape[-1:] == (matrices[0][2],)
                and x.device == matrices[0][0].device
            ):
                fused = backend_of(matrices[0][0]).swiglu(matrices, x)
                if fused is not None:
                    return fused
        return super().forward(*args, **kwargs)

    def fusable_matrices(self, tokens: int) -> list[tuple[Tensor, int, int]] | None:
        """Gate, up and down, unless a hook, an adapter, a bias or a plan needs them run apart."""
        for name, child in self._children:
            if self._modules.get(name) is not child or not is_untouched(child):
                return None
        matrices = [linear.plain_matrix(tokens) for linear in self._projections]
        return [m for m in matrices if m] if all(matrices) else None

    def _release(self) -> None:
        del self._projections, self._children
        super()._release()


def fuse_swiglus(model: nn.Module) -> None:
    """Bring every module up to date: it is fused if, and only if, it now qualifies."""
    for module in model.modules():
        if isinstance(module, SwiGlu):
            module._release()
        if not isinstance(module, Adopted) and (projections := _find_projections(module)):
            fused = SwiGlu._adopt(module)
            fused._projections, fused._children = projections, tuple(module.named_children())


def _find_projections(module: nn.Module) -> Any:
    linears = {n: child for n, child in module.named_children() if type(child) is Linear}
    others = [child for n, child in module.named_children() if n not in linears]
    if len(linears) != 3 or any(child._modules or not is_untouched(child) for child in others):
        return None
    stubs = {name: lambda x, name=name: Symbol((name, x.formula)) for name in linears}
    found = {formula_of(stand_in(module, training=mode, **stubs).forward) for mode in (False, True)}
    for gate, up, down in itertools.permutations(linears):
        if found == {(down, gated((gate, "x"), (up, "x")))}:
            return linears[gate], linears[up], linears[down]
    return None
