"""Gives a model what goes with its compressed layers."""

from torch import nn

from unweight.integrations.footprint import correct_footprints
from unweight.torch.explain import record
from unweight.torch.fusion.prefetch_hooks import update_prefetch_hooks
from unweight.torch.fusion.swiglu import fuse_swiglus
from unweight.torch.weight.frozen import watch_training
from unweight.torch.weight.sharing import watch_sharing


def connect(model: nn.Module) -> None:
    """Update a model's fusions, hooks and footprint, after layers were compressed or made plain."""
    fuse_swiglus(model)
    update_prefetch_hooks(model)
    correct_footprints(model)
    watch_training(model)
    watch_sharing(model)
    record(model, "layers", f"the native engine does not know {type(model).__name__}")
