"""Reads the tables in which a model keeps its children, parameters and buffers."""

from torch import nn


def tables_of(model: nn.Module) -> nn.Module:
    """A bare module that shares the children, parameters and buffers of `model`.

    An attribute of `model` can hold it without a cycle, which would delay freeing the weights.
    """
    tables = nn.Module()
    for name in ("_modules", "_parameters", "_buffers"):
        vars(tables)[name] = vars(model)[name]
    return tables


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that make up the adapters of PEFT's layers."""
    return {
        module
        for parent in model.modules()
        for name in getattr(type(parent), "adapter_layer_names", ())
        if isinstance(child := parent._modules.get(name), nn.Module)
        for module in child.modules()
    }
