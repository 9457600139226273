"""Swaps a module's class in place, so that its hooks and all references to it still hold."""

from typing import Any, ClassVar, Self

from torch import nn

from unweight.torch.guard.plain import plain_class


class Swapped(nn.Module):
    """A class that is combined with a module's own.

    A direct subclass says, with `_overrides`, whether it goes before the module's own class. If
    not, it derives from a stock layer, and a subclass's `super().forward` reaches it.
    """

    _plain_class: ClassVar[type[nn.Module]]
    _our_class: ClassVar[type["Swapped"]]
    _overrides: ClassVar[bool] = True

    @classmethod
    def swap_in(cls, module: nn.Module) -> Self:
        if not isinstance(module, cls):
            module.__class__ = _combine(type(module), cls)
        assert isinstance(module, cls)
        return module

    def swap_out(self) -> None:
        self.__class__ = plain_class(self)  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A combined class has no name that pickle could look up.
        ours = getattr(self, "_our_class", type(self))
        return _blank, (self._plain_class, ours), self.__getstate__()  # type: ignore[no-untyped-call]


_combined: dict[tuple[type, type], type] = {}


def _combine(plain: type[nn.Module], ours: type[Swapped]) -> Any:
    if plain is getattr(ours, "_plain_class", None):
        return ours
    if (plain, ours) not in _combined:
        # transformers looks a class up by its printed name.
        names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
        bases = (ours, plain) if ours._overrides else (plain, ours)
        _combined[plain, ours] = type(
            plain.__name__, bases, {"_plain_class": plain, "_our_class": ours, **names}
        )
    return _combined[plain, ours]


def _blank(plain: type[nn.Module], ours: type[Swapped]) -> Any:
    return object.__new__(_combine(plain, ours))
