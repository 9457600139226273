"""A module as it was before one of our classes was swapped in."""

from typing import Any

from torch import nn


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before ours was swapped in.

    If someone has since derived another from ours, as a parametrization does, it is that one.
    """
    kind: type[nn.Module] = vars(type(module)).get("_plain_class", type(module))
    return kind


def stand_in(module: nn.Module, **replaced: Any) -> Any:
    """A module of the plain class that shares all with `module` but these attributes."""
    copy = object.__new__(getattr(module, "_plain_class", type(module)))
    vars(copy).update(vars(module), **replaced)
    return copy
