"""Applies a plan to a model."""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from unweight.plans import Choice, Plan, Setting, Shape, projection_of
from unweight.torch.backends import backend_for
from unweight.torch.layers.embedding import Embedding
from unweight.torch.layers.linear import Linear
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.parameter import packed_of

logger = logging.getLogger(__name__)


def compressed_matrices(model: nn.Module) -> dict[str, PackedWeight]:
    """The weight of each compressed Linear and Embedding, by the layer's path."""
    return {
        path: packed
        for path, layer in model.named_modules()
        if isinstance(layer, Linear | Embedding)
        and (packed := packed_of(layer._parameters.get("weight")))
    }


def shapes_of(matrices: Mapping[str, PackedWeight]) -> dict[str, Shape]:
    return {path: (packed.rows, packed.columns) for path, packed in matrices.items()}


def linears_by_setting(model: nn.Module) -> dict[Setting, list[Linear]]:
    grouped: dict[Setting, list[Linear]] = {}
    for path, packed in compressed_matrices(model).items():
        if isinstance(layer := model.get_submodule(path), Linear):
            grouped.setdefault(Setting(projection_of(path), packed.resident), []).append(layer)
    return grouped


def set_choices(
    linears: Mapping[Setting, list[Linear]], batches: Mapping[int, Mapping[Setting, Choice]]
) -> None:
    for setting, group in linears.items():
        choices = tuple(
            (size, batches[size][setting]) for size in sorted(batches) if setting in batches[size]
        )
        for linear in group:
            linear.choices = choices


def check_hardware(plan: Plan, device: torch.device) -> None:
    found = backend_for(device).hardware(device)
    if found != plan.hardware:
        logger.warning(
            f"{plan.path}: is for {plan.hardware}, and this is {found}; "
            "it still runs, but `unweight tune` may find a faster one"
        )
