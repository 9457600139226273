"""Remembers a module's whole state, so that a fast path can ask on every call if it still holds."""

import sys
import weakref
from collections.abc import Callable, Mapping
from itertools import repeat
from operator import attrgetter, is_
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from unweight import _native
from unweight.torch.guard.patches import Binding, reachable
from unweight.torch.guard.plain import plain_class
from unweight.torch.weight.parameter import CompressedParameter

Result = TypeVar("Result")

_RESULTS = sys.intern("_unweight_recognised")  # The attribute of a module that holds `_Results`.
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - set(_TABLES) | {_RESULTS}
_LAYOUT = Tensor.data_ptr, Tensor.stride, attrgetter("shape"), attrgetter("dtype")


class _Found:
    """Collects the objects whose change would be a change to some modules."""

    def __init__(self, ignored_attributes: frozenset[str]) -> None:
        self._ignored = ignored_attributes
        self.objects: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.settings: set[str] = set()  # Every text among the configs.

    def _add_instance(self, instance: Any) -> None:
        self.objects[id(instance)] = instance
        self.objects[id(vars(instance))] = vars(instance)

    def add_module(self, module: nn.Module) -> None:
        self._add_instance(module)
        for name, value in vars(module).copy().items():
            if name not in self._ignored:
                self.add(value, is_config=name == "config")

    def add(self, value: Any, is_config: bool = False) -> None:
        if type(value) in (bool, int, float, type(None)) or id(value) in self.objects:
            return
        if isinstance(value, dict) or type(value) in (list, set):
            self.objects[id(value)] = value
            for item in list(value.values() if isinstance(value, dict) else value):
                self.add(item, is_config)
        elif isinstance(value, nn.Module):
            if not value._modules:  # It may stand for a function, and be no one's child.
                self.add_module(value)
        elif isinstance(value, CompressedParameter):
            self._add_instance(value)
            self._add_instance(value.store)
        elif isinstance(value, Tensor):
            self.objects[id(value)] = value
            if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
                self.tensors.append(value)
        elif is_config and isinstance(value, str):
            self.settings.add(value)
        elif is_config and hasattr(value, "__dict__") and not callable(value):
            self.objects[id(value)] = value
            self.add(vars(value), is_config)


class Snapshot:
    """The modules under `root` and any `others`: their classes, children, hooks, settings, configs
    and parameters, and the functions that they reach.

    A dense tensor is known by its address and layout. Its values are not, so they must be read
    afresh on each call. Without `with_tensors`, parameters and buffers are neither watched nor kept
    alive.
    """

    def __init__(
        self, root: nn.Module, with_tensors: bool = True, others: tuple[nn.Module, ...] = ()
    ) -> None:
        modules = [module for top in (root, *others) for module in top.modules()]
        self.others = others
        self.root = weakref.ref(root)
        self.classes = list(dict.fromkeys(map(plain_class, modules)))
        found = _Found(_BOOKKEEPING if with_tensors else _BOOKKEEPING | {"_parameters", "_buffers"})
        for module in modules:
            if id(module) not in found.objects:
                found.add_module(module)
        self.settings = found.settings
        bindings = reachable(self.classes, self.settings)
        for binding in bindings:
            found.add(binding.value())

        # To keep the root or its dictionary would make a cycle through `_Results`.
        del found.objects[id(root)], found.objects[id(vars(root))]
        self._root_class = type(root)
        self._root_contents = _native.contents_of((vars(root),), _RESULTS)
        self._objects = tuple(found.objects.values())
        self._contents = _native.contents_of(self._objects, _RESULTS)
        self._tensors = found.tensors
        self._layouts = self._tensor_layouts()

        self._entries = [(b, b.value()) for b in bindings if isinstance(b.owner, Mapping)]
        attributes = [b for b in bindings if not isinstance(b.owner, Mapping)]
        functions = (binding.value() for binding in bindings)
        attributes += [Binding(f, "__code__") for f in functions if isinstance(f, FunctionType)]
        self._owners = [binding.owner for binding in attributes]
        self._names = [binding.name for binding in attributes]
        self._functions = [binding.value() for binding in attributes]
        # A verdict on these modules holds for others only if they reach the same code.
        self.functions = (*self._functions, *(function for _, function in self._entries))

    def _tensor_layouts(self) -> list[list[Any]]:
        return [list(map(read, self._tensors)) for read in _LAYOUT]

    def holds(self) -> bool:
        """Whether all is as it was. It runs on every token, so there is no Python in its loops."""
        root = self.root()
        functions = map(getattr, self._owners, self._names, repeat(None))
        return (
            type(root) is self._root_class
            and _native.has_contents((vars(root),), _RESULTS, self._root_contents)
            and _native.has_contents(self._objects, _RESULTS, self._contents)
            and all(map(is_, functions, self._functions))
            and all(binding.value() is function for binding, function in self._entries)
            and self._tensor_layouts() == self._layouts
        )


class _Results:
    """What has been made of one module. A copy or a pickle of the module gets None in its place.

    It lies in the module, where the garbage collector sees any hook that refers back to the model.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # A shallow copy of the module shares this object.
        self.by_recogniser: dict[object, tuple[Snapshot, Any]] = {}

    def __reduce__(self) -> Any:
        return type(None), ()


class Recognised(Generic[Result]):
    """Caches what `recognise` made of each module, for as long as the module is unchanged.

    A result should not refer to the module itself, or only the garbage collector would free it.
    """

    def __init__(
        self, recognise: Callable[[Any, Snapshot], Result], with_tensors: bool = True
    ) -> None:
        self._recognise = recognise
        self._with_tensors = with_tensors

    def __call__(self, module: nn.Module, *others: nn.Module) -> Result:
        """`others` are modules elsewhere that the result also depends on."""
        results = vars(module).get(_RESULTS)
        if results is None or results.module() is not module:
            vars(module).pop(_RESULTS, None)  # Snapshots skip the key by its address.
            results = vars(module)[_RESULTS] = _Results(module)
        known: tuple[Snapshot, Result] | None = results.by_recogniser.get(self)
        if known is None or known[0].others != others or not known[0].holds():
            snapshot = Snapshot(module, self._with_tensors, others)
            known = results.by_recogniser[self] = snapshot, self._recognise(module, snapshot)
        return known[1]


def forget(model: nn.Module) -> None:
    """Drop what is cached for the modules of `model` that have changed, with their old weights."""
    for module in model.modules():
        known = getattr(vars(module).get(_RESULTS), "by_recogniser", {})
        for recogniser, (snapshot, _) in list(known.items()):
            if not snapshot.holds():
                known.pop(recogniser, None)
