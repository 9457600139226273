"""Says when a fast path may run in place of torch's own steps.

Each `*_obstacle` function returns the reason to step aside, or None.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from unweight.torch.guard.patches import is_stock_method
from unweight.torch.internals import (
    builtin_linear,
    forward_hooks,
    has_global_hooks,
    is_autocast_enabled,
    is_recorded,
    is_transformed,
    is_under_mode,
)

_LINEAR_FORWARD = nn.Linear.forward if is_stock_method(nn.Linear, "forward") else None
_PLAIN_TYPES = (Tensor, nn.Parameter)


def linear_obstacle(x: Any) -> str | None:
    """Why even one product must be left to `nn.Linear.forward`."""
    if nn.Linear.forward is not _LINEAR_FORWARD or F.linear is not builtin_linear:
        return "torch's Linear is patched"
    if is_transformed():
        return "a function transform or forward-mode autograd is active"
    if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
        return "the input is not a plain tensor"
    if is_compiling():  # Its own modes and tensor types are no obstacle.
        return None
    if type(x) not in _PLAIN_TYPES or x.is_neg():
        return "the input is not a plain tensor"
    if is_under_mode():
        return "a torch mode is watching the operators"
    return None


def call_obstacle(x: Any) -> str | None:
    """Why a call with this input cannot hide its steps. Parameters' gradients are the caller's."""
    if is_recorded():
        return "the call is being compiled or traced"
    if reason := linear_obstacle(x):
        return reason
    if x.requires_grad and torch.is_grad_enabled():
        return "autograd is recording"
    if is_autocast_enabled():
        return "autocast is on"
    if has_global_hooks():
        return "a global module hook is registered"
    return None


def module_obstacle(
    path: str, module: nn.Module, is_inert: Callable[[Any], bool] = lambda hook: False
) -> str | None:
    """What has been attached to `module` that skipping its call would bypass."""
    for hook in forward_hooks(module):
        if not is_inert(hook):
            name = getattr(hook, "__qualname__", type(hook).__name__)
            return f"{path} has the forward hook {name}"
    for name, value in vars(module).items():
        if callable(getattr(type(module), name, None)) and not is_inert(value):
            return f"{path} has its own {name}"
    return None
