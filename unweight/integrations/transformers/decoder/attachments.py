"""Finds what has been attached to a transformers module that a fast path would bypass."""

from typing import Any

from torch import nn

from unweight.integrations.footprint import Footprint
from unweight.torch.fusion.prefetch_hooks import Prefetcher
from unweight.torch.guard.calls import module_obstacle

CAPTURED_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
# transformers leaves these behind. They do nothing unless outputs are being captured.
_CAPTURE_HOOK = "transformers.utils.output_capturing", "output_capturing_hook"


def _is_inert(attached: Any) -> bool:
    names = getattr(attached, "__module__", None), getattr(attached, "__name__", None)
    is_ours = isinstance(getattr(attached, "__self__", attached), Footprint | Prefetcher)
    return is_ours or names == _CAPTURE_HOOK


def attachment(path: str, module: nn.Module) -> str | None:
    """The hook or the replaced method of `module`, if it has one."""
    # Kernels from the Hub replace functions through modules that are not children.
    for each in (module, *vars(module).get("_kernel_funcs", {}).values()):
        if reason := module_obstacle(path, each, _is_inert):
            return reason
    return None
