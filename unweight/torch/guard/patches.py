"""Finds the functions that a module's `forward` can reach, and whether a user has replaced any.

A patch may be older than this process's first look, so a function is judged by the file that its
code is from. That does not show that it is right: the probe does.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

# The decorators of `kernels` change nothing until they make a kernel a module's own `forward`.
_TRUSTED = ("torch", "kernels")


class Binding(NamedTuple):
    """A name that code looks up: an attribute of a class or a module, or a registry's key."""

    owner: Any
    name: str

    def __str__(self) -> str:
        if isinstance(self.owner, Mapping):
            return f"{type(self.owner).__name__}[{self.name!r}]"
        return f"{self.owner.__name__.rpartition('.')[2]}.{self.name}"

    def value(self) -> Any:
        if isinstance(self.owner, Mapping):
            return self.owner.get(self.name)
        return getattr(self.owner, self.name, None)


def reachable(classes: Iterable[type], settings: Collection[str] = ()) -> list[Binding]:
    """The callables that calling a module of these classes may look up.

    It follows methods, and functions of the same source file. Of a registry, such as that of
    attention functions, it takes the entries that `settings` name.
    """
    found: dict[tuple[int, str], Binding] = {}

    def visit(binding: Binding, kind: type, home: Any) -> None:
        value = binding.value()
        if (id(binding.owner), binding.name) in found or inspect.ismethod(value):
            return
        found[id(binding.owner), binding.name] = binding
        is_followed = isinstance(binding.owner, type | Mapping) or binding.owner is home
        for function in _layers(value) if is_followed else ():
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            if isinstance(binding.owner, type) and module is sys.modules[nn.Module.__module__]:
                continue  # The machinery of hooks, which the guard looks at directly.
            for used in _looked_up(function, module, kind, settings):
                visit(used, kind, module)

    for kind in classes:
        for name in ("__call__", "_call_impl", "forward"):
            visit(Binding(kind, name), kind, None)
    return list(found.values())


def _layers(value: Any) -> Iterator[FunctionType]:
    """A function's decorators, from the outermost, and then the function."""
    if isinstance(value, nn.Module):  # A decorator has made a module of it.
        forward = vars(value).get("forward", type(value).forward)
        yield from _layers(getattr(forward, "__func__", forward))
        value = next((v for v in _closure(forward) if isinstance(v, FunctionType)), None)
    while isinstance(value, FunctionType):
        yield value
        value = getattr(value, "__wrapped__", None)


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It has not been assigned.
            yield cell.cell_contents


def _names(code: CodeType) -> list[str]:
    """The globals and the attributes that `code` names."""
    nested = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return [name for names in (code.co_names, *nested) for name in names]


def _looked_up(
    function: FunctionType, module: Any, kind: type, settings: Collection[str]
) -> Iterator[Binding]:
    """What the names in `function` find in its class, its file, or a module that it names."""
    names, registries = _names(function.__code__), list(_closure(function))
    for name in names:
        # Names such as `to` and `float` are those of a tensor's methods.
        if inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name):
            yield Binding(kind, name)
    spaces = [module] if module else []
    for space in spaces:
        for name in filter(vars(space).__contains__, names):
            value = vars(space)[name]
            if isinstance(value, ModuleType):
                if value not in spaces and value.__name__ not in sys.stdlib_module_names:
                    spaces.append(value)
            elif isinstance(value, Mapping):
                registries.append(value)
            elif callable(value) and not isinstance(value, type):
                yield Binding(space, name)
    for registry in registries:
        if isinstance(registry, Mapping) and type(registry) is not dict:
            yield from (Binding(registry, key) for key in sorted(settings) if key in registry)


def patch_obstacle(classes: Iterable[type], settings: Collection[str] = ()) -> str | None:
    """Names a function that these classes reach and that is not their own library's, or torch's."""
    for kind in classes:
        for binding in reachable([kind], settings):
            if not _is_stock(binding.value(), kind):
                return f"{binding} is patched"
    return None


def _is_stock(value: Any, kind: type) -> bool:
    """Whether all the code of `value` is from torch, from Python, or from the library of `kind`."""
    packages = (*_TRUSTED, kind.__module__.partition(".")[0])
    if isinstance(value, nn.Module) and (value._forward_hooks or value._forward_pre_hooks):
        return False
    if layers := list(_layers(value)):
        return all(_is_from(function.__code__.co_filename, packages) for function in layers)
    if isinstance(value, type):
        return value.__module__.partition(".")[0] in packages
    if hasattr(value, "__wrapped__"):  # A cache.
        return _is_stock(value.__wrapped__, kind)
    return inspect.isbuiltin(value) or type(value).__module__.partition(".")[0] in packages


_verdicts: dict[tuple[type, str], tuple[Any, bool]] = {}


def is_stock_method(kind: type, name: str) -> bool:
    """Whether a method is its library's own. It is quick enough to ask on every call."""
    method, known = getattr(kind, name, None), _verdicts.get((kind, name))
    if known is None or known[0] is not method:
        known = _verdicts[kind, name] = method, method is None or _is_stock(method, kind)
    return known[1]


def _is_from(file: str, packages: Iterable[str]) -> bool:
    modules = [sys.modules.get(package) for package in packages]
    folders = tuple(f + os.sep for module in modules for f in getattr(module, "__path__", ()))
    return (
        file.startswith(folders)
        or any(file == getattr(module, "__file__", None) for module in modules)
        or os.path.dirname(file) == os.path.dirname(os.__file__)
    )
