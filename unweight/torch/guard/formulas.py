"""Finds out what a few lines of a model's code compute, by running them on symbols."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F


class Symbol:
    """It knows only what SwiGLU needs. Anything else that is done to it raises."""

    def __init__(self, formula: Any) -> None:
        self.formula = formula

    def __mul__(self, other: "Symbol") -> "Symbol":
        return Symbol(frozenset({self.formula, other.formula}))

    def chunk(self, chunks: int, dim: int) -> tuple["Symbol", ...]:
        return tuple(Symbol(("chunk", i, chunks, dim, self.formula)) for i in range(chunks))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Symbol(("silu", args[0].formula)) if func is F.silu else NotImplemented


def formula_of(function: Callable[[Any], Any]) -> Any:
    try:
        return function(Symbol("x")).formula
    except Exception:  # It is someone else's code, on an input that it never expected.
        return None


def gated(gate: Any, up: Any) -> Any:
    """The formula of silu(gate) * up."""
    return frozenset({("silu", gate), up})
