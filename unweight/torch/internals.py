"""All that we need of torch and cannot get through a public interface.

No other module names anything private in torch, but for the tables of an `nn.Module`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._jit_internal import is_scripting as is_scripting
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._device import DeviceContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

EXTENSION_FILE: str = torch._C.__file__
builtin_gelu = torch._C._nn.gelu
builtin_linear = torch._C._nn.linear
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
is_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
to_dlpack = torch._C._to_dlpack
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
without_modes: Callable[[], Any] = _disable_current_modes

# The one operator that sees both sides of an assignment to `.data`.
BEFORE_SET_DATA: Any = torch.ops.aten._has_compatible_shallow_copy_type.default

# The attributes by which tracers and memory trackers tell storages apart.
STORAGE_IDENTITY = ("_cdata", "_weak_ref")

_library = torch.library.Library("aten", "IMPL")
_collectives = torch.library.Library("c10d", "IMPL")


class PassiveMode(TorchDispatchMode):
    """A mode of our own that changes no result, and need not see the work of our kernels."""


def _has_dispatch_mode() -> bool:
    """Whether a dispatch mode other than ours is active."""
    return not all(isinstance(mode, PassiveMode) for mode in _get_current_dispatch_mode_stack())


def current_cuda_stream(ordinal: int) -> int:
    """The handle of that GPU's current stream, with no `torch.cuda.Stream` built around it."""
    if not torch.cuda._initialized:
        torch.cuda.init()
    return torch._C._cuda_getCurrentRawStream(ordinal)


def is_recorded() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is recording the operators."""
    return is_compiling() or _is_tracing()


def is_being_traced() -> bool:
    """Whether the caller is a compiler's own code, which looks at tensors and never reads them."""
    return is_recorded() or torch._guards.TracingContext.try_get() is not None


def is_watched(x: Tensor) -> bool:
    """Whether a tracer, a mode or a tensor subclass has to see what is done with `x`."""
    if is_recorded() or type(x) is not Tensor:
        return True
    return _len_torch_dispatch_stack() > 0 and _has_dispatch_mode()


def is_transformed() -> bool:
    """Whether a function transform, such as `vmap`, or forward-mode autograd is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_under_mode() -> bool:
    """Whether a dispatch mode or a function mode is active, other than a default device."""
    if _len_torch_dispatch_stack() and _has_dispatch_mode():
        return True
    return _is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext
        for mode in torch.overrides._get_current_function_mode_stack()
    )


_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def forward_hooks(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def copy_call_hooks(source: nn.Module, copy: nn.Module) -> None:
    """Give `copy` the hooks around `source`'s passes.

    Left out are those that only compute its weight, and ours, which serve its place in a model.
    """

    def is_kept(hook: object) -> bool:
        is_ours = str(getattr(hook, "__module__", "")).startswith("unweight.")
        return not (is_ours or isinstance(hook, _WEIGHT_HOOKS))

    for table in _HOOK_TABLES:
        hooks = getattr(source, table).items()
        getattr(copy, table).update((key, hook) for key, hook in hooks if is_kept(hook))
    copy._is_full_backward_hook = source._is_full_backward_hook


def intercept_set_data(handler: Callable[[Tensor, Tensor], bool]) -> None:
    """Have `handler` see each assignment to `.data`, which autograd hides from subclasses."""
    for kind in ("CPU", "CUDA", "MPS", "XPU", "HPU", "XLA", "PrivateUse1"):
        _library.impl(BEFORE_SET_DATA, handler, f"Autograd{kind}")


def intercept_nested_lists(kind: type[Tensor], handler: Callable[[Any, Any, Any], Any]) -> None:
    """Send `scatter` and `gather` to `handler` if a tensor of that class is in their lists.

    The dispatcher does not look inside a list of lists, and these two take the memory in theirs.
    """

    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, kind) for leaf in tree_leaves(args)):
            return handler(operator, args, kwargs)
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    for name in ("scatter_", "gather_") if torch.distributed.is_available() else ():
        operator = getattr(torch.ops.c10d, name).default
        _collectives.impl(operator, partial(kernel, operator), "BackendSelect", with_keyset=True)


def is_composite(operator: Any) -> bool:
    """Whether torch defines `operator` by other operators."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(operator.has_kernel_for_dispatch_key(key))


def forbid_memory_access(tensor: Tensor) -> None:
    """Make native code that asks for the tensor's address raise, and not get a null one."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def has_other_users(tensor: Tensor) -> bool:
    """Whether another tensor or process may see the memory of a plain tensor."""
    storage = tensor.untyped_storage()
    # `tensor` and `storage` are two of its users.
    return storage.is_shared() or torch._C._storage_Use_Count(storage._cdata) > 2


def has_own_operators(tensor: Tensor) -> bool:
    """Whether its class redefines torch's operators, so that its memory need not be its values."""
    kind: Any = type(tensor)
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    stock = Tensor.__torch_function__.__func__, disabled_torch_function  # type: ignore[attr-defined]
    return function not in stock or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def borrow_storage(wrapper: Tensor, dense: Tensor) -> None:
    """Give a tensor subclass that has no memory that of `dense`, unseen by autograd."""
    is_inference = wrapper.is_inference()
    same_version = torch.autograd.grad_mode._unsafe_preserve_version_counter(
        () if is_inference else (wrapper,)
    )
    with no_dispatch(), torch.inference_mode(is_inference), torch.no_grad(), same_version:
        Tensor.set_(
            wrapper, dense.untyped_storage(), dense.storage_offset(), dense.shape, dense.stride()
        )


def swap(tensor: Tensor, other: Tensor) -> None:
    """Exchange two tensors' contents and classes, so that all who hold one now hold the other.

    `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference, as any has once
    it was compiled.
    """
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
