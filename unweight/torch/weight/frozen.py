"""Refuses an optimizer step that would pass by matrices which compression froze.

A matrix that was trainable carries a `Freeze` for as long as it is compressed and nobody has set
its `requires_grad`. An optimizer passes by such a matrix in one of two ways: it holds the matrix,
or it was given only the parameters whose `requires_grad` was true. The second is told from a choice
by name in that someone has read the matrix's `requires_grad`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from unweight.errors import UnweightError
from unweight.torch.tables import tables_of

FREEZE = "_unweight_freeze"  # The attribute of a parameter that holds its `Freeze`.
REPLACED = "_unweight_replaced"  # That of a parameter which has left its model. It holds its name.
_WATCH = "_unweight_watch"


class Freeze:
    """Marks a compressed matrix that would be trainable if it were dense."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.was_seen = False  # Whether code outside Unweight has read its `requires_grad`.
        _freezes.add(self)
        _check_every_step()

    def note_use(self) -> None:
        """Note that the matrix is multiplied while autograd is on."""
        _used_since_step.add(self)

    def __reduce__(self) -> Any:
        return Freeze, (self.name,), vars(self)


class _Watch:
    """Lets a step find a model's norms and biases, which tell whether the model is in training."""

    def __init__(self, model: nn.Module) -> None:
        self.tables = tables_of(model)
        _watches.add(self)

    def __reduce__(self) -> Any:
        return _Watch, (self.tables,)


_freezes: weakref.WeakSet[Freeze] = weakref.WeakSet()
_used_since_step: weakref.WeakSet[Freeze] = weakref.WeakSet()
_watches: weakref.WeakSet[_Watch] = weakref.WeakSet()


def freeze_of(tensor: Tensor) -> Freeze | None:
    return vars(tensor).get(FREEZE)


def is_meant_to_train(tensor: Tensor) -> bool:
    """Whether it would require a gradient, had it never been compressed."""
    return freeze_of(tensor) is not None or tensor.requires_grad


def mark_replaced(parameter: Tensor, name: str) -> None:
    """Note that another has taken this parameter's place, so that no optimizer trains it idly."""
    if isinstance(parameter, nn.Parameter) and is_meant_to_train(parameter):
        parameter.grad = None
        vars(parameter)[REPLACED] = name
        _check_every_step()


def watch_training(model: nn.Module) -> None:
    """Watch `model` as a whole if compression has frozen any of it, and none of its parts."""
    for module in model.modules():
        vars(module).pop(_WATCH, None)
    if any(map(freeze_of, model.parameters())):
        vars(model)[_WATCH] = _Watch(model)


@functools.cache
def _check_every_step() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Checks the step once it has its gradients, which a closure makes only when it is called."""

    def checked(closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            _check(optimizer)
            return loss

        return run

    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": checked(kwargs["closure"])}
    if args[1:] and callable(args[1]):
        return (args[0], checked(args[1]), *args[2:]), kwargs
    _check(optimizer)
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check(optimizer: Optimizer) -> None:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in held:
        if REPLACED in vars(parameter) and parameter.grad is None:
            raise UnweightError(
                f"{vars(parameter)[REPLACED]}: was replaced after this optimizer was made, so it "
                "would not be trained; make the optimizer after compress_model or load_model"
            )
    if _freezes and (names := sorted(freeze.name for freeze in _passed_by(held))):
        more = f", nor {len(names) - 1:,} more" if names[1:] else ""
        raise UnweightError(
            f"{names[0]}: is frozen as it is compressed, so this step would not train it{more}; "
            "before making the optimizer, call requires_grad_(True) on what should be trained, "
            "which turns it dense, and requires_grad_(False) on the rest"
        )


def _passed_by(held: list[Tensor]) -> set[Freeze]:
    """The frozen matrices that an optimizer of these parameters was meant to train."""
    trained = {id(p) for p in held if isinstance(p, nn.Parameter) and p.grad is not None}
    in_optimizer = set(filter(None, map(freeze_of, held)))
    used = set(_used_since_step)
    _used_since_step.clear()
    # With no norm or bias to tell by, a matrix that has run may belong with any parameter.
    passed_by = in_optimizer | {freeze for freeze in used if trained and freeze.was_seen}
    for watch in list(_watches):
        parameters = list(watch.tables.parameters())
        freezes = set(filter(None, map(freeze_of, parameters)))
        vectors = [p for p in parameters if p.ndim < 2 and p.requires_grad]
        if any(id(vector) in trained for vector in vectors):
            passed_by |= {freeze for freeze in freezes if freeze.was_seen}
        elif any(vector.grad is not None for vector in vectors):
            passed_by -= freezes - in_optimizer  # A filter would have kept the vectors.
        elif vectors:
            passed_by -= freezes - (in_optimizer & used)  # No gradient reached the model.
    return passed_by
