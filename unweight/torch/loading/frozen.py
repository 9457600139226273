"""Warns when training would pass by a model's compressed matrices, which are frozen."""

import logging
import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn

from unweight.torch.loading.parameters import parameters_of, tables_of
from unweight.torch.weight.parameter import packed_of

logger = logging.getLogger(__name__)

_ATTRIBUTE = "_unweight_frozen_warning"


class FrozenWarning:
    """A model's hook on its norms and biases, for the first backward pass that reaches one.

    It stays quiet if more matrices are trainable by then than compression left so. Someone has
    then added an adapter, or has chosen what to train.
    """

    def __init__(self, model: nn.Module) -> None:
        self._name = type(model).__name__
        self._tables = tables_of(model)
        self._vectors = [p for p in model.parameters() if p.ndim < 2]
        self._matrix_weights = _trainable_matrix_weights(
            [p.tensor() for p in parameters_of(model) if not p.owners[0].is_adapter]
        )
        self._has_run = False
        self._register()

    def _register(self) -> None:
        hook = partial(_on_gradient, weakref.ref(self))
        trainable = (vector for vector in self._vectors if vector.requires_grad and vector.is_leaf)
        self._handles = [vector.register_post_accumulate_grad_hook(hook) for vector in trainable]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def run_once(self) -> None:
        if self._has_run:
            return
        self._has_run = True
        weights: list[Tensor] = list(self._tables.parameters())
        is_chosen = _trainable_matrix_weights(weights) > self._matrix_weights
        if not is_chosen and any(map(packed_of, weights)):
            trained = sum(weight.numel() for weight in weights if weight.requires_grad)
            logger.warning(
                f"{self._name}: its compressed matrices are frozen, so this backward pass trains "
                f"only {trained:,} of {sum(map(Tensor.numel, weights)):,} weights; use LoRA, or "
                "call requires_grad_(True) on the model before making the optimizer"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()  # A copy of a tensor has none of its hooks.


def _trainable_matrix_weights(weights: list[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if weight.ndim >= 2 and weight.requires_grad)


def _on_gradient(reference: "weakref.ref[FrozenWarning]", vector: Tensor) -> None:
    if warning := reference():
        warning.run_once()


def update_frozen_warning(model: nn.Module) -> None:
    """Give `model` the warning if it has compressed weights, and take it from its parts."""
    for module in model.modules():
        if old := vars(module).pop(_ATTRIBUTE, None):
            old.remove()
    if any(map(packed_of, model.parameters())):
        vars(model)[_ATTRIBUTE] = FrozenWarning(model)
