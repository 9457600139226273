"""Compresses the layers of a model in place."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from unweight.codec import palette
from unweight.codec.layout import Layout
from unweight.plans import check_resident
from unweight.torch.lazy import LazyTensor
from unweight.torch.matrix import PackedMatrix
from unweight.torch.modules import Embedding, Linear
from unweight.torch.stacks import hook_stacks

Model = TypeVar("Model", bound=nn.Module)
# The layers that share one weight, by name.
Tied = dict[str, nn.Module]

# Rows are padded to 64 weights, so a narrow matrix grows. Up to this much is not worth a special
# case in a small model.
MOST_GROWTH_BYTES = 64 << 10


def compress_model(model: Model, resident: str = "palette", exact: bool = False) -> Model:
    """Compress every BF16 `nn.Linear` and `nn.Embedding` of `model` in place, and return it.

    Tied layers share one compressed matrix. Subclasses, which may use their weight in ways of
    their own, are left as they are. The options are as in `Linear.from_linear`.
    """
    check_resident(resident)
    convert_layers(model, lambda weight, _: PackedMatrix.from_dense(weight, resident), exact)
    return model


def convertible_layers(model: nn.Module) -> list[Tied]:
    owners: defaultdict[int, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                owners[id(parameter)].append((path, module, name))
    # While one owner needs the dense weight, a compressed one beside it would only add memory.
    return [
        {path: module for path, module, _ in group}
        for group in owners.values()
        if all(name == "weight" and _is_convertible(module) for _, module, name in group)
    ]


def convert_layers(
    model: nn.Module, pack: Callable[[Tensor, Tied], PackedMatrix], exact: bool
) -> None:
    # Only owners are held, so each dense weight is freed as soon as it has been packed.
    for tied in convertible_layers(model):
        packed = pack(next(iter(tied.values())).get_parameter("weight"), tied)
        for module in tied.values():
            if isinstance(module, nn.Linear):
                Linear._convert(module, packed).exact = exact
            else:
                Embedding._convert(module, packed)
    hook_stacks(model)


def _is_convertible(module: nn.Module) -> bool:
    # An embedding with `max_norm` rewrites its rows, and a patched `forward` would bypass ours.
    if (
        type(module) not in (nn.Linear, nn.Embedding)
        or getattr(module, "max_norm", None) is not None
        or "forward" in vars(module)
    ):
        return False
    weight = module.get_parameter("weight")
    if type(weight) not in (nn.Parameter, LazyTensor) or weight.dtype != torch.bfloat16:
        return False
    layout = Layout.of("BF16", weight.shape)
    if weight.is_meta or not (layout.rows and layout.columns):
        return False
    spans = layout.cut(weight.nbytes)
    least_bytes = sum(palette.size_range(s.stop - s.start, layout.columns)[0] for s in spans)
    return least_bytes <= weight.nbytes + MOST_GROWTH_BYTES
