"""Applies a plan to a model."""

import logging
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from unweight.plans import Choice, Knob, Plan, Shape, projection_of
from unweight.torch.backends import backend_for
from unweight.torch.modules import Linear, MatrixLayer

logger = logging.getLogger(__name__)


def compressed_layers(model: nn.Module) -> dict[str, MatrixLayer]:
    return {n: m for n, m in model.named_modules() if isinstance(m, MatrixLayer)}


def shapes_of(layers: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: cast(Shape, tuple(layer.weight.shape)) for name, layer in layers.items()}


def linears_by_knob(model: nn.Module) -> dict[Knob, list[Linear]]:
    grouped: dict[Knob, list[Linear]] = {}
    for name, layer in compressed_layers(model).items():
        if isinstance(layer, Linear):
            grouped.setdefault(Knob(projection_of(name), layer.packed.resident), []).append(layer)
    return grouped


def set_choices(
    linears: Mapping[Knob, list[Linear]], batches: Mapping[int, Mapping[Knob, Choice]]
) -> None:
    for knob, group in linears.items():
        choices = tuple(
            (size, batches[size][knob]) for size in sorted(batches) if knob in batches[size]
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
