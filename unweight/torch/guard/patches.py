"""Finds the functions that a module's `forward` can reach, and whether any has been replaced.

A patch may be older than this process's first look, so a function is judged by where its code is
from and what it is called, and not by comparing it with an earlier value.
"""

import contextlib
import dis
import functools
import inspect
import linecache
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
        yield from _layers(forward)
        value = next((v for v in _closure(forward) if isinstance(v, FunctionType)), None)
    while isinstance(value, FunctionType):
        yield value
        value = getattr(value, "__wrapped__", None)


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It has not been assigned.
            yield cell.cell_contents


@functools.cache
def _names(code: CodeType) -> tuple[list[list[str]], list[str]]:
    """The dotted names in `code` that begin with a global, and its other attributes' names."""
    dotted: list[list[str]] = []
    attributes: list[str] = []
    names = attributes
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            dotted.append(names := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            names = attributes
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            dotted += _names(nested)[0]
            attributes += _names(nested)[1]
    return dotted, attributes


def _looked_up(
    function: FunctionType, module: Any, kind: type, settings: Collection[str]
) -> Iterator[Binding]:
    dotted, attributes = _names(function.__code__)
    for name in attributes:
        # Names such as `to` and `float` are those of a tensor's methods.
        if inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name):
            yield Binding(kind, name)
    registries = list(_closure(function))
    for names in dotted if module else ():
        space = module
        for name in names:
            value = vars(space).get(name)
            if isinstance(value, ModuleType) and value.__name__ not in sys.stdlib_module_names:
                space = value
                continue
            if callable(value) and not isinstance(value, type | Mapping):
                yield Binding(space, name)
            registries.append(value)
            break
    for registry in registries:
        if isinstance(registry, Mapping) and type(registry) is not dict:
            yield from (Binding(registry, key) for key in sorted(settings) if key in registry)


def patch_obstacle(classes: Iterable[type], settings: Collection[str] = ()) -> str | None:
    """Names a function that these classes reach and that is not their own library's, or torch's."""
    for kind in classes:
        for owner, name in reachable([kind], settings):
            if not is_stock(owner, name, _package_of(kind)):
                return f"{Binding(owner, name)} is patched"
    return None


def is_stock(owner: Any, name: str, package: str = "torch") -> bool:
    """Whether `owner` has under `name` what the source of torch or of `package` gave it."""
    value = Binding(owner, name).value()
    if isinstance(owner, type):
        owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
    if isinstance(value, nn.Module) and (
        "forward" in vars(value) or value._forward_hooks or value._forward_pre_hooks
    ):
        return False
    layers = list(_layers(value))
    if not layers:  # A built-in, a class, or a wrapper such as a cache. A mock has no name.
        library = (getattr(value, "__module__", None) or "torch").partition(".")[0]
        if isinstance(value, type):
            return library in ("torch", package) and name in value.__name__.lower()
        prefixed = f"{getattr(owner, '__name__', '').rpartition('.')[2]}_{name}"  # As in linalg.
        is_known = library in ("torch", package) or library in sys.stdlib_module_names
        return is_known and getattr(value, "__name__", None) in (name, prefixed)
    if not all(_is_from(f.__code__.co_filename, (*_TRUSTED, package)) for f in layers):
        return False
    code = layers[-1].__code__
    if isinstance(owner, Mapping):
        return name in code.co_name
    if isinstance(owner, type):
        return code.co_qualname.startswith(f"{owner.__qualname__}.") or (
            code.co_name.startswith("_") and "." not in code.co_qualname
        )
    file = getattr(owner, "__file__", None) or ""
    if f"def {name}(" in _definitions(file):
        return (code.co_filename, code.co_name) == (file, name)
    return layers[-1].__name__ == name


_verdicts: dict[tuple[type, str], tuple[Any, bool]] = {}


def is_stock_method(kind: type, name: str) -> bool:
    """`is_stock` for a class of any library, and quick enough to ask on every call."""
    method, known = getattr(kind, name, None), _verdicts.get((kind, name))
    if known is None or known[0] is not method:
        known = _verdicts[kind, name] = method, is_stock(kind, name, _package_of(kind))
    return known[1]


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_from(file: str, packages: Iterable[str]) -> bool:
    modules = [sys.modules.get(package) for package in packages]
    folders = tuple(f + os.sep for module in modules for f in getattr(module, "__path__", ()))
    return (
        file.startswith(folders)
        or any(file == getattr(module, "__file__", None) for module in modules)
        or os.path.dirname(file) == os.path.dirname(os.__file__)
    )


@functools.cache
def _definitions(file: str) -> str:
    return "".join(line for line in linecache.getlines(file) if line.startswith("def "))
